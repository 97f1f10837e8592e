//! Works out whose each piece of hardware trace is, and has it decoded.
//!
//! A whole trace goes through the [`backlog`], which asks [`owners`], to the [`lanes`]. An AUX
//! sample is decoded at once. Both reach a [`worker`], whose steps go to the [`consumers`].

mod backlog;
mod calls;
mod code;
mod consumers;
mod coresight;
mod decoder;
mod kcore;
mod lanes;
mod ledger;
mod listener;
mod nesting;
mod owners;
mod pace;
mod parallel;
mod past;
mod places;
mod schedule;
mod setup;
mod stacks;
mod tree;
mod worker;

use std::ops::Range;

use super::namer::Namer;
use super::{SampleListener, Sampled};
use crate::image::Source;
use crate::process::Processes;
use crate::record::{Record, TraceCopy};
use crate::trace::Began;
use backlog::Backlog;
use consumers::Consumers;
pub use coresight::ThreadTrace;
use coresight::{Admission, Admissions, CoreSight, Snapshot, Stages};
use decoder::Decoder;
use kcore::Kcore;
use lanes::Lanes;
pub use listener::BranchListener;
use owners::Owners;
use setup::Setup;
use stacks::Stacks;
pub use stacks::Wanted;
use worker::{Conversion, Job, Kind};

/// Where a file marks no rounds, this much trace is held at most.
const MAX_HELD_BYTES: usize = 256 << 20;

pub struct Tracing<'a> {
    /// Whether the records are those of a recording with trace.
    is_recorded: bool,
    owners: Owners,
    backlog: Backlog,
    lanes: Lanes,
    /// Takes the place of `backlog` and `lanes` in a recording of Arm's trace.
    coresight: Option<CoreSight>,
    /// Set in a live capture of Arm's trace.
    admissions: Option<Admissions>,
    decoder: Decoder,
    consumers: Consumers<'a>,
}

impl<'a> Tracing<'a> {
    pub fn new(
        branches: Option<&'a mut dyn BranchListener>,
        wanted: Wanted,
        source: &Source,
    ) -> Self {
        let (mut decoder, stacks) = (Decoder::default(), Stacks::new(wanted));
        let consumers = Consumers { branches, stacks };
        decoder.shared.wants_steps = consumers.want_steps();
        decoder.shared.wants_counts = consumers.branches.is_none();
        if matches!(source, Source::Live) {
            decoder.shared.setup = Setup::live();
        }
        Self {
            is_recorded: false,
            owners: Owners::default(),
            backlog: Backlog::default(),
            lanes: Lanes::default(),
            coresight: None,
            admissions: None,
            decoder,
            consumers,
        }
    }

    /// Says whether the timeline gets the calls of the trace that is decoded from now on.
    pub fn keep_calls(&mut self, keeps: bool, namer: &mut Namer) {
        self.consumers.stacks.keep_calls(keeps, namer);
        self.decoder.shared.wants_steps = self.consumers.want_steps();
    }

    /// Takes any record, before `processes` does.
    pub fn add(&mut self, record: &Record<'_>, processes: &Processes, namer: &mut Namer) {
        if self.is_recorded {
            self.owners.past.add(record, processes);
        }
        if let Some(admissions) = &mut self.admissions {
            admissions.observe(record);
        }
        if let Some((coresight, mut stages)) = self.coresight(processes, namer)
            && coresight.add(record, &mut stages)
        {
            return;
        }
        let (schedule, shared) = (&mut self.owners.schedule, &mut self.decoder.shared);
        match *record {
            Record::Fork { task, parent, .. } => schedule.fork(task, parent),
            Record::TracedThread(tid) => schedule.trace(tid),
            Record::Switch { cpu, time, to } => schedule.switch(cpu, time, to),
            Record::TraceInfo {
                kind,
                words,
                configs,
            } => {
                self.coresight = (kind == coresight::KIND).then(|| CoreSight::new(words));
                let setup = self.coresight.as_ref().map(|_| Setup::default());
                let Some(setup) = setup.or_else(|| Setup::read(kind, words, configs)) else {
                    return;
                };
                (shared.setup, self.is_recorded) = (setup, true);
                shared.kcore = namer.images.kcore().and_then(|path| {
                    let warn =
                        |error: &_| log::warn!("cannot use --kcore {}: {error:#}", path.display());
                    Kcore::open(path).inspect_err(warn).ok()
                });
            }
            Record::TextPoke {
                time,
                address,
                old,
                new,
            } => {
                if let Some(kcore) = &mut shared.kcore {
                    kcore.patch(time, address, old, new);
                }
            }
            Record::Trace(piece) => {
                let totals = &mut namer.profile.totals;
                self.backlog.push(&piece, shared.setup.is_snapshot, totals);
                if self.backlog.bytes() > MAX_HELD_BYTES {
                    self.end_round(false, processes, namer);
                }
            }
            Record::Aux(fragment) if fragment.is_truncated() => self.backlog.lost_at(fragment.end),
            Record::TraceCopiesFollow => _ = self.admissions.get_or_insert_default(),
            Record::Round => self.end_round(false, processes, namer),
            _ => {}
        }
    }

