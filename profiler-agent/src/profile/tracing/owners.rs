//! Says whose each run of a whole trace is.

use std::ops::Range;
use std::rc::Rc;

use foldhash::HashMap;

use super::past::Past;
use super::schedule::Schedule;
use crate::process::{AddressSpace, Process, Processes};
use crate::profile::namer::Namer;
use crate::record::{AuxQueue, TaskId};
use crate::trace::pt::is_kernel;

/// Stands for either of the tasks around a switch, in kernel code.
const EITHER_TASK: TaskId = TaskId {
    pid: u32::MAX,
    tid: u32::MAX,
};

/// The thread that some trace belongs to, as it was then.
pub struct Thread {
    /// No other has the same.
    pub serial: u64,
    pub task: TaskId,
    pub owner: u32,
    pub space: AddressSpace,
}

impl Thread {
    /// Whether it is one task. Each CPU has its own idle task, and all have the ID 0.
    pub fn is_one_task(&self) -> bool {
        self.task.tid != 0 && self.task != EITHER_TASK
    }
}

#[derive(Default)]
pub struct Owners {
    pub schedule: Schedule,
    pub past: Past,
    /// By task, and by when its state ended.
    threads: HashMap<(TaskId, [u64; 2]), Rc<Thread>>,
    serial: u64,
}

impl Owners {
    pub fn thread(&mut self, task: TaskId, owner: u32, space: AddressSpace) -> Rc<Thread> {
        self.serial += 1;
        Rc::new(Thread {
            serial: self.serial,
            task,
            owner,
            space,
        })
    }

    /// Says that processes or the profile may change before the next call.
    pub fn forget_threads(&mut self) {
        self.threads.clear();
    }

    /// The thread that ran `address` at some moment of `time`, if the records leave no doubt.
    pub fn of(
        &mut self,
        queue: AuxQueue,
        time: Option<Range<u64>>,
        address: u64,
        processes: &Processes,
        namer: &mut Namer,
    ) -> Option<Rc<Thread>> {
        let task = match self.schedule.is_shared(queue) {
            true => time
                .as_ref()
                .and_then(|time| self.task(queue, time, address, processes)),
            false => queue.tid.map(|tid| processes.task(tid)),
        };
        self.of_task(task, time, address, processes, namer)
    }

    /// `task` as it was when it ran `address`. Only kernel code can do without a task.
    pub fn of_task(
        &mut self,
        task: Option<TaskId>,
        time: Option<Range<u64>>,
        address: u64,
        processes: &Processes,
        namer: &mut Namer,
    ) -> Option<Rc<Thread>> {
        let task = task.or(is_kernel(address).then_some(EITHER_TASK))?;
        let state = self
            .past
            .state(task, &time.unwrap_or(0..u64::MAX), address, processes);
        let key = (task, state.as_ref().map_or([0; 2], |state| state.until));
        if let Some(thread) = self.threads.get(&key) {
            return Some(Rc::clone(thread));
        }
        let unknown = Process::default();
        let (process, name) = match state {
            Some(state) => (state.process, state.name),
            None if is_kernel(address) => (&unknown, processes.thread_name(task.tid)),
            None => return None,
        };
        let name = name.or((task.tid == 0).then(|| "swapper".into()));
        let owner = namer.owner(task.pid, process, name, (None, None));
        let thread = self.thread(task, owner, process.space.clone());
        self.threads.insert(key, Rc::clone(&thread));
        Some(thread)
    }

    fn task(
        &self,
        queue: AuxQueue,
        time: &Range<u64>,
        address: u64,
        processes: &Processes,
    ) -> Option<TaskId> {
        let tasks = self.schedule.tasks(queue, time)?;
        if is_kernel(address) {
            return sole(tasks);
        }
        let tasks = tasks.filter(|task| task.tid != 0);
        // Where timestamps are too far apart to tell, the code may be mapped in only one process.
        let may_have_code = |task: &TaskId| {
            let state = self.past.state(*task, time, address, processes);
            let space = state.map(|state| &state.process.space);
            space.is_none_or(|space| space.is_empty() || space.find(address).is_some())
        };
        sole(tasks.clone()).or_else(|| sole(tasks.filter(may_have_code)))
    }
}

fn sole(mut tasks: impl Iterator<Item = TaskId>) -> Option<TaskId> {
    tasks
        .next()
        .filter(|first| tasks.all(|task| task == *first))
}
