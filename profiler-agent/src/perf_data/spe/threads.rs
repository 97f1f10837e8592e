//! Whose an operation was.

use foldhash::HashMap;

use super::{NONE, Packed, known};
use crate::record::{Record, TaskId};

/// Kernel code can be named without its thread.
const ANY_TASK: TaskId = TaskId {
    pid: NONE,
    tid: NONE,
};

pub struct Threads {
    /// Without real switch records, a CPU's last task is only the first that was traced there.
    has_switches: bool,
    /// The process of each thread that the recording has announced.
    processes: HashMap<u32, u32>,
    running: HashMap<u32, TaskId>,
    /// Whether a thread has begun, which would have inherited a buffer.
    has_forks: bool,
}

impl Threads {
    pub fn new(has_switches: bool) -> Self {
        Self {
            has_switches,
            processes: HashMap::default(),
            running: HashMap::default(),
            has_forks: false,
        }
    }

    pub fn observe(&mut self, record: &Record<'_>) {
        match *record {
            Record::Comm { task, .. } => _ = self.processes.insert(task.tid, task.pid),
            Record::Fork { task, is_new, .. } => {
                self.processes.insert(task.tid, task.pid);
                self.has_forks |= is_new;
            }
            Record::Switch { cpu, to, .. } if self.has_switches => match to {
                // A task that has been reaped has no ID.
                Some(task) if task.tid != NONE => _ = self.running.insert(cpu, task),
                _ => _ = self.running.remove(&cpu),
            },
            Record::Lost(_) => {
                self.running.clear();
                self.has_forks = true;
            }
            _ => {}
        }
    }

    pub fn of(&self, packed: &Packed) -> Option<TaskId> {
        let announced = |tid| {
            Some(TaskId {
                pid: *self.processes.get(&tid)?,
                tid,
            })
        };
        let any = |tid| announced(tid).unwrap_or(TaskId { pid: tid, tid });
        let (cpu, opened_on) = (known(packed.cpu), known(packed.tid));
        if cpu.is_none() && opened_on.is_some() {
            return opened_on.map(any);
        }
        let in_kernel = packed.operation.is_in_kernel();
        // The idle task runs no user code, so there a zero is a register that was never written.
        let context = known(packed.context).filter(|&tid| tid != 0 || in_kernel);
        let switched_to = || {
            let task = self.running.get(&cpu.filter(|_| packed.time != 0)?)?;
            Some(*task).filter(|task| task.tid != 0 || in_kernel)
        };
        let only_thread = || opened_on.filter(|_| !self.has_forks && self.processes.len() == 1);
        // A context is of the initial pid namespace, which the recorder may not have been in.
        (context.and_then(announced))
            .or_else(switched_to)
            .or_else(|| only_thread().or(context).map(any))
            .or(in_kernel.then_some(ANY_TASK))
    }
}
