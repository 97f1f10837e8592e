//! Keeps the operations of the tasks that the sampler passed, and gives each its thread.
//!
//! The ring of a CPU's samples is a sequence of marks: switches, losses, and the sampler's checks of
//! tasks in the scope. One task made all operations between two marks. They are kept if the second
//! mark is a check, and no tick of the clock is missing between the two.

use std::collections::VecDeque;

use foldhash::HashMap;

use super::Drained;
use crate::record::spe::{Decoder, Fields, Loss, Losses, Operation};
use crate::record::{Events, Record, Sample, TaskId, split};

/// What a task's ID reads as once it has been reaped, as it may be before its last switch.
const REAPED: u32 = u32::MAX;

#[derive(Default)]
struct Cpu {
    /// The operations after the last mark, with their times.
    pending: VecDeque<(u64, Operation)>,
    /// The time of the newest of them that came before the last batch.
    settled: u64,
    /// The task that has the CPU, and the time of the last mark, if they are known.
    turn: Option<(TaskId, u64)>,
    /// Those that are kept, until their check has its turn among the records of all rings.
    vouched: VecDeque<(u64, TaskId, Operation)>,
}

#[derive(Default)]
pub struct Vouching {
    cpus: HashMap<u32, Cpu>,
    /// The most time between two marks of a task that stays in the scope.
    longest_gap: u64,
    period: u64,
    /// When threads last ran exec or took a name. Their operations before that were another's.
    renamed: HashMap<u32, u64>,
    newest: u64,
    losses: Losses,
}

impl Vouching {
    /// Takes the operations up to the last mark of a batch, or later, and then its `rings`.
    /// `has_gap` says that whole rings were dropped since the last.
    pub fn add(&mut self, drained: &Drained, rings: [&[u8]; 2], events: &Events, has_gap: bool) {
        for cpu in self.cpus.values_mut() {
            cpu.settled = cpu.pending.back().map_or(0, |(time, _)| *time);
            cpu.turn.take_if(|_| has_gap);
        }
        self.decode(drained);
        // A loss does not say on which CPU it was. It comes right before a record that does.
        let mut follows_loss = false;
        for (_, record) in rings.into_iter().flat_map(split) {
            match events.parse(record) {
                Ok(Some(Record::Switch { cpu, time, to })) => {
                    self.switch(cpu, time, to, std::mem::take(&mut follows_loss))
                }
                Ok(Some(Record::Sample(check))) => {
                    self.check(&check, std::mem::take(&mut follows_loss))
                }
                Ok(Some(Record::Lost(_))) | Err(_) => follows_loss = true,
                Ok(_) => {}
            }
        }
        // A task outside the scope may keep its CPU for ever, and leave no mark.
        for cpu in self.cpus.values_mut() {
            let limit = cpu.settled.saturating_sub(self.longest_gap);
            self.losses[Loss::OutOfScope] += cpu.until(limit).len() as u64;
        }
    }

    /// Takes each record in time order, and passes on all but checks, which become operations.
    pub fn deliver(&mut self, record: Record<'_>, consume: &mut impl FnMut(Record<'_>)) {
        let Record::Sample(check) = record else {
            if let Record::Comm { task, time, .. } = record {
                self.renamed.insert(task.tid, time);
                self.newest = time;
            }
            return consume(record);
        };
        self.newest = check.time;
        let Some(cpu) = check.cpu.and_then(|cpu| self.cpus.get_mut(&cpu)) else {
            return;
        };
        while let Some((time, task, operation)) =
            cpu.vouched.pop_front_if(|(time, ..)| *time <= check.time)
        {
            if self.renamed.get(&task.tid).is_some_and(|at| time < *at) {
                self.losses[Loss::Unowned] += 1;
                continue;
            }
            let earlier = |now: u64| now.saturating_sub(check.time - time);
            consume(Record::Sample(operation.sample(Sample {
                task,
                time,
                period: self.period,
                monotonic_ns: check.monotonic_ns.map(earlier),
                ..check
            })));
        }
    }

    /// Passes on what was left out since the last call.
    pub fn end_batch(&mut self, is_last: bool, consume: &mut impl FnMut(Record<'_>)) {
        let oldest = self.newest.saturating_sub(self.longest_gap);
        self.renamed.retain(|_, time| *time >= oldest);
        for cpu in self.cpus.values_mut().filter(|_| is_last) {
            // The newest had no check yet.
            let last = cpu.pending.back().map_or(0, |(time, _)| *time);
            let limit = last.saturating_sub(self.longest_gap);
            self.losses[Loss::OutOfScope] += cpu.until(limit).len() as u64;
            self.losses[Loss::Unowned] += cpu.until(last).len() as u64;
        }
        consume(Record::SpeLosses(std::mem::take(&mut self.losses)));
    }

    fn decode(&mut self, drained: &Drained) {
        (self.period, self.longest_gap) = (drained.period, drained.tick_ns * 3 / 2);
        self.losses += drained.losses;
        let mut decoder = Decoder::default();
        for (cpu, bytes) in &drained.pieces {
            let pending = &mut self.cpus.entry(*cpu).or_default().pending;
            let mut keep = |fields: &Fields| match fields.timestamp.zip(drained.clock) {
                Some((ticks, clock)) => pending.push_back((clock.time(ticks), fields.into())),
                None => self.losses[Loss::Unowned] += 1,
            };
            decoder.push(bytes, &mut keep);
            decoder.finish(&mut keep);
        }
        self.losses += decoder.losses;
    }

    fn switch(&mut self, cpu: u32, time: u64, to: Option<TaskId>, follows_loss: bool) {
        let cpu = self.cpus.entry(cpu).or_default();
        let loss = if follows_loss {
            Loss::Unowned
        } else {
            Loss::OutOfScope
        };
        self.losses[loss] += cpu.until(time).len() as u64;
        cpu.turn = to.map(|task| (task, time));
    }

    fn check(&mut self, check: &Sample<'_>, follows_loss: bool) {
        let Some(cpu) = check.cpu.map(|cpu| self.cpus.entry(cpu).or_default()) else {
            return;
        };
        let turn = cpu.turn.filter(|_| !follows_loss);
        let is_alive = |task: &TaskId| task.pid != REAPED && task.tid != REAPED;
        let mut tasks = [check.task].into_iter().chain(turn.map(|(task, _)| task));
        let task = tasks.find(is_alive);
        let since = turn.map(|(_, since)| since);
        let since = since.filter(|since| check.time.saturating_sub(*since) <= self.longest_gap);
        let count = cpu.count_until(check.time);
        for (time, operation) in cpu.pending.drain(..count) {
            match (task, since) {
                (Some(task), Some(since)) if time >= since => {
                    cpu.vouched.push_back((time, task, operation))
                }
                _ => self.losses[Loss::Unowned] += 1,
            }
        }
        cpu.turn = task.map(|task| (task, check.time));
    }
}

impl Cpu {
    fn count_until(&self, limit: u64) -> usize {
        let pending = self.pending.iter();
        pending.take_while(|(time, _)| *time <= limit).count()
    }

    /// Removes the operations up to the time `limit`.
    fn until(&mut self, limit: u64) -> impl ExactSizeIterator {
        self.pending.drain(..self.count_until(limit))
    }
}

#[cfg(test)]
mod tests;
