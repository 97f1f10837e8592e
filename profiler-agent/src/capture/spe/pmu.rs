//! The SPE drivers in sysfs. Each kind of core has its own.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use perf_event_open_sys::bindings::perf_event_attr as Attr;

use super::SpeSettings;
use crate::capture::event::lists_cpu;

const DEVICES: &str = "/sys/bus/event_source/devices";

pub struct Pmu(PathBuf);

/// The names of this machine's SPE PMUs, with their CPUs.
pub fn describe_spe() -> Result<String> {
    let pmus = Pmu::find()?;
    let described = pmus.iter().map(|pmu| {
        let name = pmu.0.file_name().unwrap_or_default().display();
        Ok(format!("{name} (CPUs {})", pmu.text("cpumask")?))
    });
    Ok(described.collect::<Result<Vec<_>>>()?.join(", "))
}

impl Pmu {
    pub fn find() -> Result<Vec<Self>> {
        let folders = (0..).map(|number| Path::new(DEVICES).join(format!("arm_spe_{number}")));
        let pmus: Vec<_> = folders.take_while(|path| path.exists()).map(Self).collect();
        ensure!(
            !pmus.is_empty(),
            "this machine has no Arm SPE (there is no arm_spe PMU)"
        );
        Ok(pmus)
    }

    pub fn has_cpu(&self, cpu: u32) -> Result<bool> {
        Ok(lists_cpu(&self.text("cpumask")?, cpu))
    }

    /// An event that samples as `settings` say, with timestamps.
    pub fn attr(&self, settings: &SpeSettings) -> Result<Attr> {
        let (period, least) = (settings.period, self.number("caps/min_interval")?);
        ensure!(
            period >= least.into(),
            "period={period} is too short: the least on this CPU is {least}"
        );
        let mut configs = [0; 3];
        // Jitter keeps the period from falling into step with a loop.
        for &(term, value) in [("ts_enable", 1), ("jitter", 1)]
            .iter()
            .chain(&settings.filters)
        {
            let format = self.text(&format!("format/{term}"))?;
            let (config, low, high) =
                place(&format).with_context(|| format!("the format of {term} is {format:?}"))?;
            let most = u64::MAX >> (63 - (high - low));
            ensure!(value <= most, "{term}={value} is above its limit, {most}");
            configs[config] |= value << low;
        }
        let mut attr = Attr {
            type_: self.number("type")?,
            ..Attr::default()
        };
        [attr.config, attr.config1, attr.config2] = configs;
        attr.sample_period = period;
        attr.set_exclude_user(settings.exclude_user.into());
        attr.set_exclude_kernel(settings.exclude_kernel.into());
        Ok(attr)
    }

    fn text(&self, file: &str) -> Result<String> {
        let path = self.0.join(file);
        let text = fs::read_to_string(&path).with_context(|| format!("reading {}", path.display()));
        Ok(text?.trim().to_owned())
    }

    fn number(&self, file: &str) -> Result<u32> {
        let text = self.text(file)?;
        let bad = |_| anyhow!("{} holds {text:?}", self.0.join(file).display());
        text.parse().map_err(bad)
    }
}

/// The config word and the lowest and highest bit of a format such as `config2:0-11`.
fn place(format: &str) -> Option<(usize, u32, u32)> {
    let (word, bits) = format.split_once(':')?;
    let mut words = ["config", "config1", "config2"].into_iter();
    let (low, high) = bits.split_once('-').unwrap_or((bits, bits));
    let (low, high) = (low.parse().ok()?, high.parse().ok()?);
    (low <= high && high < 64).then_some((words.position(|name| name == word)?, low, high))
}
