//! The event whose overflows are sampled.

use std::fs;
use std::str::FromStr;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use perf_event_open_sys::bindings::{self as abi, perf_event_attr as Attr};

use super::format::Format;
use super::spe::SpeSettings;
use crate::record::{GENERIC_EVENTS, spe};
use crate::sys::PerfEvent;

/// An event as `--event` names it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SampledEvent {
    /// Its name.
    pub name: Arc<str>,
    kind: u32,
    config: u64,
    /// Set if the samples are SPE's records.
    pub spe: Option<SpeSettings>,
}

impl Default for SampledEvent {
    fn default() -> Self {
        Self {
            name: "cpu-clock".into(),
            kind: abi::PERF_TYPE_SOFTWARE,
            config: 0,
            spe: None,
        }
    }
}

impl FromStr for SampledEvent {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if let Some(settings) = SpeSettings::parse(text) {
            // perf too calls the samples that it makes of SPE records `instructions`.
            return Ok(Self {
                name: spe::EVENT.into(),
                kind: abi::PERF_TYPE_HARDWARE,
                config: abi::PERF_COUNT_HW_INSTRUCTIONS.into(),
                spe: Some(settings?),
            });
        }
        let name = text.trim().to_ascii_lowercase().replace('_', "-");
        if let Some(&(names, kind, config)) = GENERIC_EVENTS
            .iter()
            .find(|(names, ..)| names.contains(&name.as_str()))
        {
            // On a whole CPU the two clocks are the same, and only the first can be opened there.
            let config = if names[0] == "task-clock" { 0 } else { config };
            return Ok(Self {
                name: names[0].into(),
                kind,
                config,
                spe: None,
            });
        }
        let code = name
            .strip_prefix('r')
            .and_then(|code| u64::from_str_radix(code.trim_start_matches("0x"), 16).ok());
        code.map(|config| Self {
            name: name.into(),
            kind: abi::PERF_TYPE_RAW,
            config,
            spe: None,
        })
        .ok_or_else(|| {
            format!(
                "expected a raw code such as r01c2, spe, or one of {}",
                GENERIC_EVENTS.map(|(names, ..)| names[0]).join(", ")
            )
        })
    }
}

impl SampledEvent {
    /// The event that `--lbr` implies.
    pub fn cycles() -> Self {
        Self {
            name: "cycles".into(),
            kind: abi::PERF_TYPE_HARDWARE,
            config: abi::PERF_COUNT_HW_CPU_CYCLES.into(),
            spe: None,
        }
    }

    pub(super) fn is_software(&self) -> bool {
        self.kind == abi::PERF_TYPE_SOFTWARE
    }

    /// Whether its period is in nanoseconds.
    pub fn counts_time(&self) -> bool {
        (self.kind, self.config) == (abi::PERF_TYPE_SOFTWARE, 0)
    }

    /// Its type and config.
    pub fn config(&self) -> (u32, u64) {
        (self.kind, self.config)
    }

    /// Opens it on `cpu`, stopped. The kernel adjusts the period of all but a clock to reach `frequency`.
    pub(super) fn open(
        &self,
        cpu: u32,
        frequency: u32,
        cores: &CorePmus,
        samples: &Format,
    ) -> Result<PerfEvent> {
        let (type_, config) = self.on(cores.of(cpu));
        let mut attr = Attr {
            type_,
            config,
            ..Attr::default()
        };
        if let Some(branches) = samples.branch_event() {
            attr.sample_type = branches.layout.sample_type;
            attr.branch_sample_type = branches.layout.branch_sample_type;
            // Its ring's LOST records may be written in its name.
            attr.set_sample_id_all(1);
        }
        attr.set_disabled(1);
        attr.set_freq(1);
        attr.sample_freq = frequency.into();
        PerfEvent::open(attr, cpu, None).map_err(|error| match error.raw_os_error() {
            Some(libc::EINVAL) if max_sample_rate().is_some_and(|most| most < frequency) => {
                anyhow!("--frequency {frequency} is above kernel.perf_event_max_sample_rate")
            }
            // Debian and Ubuntu add levels above 2.
            Some(libc::EACCES) if let Some(level @ 3..) = sysctl("perf_event_paranoid") => {
                anyhow!("kernel.perf_event_paranoid is {level}, under which sampling needs CAP_SYS_ADMIN: grant that, or set it to 2")
            }
            _ if let Some(refusal) = samples.lbr.and_then(|lbr| lbr.refusal(&error)) => refusal,
            Some(libc::ENOENT | libc::EOPNOTSUPP | libc::ENODEV) => {
                anyhow!("--event {}: this CPU cannot sample it (virtual machines often have no counters)", self.name)
            }
            _ => anyhow!(error).context(format!("opening {}", self.name)),
        })
    }

