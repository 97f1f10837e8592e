//! What each process is called and what it maps, at the time of the record being read.

mod exited;
mod listed;
mod running;
mod space;
mod trampolines;
mod workload;

use std::cell::OnceCell;
use std::collections::hash_map::Entry;
use std::rc::{Rc, Weak};
use std::sync::Arc;

use foldhash::{HashMap, HashSet};
use rustix::io::Errno;
use rustix::process::{Pid, test_kill_process};

pub use listed::Listed;
pub use running::{Account, wall_time};
pub use space::{AddressSpace, Mapping};
pub use trampolines::Trampolines;
pub use workload::Cgroups;

use crate::record::{Mmap, TaskId, mappings};
use crate::text::printable;
use exited::Exited;
use running::Running;

/// How many exited threads are remembered for the samples of their last moments.
const EXITED_FOR_SAMPLES: usize = 1024;
/// The same for the trace of a recording, which lags behind its other records.
const EXITED_FOR_TRACE: usize = 32_768;
/// Every so many sweeps, each process is checked for an end that no record told of.
const AUDIT_SWEEPS: u32 = 30;

/// A process.
#[derive(Debug, Default)]
pub struct Process {
    /// The name of its main thread.
    pub name: Option<Arc<str>>,
    /// Its executable mappings.
    pub space: AddressSpace,
    /// When it began or last ran exec, or 0 if that was not seen.
    pub started: u64,
    /// The path of the jitdump file that it writes.
    pub jit_dump: Option<Box<[u8]>>,
    /// Set if some of `space` is from `/proc`.
    pub listed: Option<Rc<Listed>>,
    /// What lives as long as it does.
    life: OnceCell<Rc<()>>,
    /// When code that it had was last replaced. Older trace cannot be decoded with `space`.
    pub code_changed: u64,
    /// When `space` was begun. What had this ID earlier may have had other mappings.
    pub known_since: u64,
    /// Whether `space` has every mapping, which is false for a process that was already running.
    is_complete: bool,
    /// The thread that it is a copy of, while `space` lacks what it inherited.
    forked_from: Option<TaskId>,
    /// The number of its main thread's exit.
    exit: Option<u64>,
    /// The sweeps since then.
    sweeps_since_exit: u8,
    /// Whether the last audit did not find it.
    was_missed: bool,
    /// The threads of a recorded process that still run, other than the main one.
    threads: HashSet<u32>,
    /// What had this ID before. A recording needs it, because its trace lags behind its other records.
    earlier: Option<Box<Process>>,
}

impl Process {
    /// A token for what later stages keep about it. It is unique while they hold it, and dead once the
    /// process is forgotten.
    pub fn life(&self) -> Weak<()> {
        Rc::downgrade(self.life.get_or_init(Rc::default))
    }

    fn note(&mut self, mmap: &Mmap<'_>) {
        // A runtime maps its dump as executable, for no other reason than that profilers see it.
        let name = mmap.path.rsplit(|&byte| byte == b'/').next();
        if name.is_some_and(|name| name.starts_with(b"jit-") && name.ends_with(b".dump")) {
            self.jit_dump = Some(mmap.path.into());
        }
    }
}

/// A thread of a recording.
#[derive(Debug)]
struct Thread {
    pid: u32,
    name: Option<Arc<str>>,
    /// The number of its exit.
    exit: Option<u64>,
}

/// The processes of a machine.
#[derive(Debug)]
pub struct Processes {
    is_live: bool,
    processes: HashMap<u32, Process>,
    /// Live samples carry their process and name, so only a recording needs this.
    threads: HashMap<u32, Thread>,
    exited: Exited,
    sweeps: u32,
}

impl Processes {
    /// `is_live` says that the processes are those of `/proc`.
    pub fn new(is_live: bool) -> Self {
        Self {
            is_live,
            processes: HashMap::default(),
            threads: HashMap::default(),
            exited: Exited::new(EXITED_FOR_SAMPLES),
            sweeps: 0,
        }
    }

    /// Says that this is a recording with trace, which asks for processes long after their end.
    pub fn expect_trace(&mut self) {
        self.exited.limit = EXITED_FOR_TRACE;
    }

    /// Takes a new mapping of the process `pid`.
    pub fn map(&mut self, pid: u32, mmap: &Mmap<'_>) {
        if let Some(process) = self.followed(pid) {
            process.note(mmap);
            let range = mmap.start..mmap.start.saturating_add(mmap.len);
            if let Some(listed) = &process.listed
                && process.space.overlapping(&range).any(Mapping::is_listed)
            {
                listed.replace(range, mmap.time);
            }
            if process.space.insert(mmap) {
                process.code_changed = mmap.time;
            }
        }
    }

    /// Takes a thread's new name.
    pub fn rename(&mut self, task: TaskId, time: u64, name: &[u8], exec: bool) {
        let name = printable(name);
        if exec {
            self.replace(
                task.pid,
                time,
                Process {
                    is_complete: true,
                    ..Process::default()
                },
            );
        }
        if task.pid == task.tid
            && let Some(process) = self.followed(task.pid)
        {
            process.name = Some(name.clone());
        }
        self.announce(task, Some(name));
    }

    /// Takes a new thread or process.
    pub fn fork(&mut self, task: TaskId, parent: TaskId, time: u64, is_new: bool) {
        let name = self.thread_name(parent.tid);
        if is_new && task.pid != parent.pid {
            let known = self
                .processes
                .get(&parent.pid)
                .filter(|parent| parent.is_complete || !self.is_live);
            let child = known.map(|parent| Process {
                name: name.clone().or_else(|| parent.name.clone()),
                space: parent.space.clone(),
                is_complete: true,
                ..Process::default()
            });
            self.replace(
                task.pid,
                time,
                child.unwrap_or(Process {
                    forked_from: Some(parent),
                    ..Process::default()
                }),
            );
        }
        self.announce(task, name);
    }

