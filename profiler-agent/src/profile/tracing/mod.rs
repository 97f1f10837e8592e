//! Works out whose each piece of hardware trace is, and has it decoded.

mod decoder;
mod listener;
mod schedule;
mod stretches;

use super::Sampled;
use super::namer::Namer;
use crate::process::Processes;
use crate::record::{Record, TaskId};
use decoder::{Decoder, Thread};
pub use listener::BranchListener;
use schedule::Schedule;
use stretches::{Stretch, Stretches};

pub struct Tracing<'a> {
    schedule: Schedule,
    stretches: Stretches,
    decoder: Decoder<'a>,
}

impl<'a> Tracing<'a> {
    pub fn new(branches: Option<&'a mut dyn BranchListener>, _call_stacks: bool) -> Self {
        let mut decoder = Decoder::default();
        decoder.branches = branches;
        Self {
            schedule: Schedule::default(),
            stretches: Stretches::default(),
            decoder,
        }
    }

    /// Takes any record but a sample.
    pub fn add(&mut self, record: &Record<'_>, processes: &Processes, namer: &mut Namer) {
        match *record {
            Record::Fork { task, parent, .. } => self.schedule.fork(task, parent),
            Record::TracedThread(tid) => self.schedule.trace(tid),
            Record::Switch { cpu, time, to } => self.schedule.switch(cpu, time, to),
            Record::Trace(piece) => {
                namer.profile.totals.trace_bytes += piece.bytes.len() as u64;
                self.stretches.push(&piece);
                if self.stretches.is_full() {
                    self.add(&Record::Round, processes, namer);
                }
            }
            Record::TraceLost(position) => self.stretches.lost_at(position),
            Record::Round => self
                .stretches
                .end_round()
                .iter()
                .for_each(|stretch| self.stretch(stretch, processes, namer)),
            _ => {}
        }
    }

    /// Decodes the snapshot of a sample, if it has one.
    pub fn sample(&mut self, sampled: &Sampled<'_>, owner: u32, namer: &mut Namer) {
        let Sampled {
            sample, process, ..
        } = *sampled;
        let Some(snapshot) = &sample.snapshot else {
            return;
        };
        let totals = &mut namer.profile.totals;
        totals.aux_samples += 1;
        totals.trace_bytes += snapshot.bytes.len() as u64;
        // A CPU's buffer holds the trace of whatever ran there before, and an exec changes the code.
        let shared = snapshot
            .queue
            .filter(|&queue| self.schedule.is_shared(queue));
        let since = shared.map(|queue| {
            let switched_in = snapshot
                .switched_in
                .or_else(|| self.schedule.switched_in(queue, sample.task))?;
            Some((snapshot.clock?, switched_in.max(process.code_changed)))
        });
        match (snapshot.queue, since) {
            (None, _) | (_, Some(None)) => {
                totals.unowned_trace_bytes += snapshot.bytes.len() as u64
            }
            (Some(queue), since) => {
                let thread = Thread {
                    tid: sample.task.tid,
                    owner,
                    space: &process.space,
                };
                self.decoder.snapshot(
                    queue.index,
                    snapshot,
                    sample.time,
                    since.flatten(),
                    &thread,
                    namer,
                );
            }
        }
    }

    /// Puts all that has been taken into the profile.
    pub fn flush(&mut self, processes: &Processes, namer: &mut Namer) {
        self.stretches
            .finish()
            .iter()
            .for_each(|stretch| self.stretch(stretch, processes, namer));
        self.decoder.attribute(namer);
    }

    /// Says that the ID of an image is about to be reused. A flush comes first.
    pub fn forget(&mut self, image: u32) {
        self.decoder.forget(image);
    }

    fn stretch(&mut self, stretch: &Stretch, processes: &Processes, namer: &mut Namer) {
        let found = self
            .thread_of(stretch, processes)
            .and_then(|(task, time)| Some((task, processes.at(task.pid, time)?)));
        if stretch.follows_gap || found.is_none() {
            self.decoder.gap(stretch.queue.index, namer);
        }
        let Some((task, process)) = found else {
            namer.profile.totals.unowned_trace_bytes += stretch.bytes().len() as u64;
            return;
        };
        let owner = namer.owner(task.pid, process, processes.thread_name(task.tid), None);
        let thread = Thread {
            tid: task.tid,
            owner,
            space: &process.space,
        };
        self.decoder
            .stream(stretch.queue.index, stretch.bytes(), &thread, namer);
    }

    /// The thread that left `stretch`, and a time at which it had all the code in it.
    fn thread_of(&self, stretch: &Stretch, processes: &Processes) -> Option<(TaskId, u64)> {
        if self.schedule.is_shared(stretch.queue) {
            return self
                .schedule
                .sole_task(stretch.queue, stretch.time.clone()?);
        }
        let end = stretch.time.as_ref().map_or(u64::MAX, |time| time.end);
        Some((processes.task(stretch.queue.tid?), end))
    }
}
