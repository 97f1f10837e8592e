//! Which task had each CPU when, from the switch records of a recording.

use std::collections::VecDeque;
use std::ops::Range;

use foldhash::HashMap;

use crate::record::TaskId;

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
}

/// Which tasks leave trace in a per-CPU buffer.
pub enum Traced<'a> {
    /// All of them.
    Everyone,
    /// Those that this accepts. Tracing restarts, with a timestamp, when one of them comes in.
    Only(&'a dyn Fn(TaskId) -> bool),
}

impl Schedule {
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

    /// When `task`, which is running now, got `cpu`.
    pub fn switched_in(&self, cpu: u32, task: TaskId) -> Option<u64> {
        self.cpus
            .get(&cpu)?
            .back()
            .filter(|turn| turn.task == Some(task))
            .map(|turn| turn.start)
    }

    /// The one task whose trace a stretch of `time` can hold, and when it last ran in it.
    pub fn sole_task(
        &self,
        cpu: u32,
        time: Range<u64>,
        traced: &Traced<'_>,
    ) -> Option<(TaskId, u64)> {
        let turns = self.cpus.get(&cpu)?;
        let mut first = turns
            .partition_point(|turn| turn.start <= time.start)
            .checked_sub(1);
        let mut end = turns.partition_point(|turn| turn.start < time.end);
        if let Traced::Only(_) = traced {
            // Tracing restarts just before the switch-in is recorded, so a stretch may begin ahead of
            // its task's turn, and reach into the turn of the next.
            first = first.map_or(Some(0), |first| {
                Some(first + usize::from(turns[first].task.is_none()))
            });
            end = end.saturating_sub(1);
        }
        let first = first?;
        let leaves_trace = |task: &TaskId| match traced {
            Traced::Everyone => task.tid != 0,
            Traced::Only(is_traced) => is_traced(*task),
        };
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
}

#[cfg(test)]
mod tests {
    use super::*;

    const A: TaskId = TaskId { pid: 1, tid: 1 };
    const B: TaskId = TaskId { pid: 2, tid: 2 };
    const IDLE: TaskId = TaskId { pid: 0, tid: 0 };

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
        assert_eq!(
            schedule.sole_task(0, 12..35, &Traced::Everyone),
            Some((A, 35))
        );
        assert_eq!(
            schedule.sole_task(0, 12..25, &Traced::Everyone),
            Some((A, 20))
        );
        assert_eq!(schedule.sole_task(0, 35..45, &Traced::Everyone), None);
        assert_eq!(schedule.sole_task(0, 5..15, &Traced::Everyone), None);
        assert_eq!(
            (schedule.switched_in(0, B), schedule.switched_in(0, A)),
            (Some(40), None)
        );
    }

    #[test]
    fn a_task_s_trace_may_start_before_its_switch_record() {
        let schedule = schedule(&[(10, Some(A)), (20, None), (30, Some(B)), (40, None)]);
        let traced = Traced::Only(&|_| true);
        assert_eq!(schedule.sole_task(0, 9..29, &traced), Some((A, 20)));
        assert_eq!(schedule.sole_task(0, 29..50, &traced), Some((B, 40)));
    }
}
