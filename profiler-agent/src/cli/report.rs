//! The output flags, and the writing of what they ask for.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;

use crate::image::Source;
use crate::output::{About, BranchLines, Destination, Format, PerfWriter};
use crate::profile::{Builder, Listeners, Profile, refine};
use crate::unwind::Store;

#[derive(Args)]
#[command(next_help_heading = "Output")]
pub struct OutputArgs {
    /// The format [default: by FILE's extension, or top]
    #[arg(long, short, value_name = "F")]
    format: Option<Format>,
    /// The file to write [default: standard output]
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Add inlined functions and source lines, from DWARF
    #[arg(long)]
    pub inline: bool,
    /// Show the call stacks of the hardware trace, by instructions, in place of the samples
    #[arg(long)]
    traced: bool,
}

impl OutputArgs {
    pub fn path(&self) -> Option<&Path> {
        self.output.as_deref().filter(|path| *path != "-")
    }

    pub fn open(&self) -> Result<Report> {
        let format = self
            .format
            .map_or_else(|| self.path().map_or(Ok(Format::Top), Format::of), Ok)?;
        ensure!(
            format != Format::Perf || !self.inline && !self.traced,
            "--inline and --traced do not apply to perf.data: give them to `decode` when you read it"
        );
        // perf.data has runtime addresses, the kernel's among them.
        let destination = Destination::open(self.path(), format == Format::Perf)?;
        ensure!(
            !matches!(format, Format::Pprof | Format::Perfetto | Format::Perf)
                || !destination.is_terminal(),
            "that format is binary: give -o FILE, or redirect it"
        );
        Ok(Report {
            format,
            destination,
            perf: (format == Format::Perf).then(PerfWriter::new).transpose()?,
            inline: self.inline,
            traced: self.traced,
            path: self.path().map(Path::to_owned),
        })
    }
}

/// An output that is open.
pub struct Report {
    pub format: Format,
    destination: Destination,
    perf: Option<PerfWriter>,
    inline: bool,
    traced: bool,
    pub path: Option<PathBuf>,
}

impl Report {
    /// Calls `feed` with a builder that suits the format, and returns the profile with its result.
    pub fn build<T>(
        &mut self,
        source: Source,
        store: Store,
        feed: impl FnOnce(&mut Builder<'_>) -> Result<(Profile, T)>,
    ) -> Result<(Profile, T)> {
        ensure!(
            self.perf.is_none() || matches!(source, Source::Live),
            "only `snapshot` writes perf.data"
        );
        let mut lines = BranchLines::new(self.destination.writer());
        let shows_stacks = matches!(self.format, Format::Folded | Format::Svg | Format::Pprof);
        let listeners = Listeners {
            branches: (self.format == Format::Branches).then_some(&mut lines),
            samples: self.perf.as_mut().map(|perf| perf as _),
            traced_stacks: self.traced || shows_stacks,
            timeline: self.format == Format::Perfetto,
            ..Listeners::default()
        };
        let mut builder = Builder::new(source, store, listeners);
        let (mut profile, result) = feed(&mut builder)?;
        if self.traced || profile.stacks.is_empty() {
            profile.stacks = std::mem::take(&mut profile.traced_stacks);
        }
        refine(&mut profile, builder.images(), self.inline);
        drop(builder);
        lines.finish().context("writing the branches")?;
        Ok((profile, result))
    }

    /// Writes what is in the format already.
    pub fn copy(mut self, bytes: &[u8]) -> Result<()> {
        std::io::Write::write_all(self.destination.writer(), bytes)?;
        self.destination.commit()
    }

    pub fn write(mut self, profile: &Profile, about: &About) -> Result<()> {
        let totals = &profile.totals;
        if let errors @ 1.. = totals.trace.total_errors() {
            log::warn!(
                "the trace decoder lost track {errors} times; --format summary gives the causes"
            );
        }
        super::spe::warn_of_losses(totals);
        match self.format {
            Format::Branches if totals.trace_bytes == 0 => {
                log::warn!("no hardware trace was read, so there are no branches")
            }
            Format::Folded | Format::Svg if profile.stacks.is_empty() => {
                log::warn!("there are no samples, so there are no stacks")
            }
            _ => {}
        }
        let written = match self.perf {
            Some(perf) => perf.finish(totals.lost, self.destination.writer()),
            None => self.format.write(profile, about, self.destination.writer()),
        };
        let written = written.and_then(|()| self.destination.commit());
        match self.path {
            Some(path) => written.with_context(|| format!("cannot write {}", path.display())),
            None => written,
        }
    }
}
