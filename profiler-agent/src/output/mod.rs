//! The formats that a profile is written in, and where it goes.

mod branches;
mod breakdown;
mod destination;
mod folded;
mod operations;
mod perf;
mod perfetto;
pub mod pprof;
mod summary;
mod top;

use std::io::Write;
use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{Result, bail};

pub use branches::BranchLines;
pub use breakdown::{Part, breakdown};
pub use destination::Destination;
pub use perf::PerfWriter;

use crate::profile::Profile;

/// The root of a stack that was cut short.
pub(crate) const TRUNCATED: &str = "[truncated]";

/// An output format.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    /// A table of the hottest functions (.txt)
    Top,
    /// One line per stack, for flame graph tools (.folded)
    Folded,
    /// An interactive flame graph (.svg)
    Svg,
    /// Gzipped pprof (.pprof, .pb.gz)
    Pprof,
    /// A timeline of samples, waits and traced calls, for ui.perfetto.dev (.pftrace)
    Perfetto,
    /// perf.data, with callchains and trace; from `snapshot` only (.data)
    Perf,
    /// Each taken branch of the hardware trace (.branches)
    Branches,
    /// Counts as JSON (.json)
    Summary,
}

/// What a format says beyond the profile.
#[derive(Clone, Debug, Default)]
pub struct About {
    /// What was profiled.
    pub title: String,
    /// When a live capture began, and how long it ran.
    pub time: Option<(SystemTime, Duration)>,
    /// More counts for the summary.
    pub counts: serde_json::Map<String, serde_json::Value>,
}

impl Format {
    /// The format that a file's name asks for.
    pub fn of(path: &Path) -> Result<Self> {
        let name = path
            .file_name()
            .unwrap_or_default()
            .to_string_lossy()
            .to_ascii_lowercase();
        Ok(
            match name.strip_suffix(".gz").map(|name| name.rsplit('.').next()) {
                Some(Some("pb" | "pprof" | "prof")) => Self::Pprof,
                _ => match name.rsplit_once('.').map(|(_, extension)| extension) {
                    None | Some("txt" | "top") => Self::Top,
                    Some("folded" | "collapsed") => Self::Folded,
                    Some("svg") => Self::Svg,
                    Some("pprof" | "prof") => Self::Pprof,
                    Some("pftrace" | "perfetto-trace" | "perfetto") => Self::Perfetto,
                    Some("data") => Self::Perf,
                    Some("branches") => Self::Branches,
                    Some("json") => Self::Summary,
                    Some(extension) => bail!(
                        "no format goes by the extension .{extension}: give --format, or use .txt, .folded, .svg, .pprof, .pftrace, .data, .branches or .json"
                    ),
                },
            },
        )
    }

    /// Writes `profile`, which holds the samples of one event.
    pub fn write(self, profile: &Profile, about: &About, out: &mut impl Write) -> Result<()> {
        match self {
            Self::Top => top::write(profile, out)?,
            Self::Folded => folded::lines(profile)
                .iter()
                .try_for_each(|line| writeln!(out, "{line}"))?,
            Self::Svg => folded::write_svg(profile, about, out)?,
            Self::Pprof => pprof::write(profile, about, out)?,
            Self::Perfetto => perfetto::write(profile, out)?,
            // These are not made from a profile, but by a listener.
            Self::Branches | Self::Perf => {}
            Self::Summary => writeln!(out, "{:#}", summary::json(profile, about))?,
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests;
