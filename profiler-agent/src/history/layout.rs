//! The names of the history's files. They are its only index, so nothing can disagree with them.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use jiff::Timestamp;

use super::{Millis, Period};

/// A later layout gets a folder of its own, and goes on reading this one.
pub const WINDOWS: &str = "history/v1";
pub const SUMS: &str = "history/v1/sums";
pub const CAPTURES: &str = "captures/v1";

/// A stretch that is stored as one file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Window {
    /// Its place in the order of writing, which holds even if the clock is set back.
    pub number: u64,
    pub period: Period,
    /// Whether nothing was sampled. Its file is then empty.
    pub is_idle: bool,
}

/// A time within a file name.
pub fn stamp(time: Millis) -> String {
    let time = Timestamp::from_millisecond(time).unwrap_or(Timestamp::MAX);
    time.strftime("%Y%m%dT%H%M%S%.3fZ").to_string()
}

impl Window {
    /// Its path in the state directory.
    pub fn path(&self) -> PathBuf {
        let (start, length) = (stamp(self.period.start), self.period.length());
        let extension = if self.is_idle { "idle" } else { "pb.gz" };
        format!("{WINDOWS}/{start}-{length}-{}.{extension}", self.number).into()
    }

    fn parse(name: &str) -> Option<Self> {
        let idle = name.strip_suffix(".idle");
        let (start, rest) = idle.or(name.strip_suffix(".pb.gz"))?.split_once('-')?;
        let (length, digits) = rest.split_once('-')?;
        let start = start.parse::<Timestamp>().ok()?.as_millisecond();
        let end = start + Millis::from(length.parse::<u32>().ok()?);
        Some(Self {
            number: number(digits)?,
            period: Period { start, end },
            is_idle: idle.is_some(),
        })
    }
}

/// A file that holds the windows from `first` to `last` once more, merged, for speed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Sum {
    pub first: u64,
    pub last: u64,
}

impl Sum {
    /// Its path in the state directory.
    pub fn path(&self) -> PathBuf {
        format!("{SUMS}/{}-{}.pb.gz", self.first, self.last).into()
    }

    fn parse(name: &str) -> Option<Self> {
        let (first, last) = name.strip_suffix(".pb.gz")?.split_once('-')?;
        let (first, last) = (number(first)?, number(last)?);
        (first <= last).then_some(Self { first, last })
    }
}

/// The number of a window or a capture. It leaves room to count on.
pub fn number(text: &str) -> Option<u64> {
    text.parse().ok().filter(|&number| number < 1 << 62)
}

/// What is stored, oldest first.
#[derive(Default)]
pub struct Listing {
    pub state_dir: PathBuf,
    pub windows: Vec<Window>,
    pub sums: Vec<Sum>,
}

impl Listing {
    pub fn read(state_dir: &Path) -> Result<Self> {
        let mut windows = list(&state_dir.join(WINDOWS), Window::parse)?;
        windows.sort_unstable_by_key(|window| window.number);
        let mut sums = list(&state_dir.join(SUMS), Sum::parse)?;
        sums.sort_unstable();
        Ok(Self {
            state_dir: state_dir.to_owned(),
            windows,
            sums,
        })
    }

    /// A number that no file has.
    pub fn next_number(&self) -> u64 {
        let windows = self.windows.last().map(|window| window.number);
        let sums = self.sums.iter().map(|sum| sum.last);
        sums.chain(windows).max().unwrap_or(0) + 1
    }
}

/// The names in `folder` that `parse` knows. A folder that is not there has none.
pub fn list<T>(folder: &Path, parse: impl Fn(&str) -> Option<T>) -> Result<Vec<T>> {
    let entries = match std::fs::read_dir(folder) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            return Ok(Vec::new());
        }
        entries => entries.with_context(|| format!("cannot read {}", folder.display()))?,
    };
    let names = entries.flatten().map(|entry| entry.file_name());
    Ok(names.filter_map(|name| parse(name.to_str()?)).collect())
}
