//! Which threads' live trace may be used.
//!
//! Only eBPF knows the scope. So a thread's trace counts only if one of its samples was kept during
//! that trace, and it was the same thread with the same code throughout.

use std::sync::Arc;

use foldhash::HashMap;

use crate::process::{Process, Processes};
use crate::profile::Owner;
use crate::record::{Record, TaskId, TraceCopy};
use crate::trace::Skip;

/// A table that outgrows this is emptied, which costs the snapshots that are under way.
const MAX_THREADS: usize = 1 << 14;

/// A thread's last kept sample.
pub struct Admission {
    pub task: TaskId,
    pub time: u64,
    pub comm: Option<Arc<str>>,
    pub owner: Owner,
}

#[derive(Default)]
pub struct Admissions {
    sampled: HashMap<u32, Admission>,
    /// When each thread ID was last given out, or its thread renamed.
    changed: HashMap<u32, u64>,
    /// Whether changes were missed since the last copy.
    has_missed: bool,
    /// Changes up to this time may have been missed.
    doubted_until: u64,
}

impl Admissions {
    pub fn admit(&mut self, admission: Admission) {
        if self.sampled.len() == MAX_THREADS {
            self.sampled.clear();
        }
        self.sampled.insert(admission.task.tid, admission);
    }

    /// Takes any record.
    pub fn observe(&mut self, record: &Record<'_>) {
        match *record {
            Record::Fork { task, time, .. } | Record::Comm { task, time, .. } => {
                if self.changed.len() == MAX_THREADS {
                    self.changed.clear();
                    self.doubted_until = time;
                }
                self.changed.insert(task.tid, time);
            }
            Record::SidebandLost => self.has_missed = true,
            Record::TraceCopy(TraceCopy { fragments, .. }) => {
                let last = fragments.last();
                if let Some((last, _)) = last.filter(|_| std::mem::take(&mut self.has_missed)) {
                    self.doubted_until = self.doubted_until.max(last.time);
                }
            }
            _ => {}
        }
    }

    /// The thread `tid` and its process, for trace from `since` until now.
    pub fn find<'a>(
        &'a self,
        tid: u32,
        since: u64,
        processes: &'a Processes,
    ) -> Result<(&'a Admission, &'a Process), Skip> {
        let admission = self.sampled.get(&tid).filter(|it| it.time >= since);
        let admission = admission.ok_or(Skip::NotSampled)?;
        let changed = self.changed.get(&tid).copied().unwrap_or(0);
        let process = processes
            .at(admission.task.pid, u64::MAX)
            .filter(|process| process.code_changed.max(changed).max(self.doubted_until) <= since);
        Ok((admission, process.ok_or(Skip::BeforeSwitchIn)?))
    }
}