    /// Takes the end of a thread. The process stays for the samples of its last moments.
    pub fn exit(&mut self, task: TaskId) {
        if self.is_live && task.pid != task.tid {
            return;
        }
        let exit = Some(self.exited.push(task));
        if let Some(thread) = self.threads.get_mut(&task.tid) {
            thread.exit = exit;
        }
        if let Some(process) = self.processes.get_mut(&task.pid) {
            process.threads.remove(&task.tid);
            // It is remembered from the end of its last thread.
            if task.pid == task.tid || process.exit.is_some() {
                process.exit = exit;
            }
        }
        while let Some((task, exit)) = self.exited.pop_excess() {
            self.forget(task, exit);
        }
    }

    /// Forgets everything, so that `/proc` is read again.
    pub fn distrust(&mut self) {
        self.processes.clear();
    }

    /// The process of a thread that was sampled under the name `comm`. Only here is `/proc` read, so
    /// never for the sake of a process outside the scope.
    pub fn sampled(&mut self, task: TaskId, time: u64, comm: Option<&[u8]>) -> &Process {
        let process = self.processes.entry(task.pid).or_default();
        if let Some(comm) = comm.filter(|_| self.is_live && !process.is_complete && task.pid != 0) {
            // A child that is already gone had the mappings of its parent.
            let running =
                Running::read(task, comm).or_else(|| Running::read(process.forked_from?, comm));
            if let Some(Running { name, maps }) = running {
                process.name.get_or_insert(name);
                process.listed = Some(Rc::new(Listed::now()));
                // What the records have said is right for this sample, and `/proc` may be newer.
                for mmap in mappings(&maps) {
                    process.note(&mmap);
                    process.space.insert_if_free(&mmap);
                }
                (process.is_complete, process.known_since) = (true, time);
            }
        }
        process
    }

    /// The process that had the ID `pid` at `time`.
    pub fn at(&self, pid: u32, time: u64) -> Option<&Process> {
        let mut generations = std::iter::successors(self.processes.get(&pid), |process| {
            process.earlier.as_deref()
        });
        generations.find(|process| process.started <= time || process.earlier.is_none())
    }

    /// The thread `tid` of a recording. One that was never announced is taken for a main thread.
    pub fn task(&self, tid: u32) -> TaskId {
        TaskId {
            pid: self.threads.get(&tid).map_or(tid, |thread| thread.pid),
            tid,
        }
    }

    /// The name of a thread of a recording.
    pub fn thread_name(&self, tid: u32) -> Option<Arc<str>> {
        self.threads.get(&tid)?.name.clone()
    }

    /// Drops the live processes that are gone, once their last records have had time to arrive.
    pub fn sweep(&mut self) {
        self.sweeps = (self.sweeps + 1) % AUDIT_SWEEPS;
        self.processes.retain(|&pid, process| {
            if process.exit.is_some() {
                process.sweeps_since_exit = process.sweeps_since_exit.saturating_add(1);
                // Other threads may outlive the main one.
                return process.sweeps_since_exit < 2 || exists(pid);
            }
            // Its main thread may have exited before the records began.
            self.sweeps != 0 || exists(pid) || !std::mem::replace(&mut process.was_missed, true)
        });
    }

    fn announce(&mut self, task: TaskId, name: Option<Arc<str>>) {
        if self.is_live {
            return;
        }
        let TaskId { pid, tid } = task;
        let exit = None;
        self.threads.insert(tid, Thread { pid, name, exit });
        if let Some(process) = self.followed(pid).filter(|_| pid != tid) {
            process.threads.insert(tid);
        }
    }

    /// Drops a thread and its process, unless their IDs have been taken again since `exit`.
    fn forget(&mut self, task: TaskId, exit: u64) {
        if let Entry::Occupied(thread) = self.threads.entry(task.tid)
            && thread.get().exit == Some(exit)
        {
            thread.remove();
        }
        if let Entry::Occupied(process) = self.processes.entry(task.pid)
            && process.get().exit == Some(exit)
            && process.get().threads.is_empty()
            && !(self.is_live && exists(task.pid))
        {
            process.remove();
        }
    }

    /// All tasks outside the agent's pid namespace have the ID 0, so nothing can be known of them.
    fn followed(&mut self, pid: u32) -> Option<&mut Process> {
        (pid != 0).then(|| self.processes.entry(pid).or_default())
    }

    fn replace(&mut self, pid: u32, time: u64, new: Process) {
        /// Enough for a chain of wrapper scripts.
        const GENERATIONS: usize = 8;
        let keeps_history = !self.is_live;
        if let Some(process) = self.followed(pid) {
            let mut old = std::mem::replace(
                process,
                Process {
                    started: time,
                    known_since: time,
                    code_changed: time,
                    ..new
                },
            );
            if let Some(listed) = &old.listed {
                listed.replace(0..u64::MAX, time);
            }
            // A thread that runs exec takes its process's ID, and no record ends its own.
            let threads = std::mem::take(&mut old.threads);
            process.earlier = (keeps_history && (old.started != 0 || !old.space.is_empty()))
                .then(|| Box::new(old));
            if let Some(oldest) =
                (0..GENERATIONS).try_fold(process, |process, _| process.earlier.as_deref_mut())
            {
                oldest.earlier = None;
            }
            threads
                .into_iter()
                .for_each(|tid| self.exit(TaskId { pid, tid }));
        }
    }
}

fn exists(pid: u32) -> bool {
    Pid::from_raw(pid as i32).is_some_and(|pid| test_kill_process(pid) != Err(Errno::SRCH))
}

#[cfg(test)]
mod tests;
