//! What processes were like earlier. A whole trace is decoded after records that are newer.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;
use std::ops::Range;
use std::sync::Arc;

use foldhash::HashMap;

use crate::process::{Mapping, Process, Processes};
use crate::record::{Record, TaskId};

/// The earlier states that are kept of one process or thread, and of all.
const MAX_STATES: usize = 64;
const MAX_TOTAL: usize = 1 << 15;

#[derive(Default)]
struct History<T> {
    /// For each ID, oldest first, with the time at which each ended.
    states: HashMap<u32, VecDeque<(u64, T)>>,
    /// The ID of each state.
    order: VecDeque<u32>,
}

#[derive(Default)]
pub struct Past {
    processes: History<Process>,
    names: History<Arc<str>>,
}

/// A thread as it was for some time.
pub struct State<'a> {
    pub process: &'a Process,
    pub name: Option<Arc<str>>,
    /// When the process, and when the name, next changed.
    pub until: [u64; 2],
}

impl Past {
    /// Takes a record that `processes` has yet to take.
    pub fn add(&mut self, record: &Record<'_>, processes: &Processes) {
        let (pid, time) = match *record {
            Record::Comm {
                task, time, exec, ..
            } => {
                if let Some(name) = processes.thread_name(task.tid) {
                    self.names.keep(task.tid, time, name);
                }
                (exec.then_some(task.pid), time)
            }
            Record::Fork {
                task,
                parent,
                time,
                is_new,
            } => ((is_new && task.pid != parent.pid).then_some(task.pid), time),
            Record::Mmap(ref mmap) => {
                let end = mmap.start.saturating_add(mmap.len);
                let replaces_a_file = |pid: &u32| {
                    let Some(Process { space, .. }) = processes.at(*pid, u64::MAX) else {
                        return false;
                    };
                    let overlaps = |old: &Mapping| old.start < end && mmap.start < old.end;
                    // A JIT makes too many anonymous mappings to search all others for each.
                    match mmap.path.starts_with(b"//") {
                        true => space.find(mmap.start).is_some_and(Mapping::has_file),
                        false => space.iter().any(|old| overlaps(old) && old.has_file()),
                    }
                };
                // What the recorder made up to describe a running process has no time.
                let pid = mmap.pid.filter(|_| mmap.time != 0);
                (pid.filter(replaces_a_file), mmap.time)
            }
            _ => return,
        };
        if let Some(pid) = pid
            && let Some(process) = processes.at(pid, u64::MAX)
            && !process.space.is_empty()
        {
            let mut copy = Process::default();
            (copy.name, copy.space) = (process.name.clone(), process.space.clone());
            self.processes.keep(pid, time, copy);
        }
    }

    /// The state of `task` at some moment of `time`: the last in which `address` had code, if any.
    pub fn state<'a>(
        &'a self,
        task: TaskId,
        time: &Range<u64>,
        address: u64,
        processes: &'a Processes,
    ) -> Option<State<'a>> {
        let earlier = self.processes.of(task.pid);
        let now = processes.at(task.pid, u64::MAX);
        let states = earlier.map(|(until, process)| (*until, process));
        let mut chosen = None;
        for (until, process) in states.chain(now.map(|process| (u64::MAX, process))) {
            if until > time.start && (chosen.is_none() || process.space.find(address).is_some()) {
                chosen = Some((until, process));
            }
            if until > time.end {
                break;
            }
        }
        let (until, process) = chosen?;
        let mut names = self.names.of(task.tid);
        let name = names.find(|(renamed, _)| *renamed > time.end.min(until - 1));
        Some(State {
            process,
            name: name.map_or_else(
                || processes.thread_name(task.tid),
                |(_, name)| Some(name.clone()),
            ),
            until: [until, name.map_or(u64::MAX, |(renamed, _)| *renamed)],
        })
    }
}

impl<T> History<T> {
    fn of(&self, id: u32) -> impl Iterator<Item = &(u64, T)> {
        self.states.get(&id).into_iter().flatten()
    }

    fn keep(&mut self, id: u32, until: u64, state: T) {
        let states = self.states.entry(id).or_default();
        states.push_back((until, state));
        if states.len() > MAX_STATES {
            states.pop_front();
            return;
        }
        self.order.push_back(id);
        if self.order.len() > MAX_TOTAL
            && let Some(oldest) = self.order.pop_front()
            && let Entry::Occupied(mut states) = self.states.entry(oldest)
        {
            states.get_mut().pop_front();
            if states.get().is_empty() {
                states.remove();
            }
        }
    }
}
