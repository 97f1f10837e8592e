//! `decode`: a profile from a perf.data file.

mod event;

use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use rustix::event::{PollFd, PollFlags, poll};

use super::report::OutputArgs;
use crate::image::Source;
use crate::output::{About, Format};
use crate::perf_data::PerfData;
use crate::text::printable;
use crate::unwind::Store;

#[derive(Args)]
pub struct Decode {
    /// The perf.data file or folder, or - for standard input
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
        let mut data = self.open().with_context(cannot_read)?;
        if let Some(symfs) = &self.symfs {
            ensure!(
                symfs.is_dir(),
                "--symfs {}: there is no such folder",
                symfs.display()
            );
        }
        let mut report = self.output.open()?;
        if report.path.is_none() {
            end_with_reader();
        }
        // A summary counts records.
        if report.format != Format::Summary || self.event.is_some() {
            data.split_groups();
        }
        let (lacks_origin, arch) = (data.origin().is_damaged, data.origin().arch.clone());
        let source = Source::Recording {
            symfs: self.symfs,
            kcore: self.kcore.or_else(|| data.origin().kcore.clone()),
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
        if ending.foreign_registers {
            log::warn!(
                "its user stacks are not unwound: that takes the registers of x86-64 or arm64, and it has those of {}",
                arch.as_deref().unwrap_or("an unnamed machine")
            );
        }
        if let bytes @ 1.. = profile.totals.unowned_trace_bytes {
            log::warn!(
                "{bytes} bytes of trace are left out, because they cannot be credited to one thread"
            );
        }
        let is_empty = profile.totals.samples == 0 && profile.totals.trace_bytes == 0;
        match ending
            .damage
            .map(|damage| damage.context(format!("{name} is damaged")))
        {
            Some(damage) if is_empty => return Err(damage),
            Some(damage) => log::warn!("{damage:#}; the output has all that came before"),
            None => {}
        }
        match ending.skipped {
            Some((_, first)) if is_empty => bail!("{}: {first}", cannot_read()),
            Some((count, first)) => {
                log::warn!("skipped {count} damaged records; the first: {first}")
            }
            None => {}
        }
        if lacks_origin {
            log::warn!(
                "its build IDs or event names are missing, so a program that has changed since may be misnamed"
            );
        }
        if !matches!(report.format, Format::Summary | Format::Branches) || self.event.is_some() {
            event::choose(&mut profile, self.event.as_deref())?;
        }
        let title = profile.measure().map_or_else(
            || name.to_string(),
            |measure| format!("{} in {name}", measure.name),
        );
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
        let data = if self.file == *"-" {
            PerfData::open(std::io::stdin().as_fd().try_clone_to_owned()?.into())?
        } else {
            PerfData::open_path(&self.file)?
        };
        let output = self.output.path().and_then(|path| path.metadata().ok());
        ensure!(
            !output.is_some_and(|output| data.reads(&output)),
            "-o would overwrite it"
        );
        Ok(data)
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

/// Ends the program once nothing reads its output, as after `| head`. Decoding may take long to
/// get to its next write.
fn end_with_reader() {
    std::thread::spawn(|| {
        let stdout = std::io::stdout();
        let mut output = [PollFd::new(&stdout, PollFlags::empty())];
        let polled = rustix::io::retry_on_intr(|| poll(&mut output, None));
        if polled.is_ok() && output[0].revents().contains(PollFlags::ERR) {
            std::process::exit(0);
        }
    });
}
