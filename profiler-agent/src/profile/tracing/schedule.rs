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
            other == task || queue.tid.is_some() && !self.leaves_trace(queue, other)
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

    /// The one task whose trace a stretch of `time` can hold, and when it last ran in it.
    pub fn sole_task(&self, queue: AuxQueue, time: Range<u64>) -> Option<(TaskId, u64)> {
        let turns = self.cpus.get(&queue.cpu?)?;
        let mut first = turns
            .partition_point(|turn| turn.start <= time.start)
            .checked_sub(1);
        let mut end = turns.partition_point(|turn| turn.start < time.end);
        if queue.tid.is_some() {
            // Tracing restarts just before the switch-in is recorded, so a stretch may begin ahead of
            // its task's turn, and reach into the turn of the next.
            first = first.map_or(Some(0), |first| {
                Some(first + usize::from(turns[first].task.is_none()))
            });
            end = end.saturating_sub(1);
        }
        let first = first?;
        let leaves_trace = |task: &TaskId| self.leaves_trace(queue, *task);
        let overlapping =
            (first..end.max(first + 1).min(turns.len())).map(|index| (index, turns[index].task));
        let mut tasks =
            overlapping.filter_map(|(index, task)| Some((index, task.filter(leaves_trace)?)));
        let (index, task) = tasks.next()?;
        let last = tasks.try_fold(index, |_, (index, other)| (other == task).then_some(index))?;
        Some((
            task,
            turns
                .get(last + 1)
                .map_or(time.end, |next| next.start.min(time.end)),
        ))
    }

    fn leaves_trace(&self, queue: AuxQueue, task: TaskId) -> bool {
        task.tid != 0
            && (queue.tid.is_none() || self.family.is_empty() || self.family.contains(&task.tid))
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

    #[test]
    fn a_stretch_that_two_tasks_share_has_no_owner() {
        let schedule = schedule(&[
            (10, Some(A)),
            (20, Some(IDLE)),
            (30, Some(A)),
            (40, Some(B)),
        ]);
        assert_eq!(schedule.sole_task(CPU_WIDE, 12..35), Some((A, 35)));
        assert_eq!(schedule.sole_task(CPU_WIDE, 12..25), Some((A, 20)));
        assert_eq!(schedule.sole_task(CPU_WIDE, 35..45), None);
        assert_eq!(schedule.sole_task(CPU_WIDE, 5..15), None);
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
        let schedule = schedule(&[(10, Some(A)), (20, None), (30, Some(B)), (40, None)]);
        assert_eq!(schedule.sole_task(PER_TASK, 9..29), Some((A, 20)));
        assert_eq!(schedule.sole_task(PER_TASK, 29..50), Some((B, 40)));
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
