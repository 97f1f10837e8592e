//! `decode`: a profile from a perf.data file.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::IsTerminal;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;

use super::report::OutputArgs;
use crate::image::Source;
use crate::output::{About, Format};
use crate::perf_data::PerfData;
use crate::profile::Profile;
use crate::text::printable;
use crate::unwind::Store;

#[derive(Args)]
pub struct Decode {
    /// The perf.data file, or - for standard input
    file: PathBuf,
    /// Look for each recorded path under this folder
    #[arg(long, value_name = "DIR")]
    symfs: Option<PathBuf>,
    /// A copy of the recorded kernel's /proc/kcore, to decode its trace
    #[arg(long, value_name = "FILE")]
    kcore: Option<PathBuf>,
    /// The event to report, if the file has several [default: the one with the most samples]
    #[arg(long, short, value_name = "NAME")]
    event: Option<String>,
    #[command(flatten)]
    output: OutputArgs,
}

impl Decode {
    pub fn execute(self) -> Result<ExitCode> {
        let name = if self.file == *"-" {
            "standard input".into()
        } else {
            printable(self.file.as_os_str().as_bytes())
        };
        let cannot_read = || format!("cannot read {name}");
        let data = self.open().with_context(cannot_read)?;
        if let Some(symfs) = &self.symfs {
            ensure!(
                symfs.is_dir(),
                "--symfs {}: there is no such folder",
                symfs.display()
            );
        }
        let mut report = self.output.open()?;
        let lacks_origin = data.origin().is_damaged;
        let source = Source::Recording {
            symfs: self.symfs,
            kcore: self.kcore,
            build_ids: data.origin().build_ids.clone(),
        };
        let (mut profile, ending) = report.build(source, Store::new(None)?, |builder| {
            let ending = data
                .read(|record| builder.add(record))
                .with_context(cannot_read)?;
            let profile = builder.take();
            warn_of_files(builder.images().unusable());
            if builder.lacks_kernel_names() {
                log::warn!("kernel functions are unnamed: that takes the recorded kernel's build ID to be this one's, and a readable /proc/kallsyms");
            }
            Ok((profile, ending))
        })?;

        if let Some(kind) = ending.unsupported_trace {
            log::warn!("its hardware trace is left out: this version cannot decode {kind}");
        }
        if let bytes @ 1.. = profile.totals.unowned_trace_bytes {
            log::warn!(
                "{bytes} bytes of trace are left out, because they cannot be credited to one thread"
            );
        }
        if !matches!(report.format, Format::Summary | Format::Branches) || self.event.is_some() {
            choose_event(&mut profile, self.event.as_deref())?;
        }
        let title = profile.measure().map_or_else(
            || name.to_string(),
            |measure| format!("{} in {name}", measure.name),
        );
        let damage = ending
            .damage
            .map(|damage| damage.context(format!("{name} is damaged")));
        let totals = &profile.totals;
        match damage {
            Some(damage) if totals.samples == 0 && totals.trace_bytes == 0 => return Err(damage),
            Some(damage) => log::warn!("{damage:#}; the output has all that came before"),
            None => {}
        }
        if let Some((count, first)) = ending.skipped {
            log::warn!("skipped {count} damaged records; the first: {first}");
        }
        if lacks_origin {
            log::warn!(
                "its build IDs or event names are missing, so a program that has changed since may be misnamed"
            );
        }
        report.write(
            &profile,
            &About {
                title,
                ..About::default()
            },
        )?;
        Ok(ExitCode::SUCCESS)
    }

    fn open(&self) -> Result<PerfData> {
        let file = if self.file == *"-" {
            std::io::stdin().as_fd().try_clone_to_owned()?.into()
        } else {
            File::open(&self.file)?
        };
        let input = file.metadata()?;
        ensure!(!input.is_dir(), "it is a folder, not a perf.data file");
        ensure!(
            !file.is_terminal(),
            "it is a terminal, not a perf.data file"
        );
        let output = self.output.path().and_then(|path| path.metadata().ok());
        ensure!(
            output.is_none_or(|output| (output.dev(), output.ino()) != (input.dev(), input.ino())),
            "-o would overwrite it"
        );
        PerfData::open(file)
    }
}

fn warn_of_files(files: &BTreeMap<Arc<str>, &str>) {
    const SHOWN: usize = 3;
    let mut list: Vec<_> = files
        .iter()
        .take(SHOWN)
        .map(|(path, problem)| format!("{path} ({problem})"))
        .collect();
    list.extend((files.len() > SHOWN).then(|| format!("{} more", files.len() - SHOWN)));
    if !list.is_empty() {
        log::warn!(
            "cannot use {}; --symfs DIR says where the recorded files are",
            list.join(", ")
        );
    }
}

/// Keeps one event's samples, and says which others there were.
fn choose_event(profile: &mut Profile, wanted: Option<&str>) -> Result<()> {
    let weights = profile.weights();
    let names = || profile.measures.iter().map(|measure| &*measure.name);
    let list = names()
        .zip(&weights)
        .map(|(name, weight)| format!("{name} ({})", weight.samples))
        .collect::<Vec<_>>()
        .join(", ");
    let chosen = match wanted {
        // Modifiers, as in `cycles:u`, need not be typed.
        Some(wanted) => match names()
            .position(|name| name == wanted)
            .or_else(|| names().position(|name| name.split(':').next() == Some(wanted)))
        {
            None => bail!(
                "there are no samples of {wanted}; the file has: {}",
                if list.is_empty() { "none" } else { &list }
            ),
            found => found,
        },
        None => (0..weights.len())
            .rev()
            .max_by_key(|&index| weights[index].samples),
    };
    if let Some(chosen) = chosen {
        if wanted.is_none() && weights.len() > 1 {
            log::warn!(
                "showing only {}; --event picks among {list}",
                profile.measures[chosen].name
            );
        }
        profile.keep_measure(chosen as u32);
    }
    Ok(())
}