    /// Decodes the snapshot of a sample, if it has one, and returns the time that it covered.
    pub fn sample(
        &mut self,
        sampled: &Sampled<'_>,
        owner: u32,
        namer: &mut Namer,
    ) -> Option<Range<u64>> {
        let Sampled {
            sample, process, ..
        } = *sampled;
        if let Some(admissions) = &mut self.admissions {
            admissions.admit(Admission {
                task: sample.task,
                time: sample.time,
                comm: sampled.comm.clone(),
                owner: namer.profile.owners[owner as usize].clone(),
            });
        }
        let snapshot = sample.snapshot.as_ref()?;
        let totals = &mut namer.profile.totals;
        totals.aux_samples += 1;
        totals.trace_bytes += snapshot.bytes.len() as u64;
        // A CPU's buffer holds the trace of whatever ran there before, and an exec changes the code.
        let schedule = &self.owners.schedule;
        let shared = snapshot.queue.filter(|&queue| schedule.is_shared(queue));
        let since_tsc = shared.map(|queue| {
            let switched_in = snapshot
                .switched_in
                .or_else(|| schedule.switched_in(queue, sample.task))?;
            Some(snapshot.clock?.tsc(switched_in.max(process.code_changed)))
        });
        let Some(queue) = snapshot.queue.filter(|_| since_tsc != Some(None)) else {
            totals.unowned_trace_bytes += snapshot.bytes.len() as u64;
            return None;
        };

        let queue = queue.index;
        let thread = self
            .owners
            .thread(sample.task, owner, process.space.clone());
        let kcore = self.decoder.shared.kcore.as_ref();
        let job = Job {
            queue,
            kind: Kind::Sample(since_tsc.flatten()),
            piece: snapshot.bytes.into(),
            bytes: 0..snapshot.bytes.len(),
            thread: Some((thread.serial, owner)),
            kernel_version: kcore.map_or(0, |kcore| kcore.version(sample.time)),
            conversion: snapshot.clock.map(|clock| Conversion {
                clock,
                near: clock.tsc(sample.time),
            }),
        };
        let done = self.decoder.sample(&job, &thread, &mut namer.images);
        namer.profile.totals.trace += done.outcome;
        if done.outcome.began != Began::Continued {
            self.consumers.interrupt(Some(&thread), queue, false);
        }
        self.consumers
            .steps(&thread, queue, &done.steps, 0..done.steps.len(), namer);
        self.consumers.stacks.anchor(&thread, queue, sampled, namer);

        let last_time = self
            .consumers
            .stacks
            .sample_times
            .insert(queue, sample.time);
        let began = match (done.outcome.began, job.conversion) {
            (Began::Continued, _) => last_time.unwrap_or(sample.time),
            (Began::AtTsc(tsc), Some(conversion)) => conversion.time(tsc),
            _ => return None,
        };
        *namer.profile.traced_ns.entry(owner).or_default() += sample.time.saturating_sub(began);
        Some(began.min(sample.time)..sample.time)
    }

    /// Decodes a copy of live CoreSight trace.
    pub fn copy(
        &mut self,
        copy: &TraceCopy,
        listener: Option<&mut (dyn SampleListener + 'a)>,
        processes: &Processes,
        namer: &mut Namer,
    ) {
        let snapshot = Snapshot::new(copy, self.admissions.get_or_insert_default(), processes);
        if let Some(listener) = listener {
            snapshot.transcribe(listener, &mut namer.images);
        }
        snapshot.decode(&mut Stages {
            owners: &mut self.owners,
            decoder: &mut self.decoder,
            consumers: &mut self.consumers,
            processes,
            namer,
        });
    }

    /// Puts all that has been taken into the profile.
    pub fn flush(&mut self, processes: &Processes, namer: &mut Namer) {
        if let Some((coresight, mut stages)) = self.coresight(processes, namer) {
            coresight.flush(&mut stages);
        }
        self.end_round(true, processes, namer);
        self.decoder.attribute(namer);
        self.consumers.stacks.flush(namer);
    }

    /// Says that the ID of an image is about to be reused. A flush comes first.
    pub fn forget(&mut self, image: u32) {
        self.decoder.forget(image);
    }

    fn coresight<'s>(
        &'s mut self,
        processes: &'s Processes,
        namer: &'s mut Namer,
    ) -> Option<(&'s mut CoreSight, Stages<'s, 'a>)> {
        let stages = Stages {
            owners: &mut self.owners,
            decoder: &mut self.decoder,
            consumers: &mut self.consumers,
            processes,
            namer,
        };
        Some((self.coresight.as_mut()?, stages))
    }

    /// Decodes the trace whose records have been read, or else `all`.
    fn end_round(&mut self, all: bool, processes: &Processes, namer: &mut Namer) {
        let shared = &self.decoder.shared;
        for stretch in self
            .backlog
            .release(all, shared, &mut self.owners, processes, namer)
        {
            self.lanes.push(stretch);
        }
        let horizon = match self.lanes.bytes() > MAX_HELD_BYTES {
            true => u64::MAX,
            false => self.backlog.horizon(),
        };
        self.lanes
            .run(horizon, &mut self.decoder, &mut self.consumers, namer);
    }
}
