//! The slow calls that triggers caught: each a timeline, a profile, and a record for the list.

use std::cmp::Reverse;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use prometheus::IntGauge;
use serde::{Deserialize, Serialize};

use super::layout::{self, CAPTURES};
use super::shelf::Shelf;
use super::{Filter, Millis, Period, millis};
use crate::output::{About, Format, breakdown};
use crate::profile::{Owner, Profile};

/// The list is read whole.
const MAX_CAPTURES: usize = 2000;
const MAX_PARTS: usize = 20;
const MAX_CALLERS: usize = 6;
/// A capture's files. The record is written last and removed first, so a listed capture is whole.
const EXTENSIONS: [&str; 3] = ["pftrace", "pb.gz", "json"];

/// Stored files hold this, so a field may be added and never changed.
#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Record {
    /// The name of its files, without their extensions.
    pub id: String,
    pub trigger: Arc<str>,
    /// When the call ended.
    pub time: Millis,
    pub duration_ns: u64,
    pub pid: u32,
    pub tid: u32,
    pub comm: Arc<str>,
    pub process: Arc<str>,
    pub workload: Arc<str>,
    pub cgroup: Option<Arc<str>>,
    pub uid: Option<u32>,
    pub labels: Arc<[(Arc<str>, Arc<str>)]>,
    pub samples: u32,
    pub traced_ns: u64,
    /// Where the time went, longest first.
    pub breakdown: Vec<Part>,
}

#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Part {
    pub state: String,
    /// A function, or the reason of a wait.
    pub name: Arc<str>,
    /// What led there, innermost first.
    pub callers: Vec<Arc<str>>,
    pub ns: u64,
}

pub struct Captures {
    shelf: Shelf,
    next_number: u64,
}

/// The number of the capture that a file is of, and the file's extension.
fn parse(name: &str) -> Option<(u64, &str)> {
    let (stamp, rest) = name.split_once('-')?;
    let (number, extension) = rest.split_once('.')?;
    let is_stamp = stamp.parse::<jiff::Timestamp>().is_ok() && !stamp.contains('/');
    (is_stamp && EXTENSIONS.contains(&extension)).then_some((layout::number(number)?, extension))
}

impl Captures {
    pub fn open(state_dir: &Path, bytes: IntGauge) -> Self {
        let mut shelf = Shelf::new(state_dir, &[CAPTURES], bytes);
        let files = layout::list(&state_dir.join(CAPTURES), |name| {
            let (number, extension) = parse(name)?;
            Some((number, extension == "json", name.to_owned()))
        });
        let mut files = files.unwrap_or_default();
        files.sort_unstable();
        for files in files.chunk_by(|a, b| a.0 == b.0) {
            for (number, _, name) in files {
                shelf.adopt(*number, 0, Path::new(CAPTURES).join(name));
            }
            if let Some(&(number, false, _)) = files.last() {
                shelf.remove(number);
            }
        }
        Self {
            shelf,
            next_number: files.last().map_or(1, |(number, ..)| number + 1),
        }
    }

    pub fn store(&mut self, capture: &Profile, max_bytes: u64) -> Result<()> {
        let number = self.next_number;
        self.next_number += 1;
        let record = Record::new(capture, number)?;
        let period = Period {
            start: record.time - (record.duration_ns / 1_000_000) as Millis,
            end: record.time,
        };
        let about = About {
            title: record.trigger.to_string(),
            time: Some(period.time()),
            ..About::default()
        };
        let mut files = [Vec::new(), Vec::new(), serde_json::to_vec_pretty(&record)?];
        Format::Perfetto.write(capture, &about, &mut files[0])?;
        Format::Pprof.write(capture, &about, &mut files[1])?;
        (self.shelf).make_room(&files.each_ref().map(Vec::len), max_bytes)?;
        self.shelf.keep(MAX_CAPTURES - 1);
        let written = (EXTENSIONS.iter().zip(&files)).try_for_each(|(extension, content)| {
            let path = format!("{CAPTURES}/{}.{extension}", record.id);
            self.shelf.put(number, 0, path.into(), content)
        });
        written.inspect_err(|_| self.shelf.remove(number))
    }

    /// Those that `filter` admits, newest first. A record that cannot be read is left out.
    pub fn list(state_dir: &Path, filter: &Filter) -> Result<Vec<Record>> {
        let folder = state_dir.join(CAPTURES);
        let mut records = layout::list(&folder, |name| {
            let (number, _) = parse(name).filter(|&(_, extension)| extension == "json")?;
            let json = std::fs::read(folder.join(name)).ok()?;
            let record: Record = serde_json::from_slice(&json).ok()?;
            filter.admits(&record.owner()).then_some((number, record))
        })?;
        records.sort_unstable_by_key(|&(number, _)| Reverse(number));
        Ok(records.into_iter().map(|(_, record)| record).collect())
    }

    /// Where a capture's file is, if `name` can be that of one.
    pub fn path(state_dir: &Path, name: &str) -> Option<PathBuf> {
        parse(name).map(|_| state_dir.join(CAPTURES).join(name))
    }
}

impl Record {
    fn new(capture: &Profile, number: u64) -> Result<Self> {
        let call = capture.timeline.slow.first().context("it has no call")?;
        let (owner, time) = (
            capture.owners[call.stack.owner as usize].clone(),
            millis(call.ended_at),
        );
        let parts = breakdown(capture, |_| true).into_iter().map(|part| Part {
            state: part.state.name().to_owned(),
            name: part.name.into(),
            callers: (part
                .callers
                .iter()
                .take(MAX_CALLERS)
                .map(|&name| name.into()))
            .collect(),
            ns: part.ns,
        });
        Ok(Self {
            id: format!("{}-{number}", layout::stamp(time)),
            trigger: call.trigger.clone(),
            time,
            duration_ns: call.end.saturating_sub(call.start),
            pid: owner.pid,
            tid: call.tid,
            comm: owner.comm,
            process: owner.process,
            workload: owner.workload,
            cgroup: owner.cgroup,
            uid: owner.uid,
            labels: owner.labels,
            samples: call.samples,
            traced_ns: call.traced_ns,
            breakdown: parts.take(MAX_PARTS).collect(),
        })
    }

    fn owner(&self) -> Owner {
        Owner {
            pid: self.pid,
            comm: self.comm.clone(),
            process: self.process.clone(),
            workload: self.workload.clone(),
            cgroup: self.cgroup.clone(),
            uid: self.uid,
            labels: self.labels.clone(),
        }
    }
}
