//! Which task had each CPU when, from the switch records of a recording.

use std::collections::VecDeque;
use std::ops::Range;

use foldhash::{HashMap, HashSet};

use crate::record::{AuxQueue, TaskId};

/// The switches of one CPU that are kept for trace that has yet to be read.
const MAX_HISTORY: usize = 1 << 18;

/// A task's time on a CPU, which lasts until the next turn starts.
#[derive(Clone, Copy, Debug)]
struct Turn {
    start: u64,
    /// `None` where the records only say that a traced task left.
    task: Option<TaskId>,
}

#[derive(Debug, Default)]
pub struct Schedule {
    cpus: HashMap<u32, VecDeque<Turn>>,
    /// The threads that per-task events were opened on, and their descendants. Old files do not say.
    family: HashSet<u32>,
}

impl Schedule {
    pub fn trace(&mut self, tid: u32) {
        self.family.insert(tid);
    }

    pub fn fork(&mut self, task: TaskId, parent: TaskId) {
        if self.family.contains(&parent.tid) {
            self.family.insert(task.tid);
        }
    }

    /// Whether more than one thread can have left trace in `queue`.
    pub fn is_shared(&self, queue: AuxQueue) -> bool {
        queue.cpu.is_some()
            && !(self.family.len() == 1 && queue.tid.is_some_and(|tid| self.family.contains(&tid)))
    }

    pub fn switch(&mut self, cpu: u32, time: u64, to: Option<TaskId>) {
        let turns = self.cpus.entry(cpu).or_default();
        if turns.back().is_none_or(|last| last.task != to) {
            if turns.len() == MAX_HISTORY {
                turns.pop_front();
            }
            turns.push_back(Turn {
                start: time,
                task: to,
            });
        }
    }

    /// When `task`, which is running now, last took `queue` over from another.
    pub fn switched_in(&self, queue: AuxQueue, task: TaskId) -> Option<u64> {
        /// Bounds the search. What was traced so long ago is in no sample.
        const MOST_TURNS: usize = 256;
        let turns = self.cpus.get(&queue.cpu?)?;
        turns.back().filter(|turn| turn.task == Some(task))?;
        let is_harmless = |other: TaskId| {
            other == task
                || queue.tid.is_some() && (other.tid == 0 || !self.is_traced(queue, other))
        };
        let own = turns
            .iter()
            .rev()
            .take(MOST_TURNS)
            .take_while(|turn| turn.task.is_none_or(is_harmless));
        own.filter(|turn| turn.task == Some(task))
            .last()
            .map(|turn| turn.start)
    }

    /// The tasks that can have left trace in `queue` during `time`, if that is known.
    pub fn tasks(
        &self,
        queue: AuxQueue,
        time: &Range<u64>,
    ) -> Option<impl Iterator<Item = TaskId> + Clone> {
        /// Less than a task takes to get from a switch to user space and back to the kernel.
        const RESTART_NS: u64 = 1000;
        let turns = self.cpus.get(&queue.cpu?)?;
        let after = |time| turns.partition_point(|turn| turn.start <= time);
        let (mut first, mut end) = (after(time.start).checked_sub(1), after(time.end));
        if queue.tid.is_some() {
            // Tracing restarts, with a timestamp, around the time that the switch-in is recorded.
            first = first.map_or(Some(0), |first| {
                Some(first + usize::from(turns[first].task.is_none()))
            });
            end = after(time.end.saturating_sub(RESTART_NS));
        }
        let end = end.max(first? + 1).min(turns.len());
        let tasks = turns.range(first?..end).filter_map(|turn| turn.task);
        Some(tasks.filter(move |&task| self.is_traced(queue, task)))
    }

    fn is_traced(&self, queue: AuxQueue, task: TaskId) -> bool {
        queue.tid.is_none() || self.family.is_empty() || self.family.contains(&task.tid)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const A: TaskId = TaskId { pid: 1, tid: 1 };
    const B: TaskId = TaskId { pid: 2, tid: 2 };
    const IDLE: TaskId = TaskId { pid: 0, tid: 0 };
    const CPU_WIDE: AuxQueue = AuxQueue {
        index: 0,
        cpu: Some(0),
        tid: None,
    };
    const PER_TASK: AuxQueue = AuxQueue {
        tid: Some(A.tid),
        ..CPU_WIDE
    };

    fn schedule(turns: &[(u64, Option<TaskId>)]) -> Schedule {
        let mut schedule = Schedule::default();
        turns
            .iter()
            .for_each(|&(time, to)| schedule.switch(0, time, to));
        schedule
    }

    fn tasks(schedule: &Schedule, queue: AuxQueue, time: Range<u64>) -> Option<Vec<TaskId>> {
        schedule.tasks(queue, &time).map(Iterator::collect)
    }

    #[test]
    fn a_time_has_the_tasks_whose_turns_it_touches() {
        let schedule = schedule(&[
            (10, Some(A)),
            (20, Some(IDLE)),
            (30, Some(A)),
            (40, Some(B)),
        ]);
        assert_eq!(tasks(&schedule, CPU_WIDE, 12..35), Some(vec![A, IDLE, A]));
        assert_eq!(tasks(&schedule, CPU_WIDE, 35..45), Some(vec![A, B]));
        assert_eq!(tasks(&schedule, CPU_WIDE, 40..40), Some(vec![B]));
        assert_eq!(tasks(&schedule, CPU_WIDE, 5..15), None);
        assert_eq!(
            (
                schedule.switched_in(CPU_WIDE, B),
                schedule.switched_in(CPU_WIDE, A)
            ),
            (Some(40), None)
        );
    }

    #[test]
    fn a_task_s_trace_may_start_before_its_switch_record() {
        let schedule = schedule(&[(10, Some(A)), (2000, None), (3000, Some(B)), (8000, None)]);
        assert_eq!(tasks(&schedule, PER_TASK, 9..2999), Some(vec![A]));
        assert_eq!(tasks(&schedule, PER_TASK, 9..3100), Some(vec![A]));
        assert_eq!(tasks(&schedule, PER_TASK, 2999..9000), Some(vec![B]));
        // Between a task and its child, the kernel leaves the trace running.
        assert_eq!(tasks(&schedule, PER_TASK, 9..7000), Some(vec![A, B]));
    }

    #[test]
    fn only_a_traced_thread_s_family_shares_its_buffer() {
        let child = TaskId { pid: 3, tid: 3 };
        let mut schedule = schedule(&[
            (5, Some(child)),
            (10, Some(A)),
            (20, Some(B)),
            (30, Some(A)),
        ]);
        schedule.trace(A.tid);
        schedule.fork(IDLE, B);
        assert!(!schedule.is_shared(PER_TASK) && schedule.is_shared(CPU_WIDE));
        schedule.fork(child, A);
        assert!(schedule.is_shared(PER_TASK));
        assert_eq!(
            [PER_TASK, CPU_WIDE].map(|queue| schedule.switched_in(queue, A)),
            [Some(10), Some(30)]
        );
    }
}
