//! What each process is called and what it maps, at the time of the record being read.

mod running;
mod space;
mod workload;

use std::sync::Arc;

use foldhash::HashMap;
use rustix::io::Errno;
use rustix::process::{Pid, test_kill_process};

pub use space::{AddressSpace, Mapping};
pub use workload::{Cgroup, Cgroups};

use crate::record::{Mmap, TaskId, mappings};
use crate::text::printable;
use running::Running;

/// A process.
#[derive(Clone, Debug, Default)]
pub struct Process {
    /// The name of its main thread.
    pub name: Option<Arc<str>>,
    /// Its executable mappings.
    pub space: AddressSpace,
    /// When it began or last ran exec, if that was seen.
    started: u64,
    /// When code that it had was last replaced. Older trace cannot be decoded with `space`.
    pub code_changed: u64,
    /// When `space` was begun. What had this ID earlier may have had other mappings.
    pub known_since: u64,
    /// Whether `space` has every mapping, which is false for a process that was already running.
    is_complete: bool,
    /// The thread that it is a copy of, while `space` lacks what it inherited.
    forked_from: Option<TaskId>,
    /// The sweeps since its main thread exited.
    sweeps_since_exit: Option<u8>,
    /// What had this ID before. A recording needs it, because its trace lags behind its other records.
    earlier: Option<Box<Process>>,
}

/// The processes of a machine.
#[derive(Debug)]
pub struct Processes {
    is_live: bool,
    processes: HashMap<u32, Process>,
    /// Each thread's process and name. Live samples carry both, so only a recording needs this.
    threads: HashMap<u32, (u32, Option<Arc<str>>)>,
}

impl Processes {
    /// `is_live` says that the processes are those of `/proc`.
    pub fn new(is_live: bool) -> Self {
        Self {
            is_live,
            processes: HashMap::default(),
            threads: HashMap::default(),
        }
    }

    /// Takes a new mapping of the process `pid`.
    pub fn map(&mut self, pid: u32, mmap: &Mmap<'_>) {
        if let Some(process) = self.followed(pid)
            && process.space.insert(mmap)
        {
            process.code_changed = mmap.time;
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
        if !self.is_live {
            self.threads.insert(task.tid, (task.pid, Some(name)));
        }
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
        if !self.is_live {
            self.threads.insert(task.tid, (task.pid, name));
        }
    }

    /// Takes the end of a thread. The process stays for the samples of its last moments.
    pub fn exit(&mut self, task: TaskId) {
        if let Some(process) = self
            .processes
            .get_mut(&task.pid)
            .filter(|_| task.pid == task.tid)
        {
            process.sweeps_since_exit = Some(0);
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
                // What the records have said is right for this sample, and `/proc` may be newer.
                mappings(&maps).for_each(|mmap| process.space.insert_if_free(&mmap));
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
            pid: self.threads.get(&tid).map_or(tid, |(pid, _)| *pid),
            tid,
        }
    }

    /// The name of a thread of a recording.
    pub fn thread_name(&self, tid: u32) -> Option<Arc<str>> {
        self.threads.get(&tid)?.1.clone()
    }

    /// Drops the live processes that are gone, once their last records have had time to arrive.
    pub fn sweep(&mut self) {
        self.processes.retain(|&pid, process| {
            let Some(sweeps) = &mut process.sweeps_since_exit else {
                return true;
            };
            *sweeps = sweeps.saturating_add(1);
            // Other threads may outlive the main one.
            *sweeps < 2
                || Pid::from_raw(pid as i32)
                    .is_some_and(|pid| test_kill_process(pid) != Err(Errno::SRCH))
        });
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
            let old = std::mem::replace(
                process,
                Process {
                    started: time,
                    known_since: time,
                    code_changed: time,
                    ..new
                },
            );
            process.earlier = (keeps_history && (old.started != 0 || !old.space.is_empty()))
                .then(|| Box::new(old));
            if let Some(oldest) =
                (0..GENERATIONS).try_fold(process, |process, _| process.earlier.as_deref_mut())
            {
                oldest.earlier = None;
            }
        }
    }
}
