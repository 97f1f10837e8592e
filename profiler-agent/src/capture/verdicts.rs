//! Tells the eBPF filter which cgroups `--label` and `--exclude` admit.
//!
//! The filter rejects the tasks of a cgroup that is not in its table, and asks for it. A thread
//! answers, because identifying a pod reads files, for which the rings cannot wait.

use std::fs;
use std::os::unix::fs::{DirEntryExt, MetadataExt};
use std::path::Path;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use aya::maps::MapData;
use profiler_ebpf::verdict::{self, REQUESTS, Verdict};

use crate::cgroup::Hierarchy;
use crate::labels::{Directory, Selector};
use crate::sys::SharedMemory;

/// How long a new cgroup waits for its verdict.
const PERIOD: Duration = Duration::from_millis(50);

/// Keeps the table up to date until it is dropped.
pub struct Verdicts(#[expect(dead_code, reason = "closing it is the signal")] mpsc::Sender<()>);

struct Judge {
    selector: Selector,
    table: SharedMemory,
    hierarchy: Hierarchy,
    cgroups: Directory<u64>,
    evictions: usize,
}

impl Verdicts {
    /// Judges the cgroups that exist, so that they lose no sample, and then those that are asked for.
    pub fn start(selector: &Selector, table: &MapData) -> Result<Option<Self>> {
        if selector.is_empty() {
            return Ok(None);
        }
        let mut judge = Judge {
            selector: selector.clone(),
            table: SharedMemory::map(table.fd(), verdict::WORDS as usize * 8)?,
            hierarchy: hierarchy()?,
            cgroups: Directory::under(selector.settings()),
            evictions: 0,
        };
        judge.judge_all();
        let (running, stopped) = mpsc::channel();
        let thread = std::thread::Builder::new().name("labels".into());
        thread.spawn(move || {
            while stopped.recv_timeout(PERIOD) == Err(RecvTimeoutError::Timeout) {
                if let Err(error) = judge.answer() {
                    judge.clear();
                    return log::error!("nothing more will be sampled: {error:#}");
                }
            }
        })?;
        Ok(Some(Self(running)))
    }
}

/// The v2 hierarchy, if it is one by which pods can be told apart.
fn hierarchy() -> Result<Hierarchy> {
    let hierarchy = Hierarchy::find().context(
        "--label and --exclude need cgroup v2, which is not mounted under /sys/fs/cgroup",
    )?;
    check_pods(&hierarchy)?;
    Ok(hierarchy)
}

fn check_pods(hierarchy: &Hierarchy) -> Result<()> {
    let has_pods =
        |top: &Path| top.join("kubepods").exists() || top.join("kubepods.slice").exists();
    ensure!(
        !has_pods("/sys/fs/cgroup/memory".as_ref()) || has_pods(hierarchy.mount()),
        "--label and --exclude need pods to be in cgroup v2, and this node has them in v1 alone"
    );
    Ok(())
}

impl Judge {
    fn answer(&mut self) -> Result<()> {
        if self.hierarchy.mount().ends_with("unified") {
            check_pods(&self.hierarchy)?;
        }
        for slot in 0..REQUESTS as usize {
            let request = &self.table.words()[slot];
            if request.load(Ordering::Relaxed) != 0 {
                self.judge(request.swap(0, Ordering::Relaxed));
            }
        }
        Ok(())
    }

    fn clear(&self) {
        let words = self.table.words().iter();
        words.for_each(|word| word.store(0, Ordering::Relaxed));
    }

    /// A cgroup's ID is the inode of its folder.
    fn judge_all(&mut self) {
        let mut pending = vec![self.hierarchy.mount().to_owned()];
        self.judge(pending[0].metadata().map_or(0, |root| root.ino()));
        // More would push each other out of the table. The busy ones among them will be asked for.
        let mut room = verdict::WORDS / 4;
        while let Some(folder) = pending.pop() {
            for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
                if room > 0 && entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                    room -= 1;
                    self.judge(entry.ino());
                    pending.push(entry.path());
                }
            }
        }
    }

    fn judge(&mut self, id: u64) {
        let Some(cgroup) = self.cgroups.by_id(id) else {
            return;
        };
        let verdict = self.selector.verdict(Some(&cgroup.path), &cgroup.labels);
        if verdict == Verdict::Unidentified {
            // It stays out of the table, and so is asked for again while it runs.
            return;
        }
        let places = verdict::places(id).map(|index| &self.table.words()[index as usize]);
        let find = |is_free: &dyn Fn(u64) -> bool| {
            let mut places = places.iter();
            places.find(|place| is_free(verdict::id(place.load(Ordering::Relaxed))))
        };
        let place = find(&|holder| holder == id)
            .or_else(|| find(&|holder| holder == 0))
            .or_else(|| find(&|holder| self.hierarchy.path(holder).is_none()));
        self.evictions += usize::from(place.is_none());
        let place = place.unwrap_or(&places[self.evictions % places.len()]);
        place.store(verdict::entry(id, verdict), Ordering::Relaxed);
    }
}