    /// The type and config for a CPU whose core type has the PMU `core`.
    fn on(&self, core: Option<u32>) -> (u32, u64) {
        match (self.kind, core) {
            _ if self.spe.is_some() => Self::default().config(),
            (abi::PERF_TYPE_HARDWARE, Some(core)) => (
                self.kind,
                u64::from(core) << abi::PERF_PMU_TYPE_SHIFT | self.config,
            ),
            (abi::PERF_TYPE_RAW, Some(core)) => (core, self.config),
            _ => (self.kind, self.config),
        }
    }
}

pub fn max_sample_rate() -> Option<u32> {
    sysctl("perf_event_max_sample_rate")
}

fn sysctl(name: &str) -> Option<u32> {
    fs::read_to_string(format!("/proc/sys/kernel/{name}"))
        .ok()?
        .trim()
        .parse()
        .ok()
}

/// The PMU of each core type of a hybrid Intel CPU, with its CPUs. On arm64 the kernel tries each
/// PMU in turn, so a generic event finds its own.
#[derive(Debug, Default)]
pub struct CorePmus(Vec<(u32, String)>);

impl CorePmus {
    pub fn find() -> Result<Self> {
        let mut pmus = Vec::new();
        for name in ["cpu_core", "cpu_atom", "cpu_lowpower"] {
            let read =
                |file| fs::read_to_string(format!("/sys/bus/event_source/devices/{name}/{file}"));
            if let (Ok(kind), Ok(cpus)) = (read("type"), read("cpus")) {
                pmus.push((
                    kind.trim()
                        .parse()
                        .with_context(|| format!("the type of the PMU {name}"))?,
                    cpus,
                ));
            }
        }
        Ok(Self(pmus))
    }

    fn of(&self, cpu: u32) -> Option<u32> {
        self.0
            .iter()
            .find(|(_, cpus)| lists_cpu(cpus, cpu))
            .map(|(kind, _)| *kind)
    }
}

/// Whether a list such as `0-3,8` has `cpu`.
pub fn lists_cpu(list: &str, cpu: u32) -> bool {
    list.trim().split(',').any(|range| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        first.parse().is_ok_and(|first: u32| first <= cpu)
            && last.parse().is_ok_and(|last: u32| cpu <= last)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_core_type_gets_its_own_pmu() {
        let cores = CorePmus(vec![(4, "0-3,8\n".into()), (10, "4-7\n".into())]);
        let on = |name: &str, cpu| name.parse::<SampledEvent>().unwrap().on(cores.of(cpu));
        assert_eq!(
            [on("instructions", 8), on("Instructions", 5)],
            [(0, 4 << 32 | 1), (0, 10 << 32 | 1)]
        );
        assert_eq!(
            [on("r01c2", 0), on("r0x1c2", 7), on("r1c2", 9)],
            [(4, 0x1c2), (10, 0x1c2), (4, 0x1c2)]
        );
        assert_eq!([on("faults", 5), on("ref-cycles", 9)], [(1, 2), (0, 9)]);
        assert!("rubbish".parse::<SampledEvent>().is_err());
    }
}
