//! Keeps each thread's history for as long as nothing has broken it.

use foldhash::HashMap;

use super::stitch::History;
use crate::process::Process;
use crate::record::{Record, Sample};

/// At this many, the half that has gone longest without a sample is forgotten.
const MAX_THREADS: usize = 2048;
/// No kernel has more CPUs.
const MAX_CPUS: u32 = 8192;

#[derive(Default)]
struct Thread {
    history: History,
    /// The number, the time and the CPU of its last sample.
    last: (u64, u64, Option<u32>),
}

#[derive(Default)]
pub struct Threads {
    by_tid: HashMap<u32, Thread>,
    /// The samples so far.
    count: u64,
    /// The number of the last sample before a loss.
    lost_after: u64,
    /// The number of each CPU's last sample, unless it has changed tasks since.
    last_on_cpu: HashMap<u32, u64>,
    /// Whether the events are on threads. The kernel then saves the entries at a context switch.
    is_per_thread: bool,
    has_switches: bool,
}

impl Threads {
    pub fn observe(&mut self, record: &Record<'_>) {
        match *record {
            Record::Comm {
                task, exec: true, ..
            }
            | Record::Fork { task, .. }
            | Record::Exit(task) => _ = self.by_tid.remove(&task.tid),
            Record::Lost(_) | Record::SidebandLost => self.lost_after = self.count,
            Record::TracedThread(_) => self.is_per_thread = true,
            Record::Switch { cpu, .. } => {
                self.has_switches = true;
                self.last_on_cpu.remove(&cpu);
            }
            _ => {}
        }
    }

    /// The history that `sample` continues.
    pub fn history(&mut self, sample: &Sample<'_>, process: &Process) -> &mut History {
        if self.by_tid.len() >= MAX_THREADS {
            let mut numbers: Vec<_> = self.by_tid.values().map(|thread| thread.last.0).collect();
            let median = *numbers.select_nth_unstable(MAX_THREADS / 2).1;
            self.by_tid.retain(|_, thread| thread.last.0 > median);
        }
        self.count += 1;
        let thread = self.by_tid.entry(sample.task.tid).or_default();
        let (number, time, cpu) =
            std::mem::replace(&mut thread.last, (self.count, sample.time, sample.cpu));
        let before_on_cpu = sample
            .cpu
            .filter(|&cpu| cpu < MAX_CPUS)
            .map(|cpu| self.last_on_cpu.insert(cpu, self.count));

        // Through Linux 6.13, `intel_pmu_lbr_sched_task` wipes the entries of an event on a whole CPU.
        let (is_wiped, is_certain) = match sample.branch_stack.unbroken_since {
            Some(since) => (since >= time, true),
            None if self.is_per_thread => (false, true),
            None => (
                cpu != sample.cpu || before_on_cpu.is_some_and(|before| before != Some(number)),
                self.has_switches && sample.cpu.is_some(),
            ),
        };
        // All tasks outside the recorder's pid namespace have the ID 0.
        if is_wiped
            || number <= self.lost_after
            || process.code_changed > time
            || sample.task.tid == 0
        {
            thread.history.forget();
        }
        thread.history.may_be_wiped = !is_certain;
        &mut thread.history
    }
}
