//! Routes each record to the stage that needs it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::namer::Namer;
use super::schedule::Schedule;
use super::stretches::{Stretch, Stretches};
use super::tracing::{BranchWriter, Thread, Tracing};
use super::{Profile, Weight};
use crate::image::Source;
use crate::process::Processes;
use crate::record::{Record, Sample, TaskId};
use crate::text::printable;
use crate::unwind::{Store, TRUNCATIONS, Unwinder};

const SWEEP_PERIOD: Duration = Duration::from_secs(1);

/// Builds profiles from one stream of records.
pub struct Builder<'a> {
    processes: Processes,
    schedule: Schedule,
    stretches: Stretches,
    tracing: Tracing<'a>,
    unwinder: Unwinder,
    namer: Namer,
    next_sweep: Instant,
}

impl<'a> Builder<'a> {
    /// With `branches`, decoded trace goes there and not into the profile's functions.
    pub fn new(source: Source, store: Store, branches: Option<BranchWriter<'a>>) -> Self {
        let mut tracing = Tracing::default();
        tracing.branches = branches;
        Self {
            processes: Processes::new(matches!(source, Source::Live)),
            schedule: Schedule::default(),
            stretches: Stretches::default(),
            tracing,
            unwinder: Unwinder::new(store),
            namer: Namer::new(source),
            next_sweep: Instant::now() + SWEEP_PERIOD,
        }
    }

    /// Takes the next record.
    pub fn add(&mut self, record: Record<'_>) {
        let totals = &mut self.namer.profile.totals;
        match record {
            Record::Sample(sample) => self.sample(&sample),
            Record::Mmap(mmap) => match mmap.pid {
                Some(pid) => self.processes.map(pid, &mmap),
                None => self.namer.kernel.map(&mmap),
            },
            Record::Comm {
                task,
                time,
                name,
                exec,
            } => self.processes.rename(task, time, name, exec),
            Record::Fork {
                task,
                parent,
                time,
                is_new,
            } => {
                self.processes.fork(task, parent, time, is_new);
                self.schedule.fork(task, parent);
            }
            Record::TracedThread(tid) => self.schedule.trace(tid),
            Record::KernelSymbol { range, name } => self.namer.kernel_symbol(range, name),
            Record::Exit(task) => self.processes.exit(task),
            Record::Switch { cpu, time, to } => self.schedule.switch(cpu, time, to),
            Record::Lost(count) => totals.lost = totals.lost.saturating_add(count),
            Record::SidebandLost => self.processes.distrust(),
            Record::Trace(piece) => {
                totals.trace_bytes += piece.bytes.len() as u64;
                self.stretches.push(&piece);
                if self.stretches.is_full() {
                    self.add(Record::Round);
                }
            }
            Record::TraceLost(position) => self.stretches.lost_at(position),
            Record::Round => self
                .stretches
                .end_round()
                .iter()
                .for_each(|stretch| self.stretch(stretch)),
        }
    }

    /// Returns what was gathered since the last call.
    pub fn take(&mut self) -> Profile {
        self.stretches
            .finish()
            .iter()
            .for_each(|stretch| self.stretch(stretch));
        self.tracing.attribute(&mut self.namer);
        self.namer.take()
    }

    /// Frees what belongs to live processes that are gone. It acts at most once a second.
    pub fn sweep(&mut self, now: Instant) {
        if now < self.next_sweep {
            return;
        }
        self.next_sweep = now + SWEEP_PERIOD;
        self.tracing.attribute(&mut self.namer);
        self.processes.sweep();
        let mut forgotten = Vec::new();
        self.namer.images.sweep(|image| forgotten.push(image));
        if !forgotten.is_empty() {
            for image in forgotten {
                self.tracing.forget(image);
                self.unwinder.forget(image);
            }
            self.namer.forget_addresses();
        }
    }

    /// Whether there were kernel frames, and no names for them.
    pub fn lacks_kernel_names(&self) -> bool {
        self.namer.kernel.failed_to_name()
    }

    /// The files of a recording that were needed and could not be used, each with the reason.
    pub fn unusable_files(&self) -> &BTreeMap<Arc<str>, &'static str> {
        self.namer.images.unusable()
    }

    fn sample(&mut self, sample: &Sample<'_>) {
        let Sample { task, time, .. } = *sample;
        let comm = sample
            .comm
            .map(printable)
            .or_else(|| self.processes.thread_name(task.tid));
        let process = self.processes.sampled(task, time, sample.comm);
        let owner = self.namer.owner(task.pid, process, comm, sample.cgroup_id);
        let user = self
            .unwinder
            .unwind(sample, process, &mut self.namer.images);
        let stack = self.namer.stack(sample, &user, owner);
        let profile = &mut self.namer.profile;
        if let Some(cause) = TRUNCATIONS
            .iter()
            .position(|&(end, _)| stack.truncated && end == user.end)
        {
            profile.totals.truncated[cause] += 1;
        }
        profile.totals.unwound_by_agent += u64::from(sample.user_stack.rest.is_some());
        *profile.stacks.entry(stack).or_default() += Weight {
            samples: 1,
            period: sample.period,
        };
        profile.totals.samples += 1;
        profile.totals.branch_entries = profile
            .totals
            .branch_entries
            .saturating_add(sample.branch_entries);

        let Some(snapshot) = &sample.snapshot else {
            return;
        };
        profile.totals.aux_samples += 1;
        profile.totals.trace_bytes += snapshot.bytes.len() as u64;
        // A CPU's buffer holds the trace of whatever ran there before, and an exec changes the code.
        let shared = snapshot
            .queue
            .filter(|&queue| self.schedule.is_shared(queue));
        let since = shared.map(|queue| {
            let switched_in = snapshot
                .switched_in
                .or_else(|| self.schedule.switched_in(queue, task))?;
            Some((snapshot.clock?, switched_in.max(process.code_changed)))
        });
        match (snapshot.queue, since) {
            (None, _) | (_, Some(None)) => {
                profile.totals.unowned_trace_bytes += snapshot.bytes.len() as u64
            }
            (Some(queue), since) => {
                let thread = Thread {
                    tid: task.tid,
                    owner,
                    space: &process.space,
                };
                self.tracing.snapshot(
                    queue.index,
                    snapshot,
                    time,
                    since.flatten(),
                    &thread,
                    &mut self.namer,
                );
            }
        }
    }

    fn stretch(&mut self, stretch: &Stretch) {
        let found = self
            .thread_of(stretch)
            .and_then(|(task, time)| Some((task, self.processes.at(task.pid, time)?)));
        if stretch.follows_gap || found.is_none() {
            self.tracing.gap(stretch.queue.index, &mut self.namer);
        }
        let Some((task, process)) = found else {
            self.namer.profile.totals.unowned_trace_bytes += stretch.bytes().len() as u64;
            return;
        };
        let owner = self.namer.owner(
            task.pid,
            process,
            self.processes.thread_name(task.tid),
            None,
        );
        let thread = Thread {
            tid: task.tid,
            owner,
            space: &process.space,
        };
        self.tracing.stream(
            stretch.queue.index,
            stretch.bytes(),
            &thread,
            &mut self.namer,
        );
    }

    /// The thread that left `stretch`, and a time at which it had all the code in it.
    fn thread_of(&self, stretch: &Stretch) -> Option<(TaskId, u64)> {
        if self.schedule.is_shared(stretch.queue) {
            return self
                .schedule
                .sole_task(stretch.queue, stretch.time.clone()?);
        }
        let end = stretch.time.as_ref().map_or(u64::MAX, |time| time.end);
        Some((self.processes.task(stretch.queue.tid?), end))
    }
}
