//! Routes each record to the stage that needs it.

use std::time::{Duration, Instant};

use super::namer::Namer;
use super::tracing::{Tracing, Wanted};
use super::{Listeners, Operations, Profile, SampleListener, Sampled, Span, Weight, branches};
use crate::image::{Images, Source};
use crate::lbr::{CallStacks, Code};
use crate::process::Processes;
use crate::record::{Record, Sample};
use crate::text::printable;
use crate::unwind::{Store, TRUNCATIONS, Unwinder};

const SWEEP_PERIOD: Duration = Duration::from_secs(1);

/// Builds profiles from one stream of records.
pub struct Builder<'a> {
    processes: Processes,
    samples: Option<&'a mut dyn SampleListener>,
    tracing: Tracing<'a>,
    unwinder: Unwinder,
    call_stacks: CallStacks,
    namer: Namer,
    has_timeline: bool,
    next_sweep: Instant,
}

impl<'a> Builder<'a> {
    /// Starts with nothing known. Its unwind rules go into `store`.
    pub fn new(source: Source, store: Store, listeners: Listeners<'a>) -> Self {
        let wanted = Wanted {
            counts: listeners.traced_stacks,
            calls: listeners.timeline,
            watched: listeners.watched.iter().cloned().collect(),
        };
        Self {
            has_timeline: listeners.timeline,
            processes: Processes::new(matches!(source, Source::Live)),
            samples: listeners.samples,
            tracing: Tracing::new(listeners.branches, wanted, &source),
            unwinder: Unwinder::new(store),
            call_stacks: CallStacks::default(),
            namer: Namer::new(source),
            next_sweep: Instant::now() + SWEEP_PERIOD,
        }
    }

    /// Takes the next record.
    pub fn add(&mut self, record: Record<'_>) {
        self.tracing.add(&record, &self.processes, &mut self.namer);
        self.call_stacks.observe(&record);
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
            } => self.processes.fork(task, parent, time, is_new),
            Record::KernelSymbol { range, name } => self.namer.kernel_symbol(range, name),
            Record::BuildId { path, id } => {
                self.namer.images.expect_build(path, id);
                self.namer.kernel.expect_build(path, id);
            }
            Record::Exit(task) => self.processes.exit(task),
            Record::Lost(count) => totals.lost = totals.lost.saturating_add(count),
            Record::TraceInfo { .. } => self.processes.expect_trace(),
            Record::SpeLosses(losses) => *totals.spe_losses.get_or_insert_default() += losses,
            Record::TraceCopy(copy) => {
                let listener = self.samples.as_deref_mut();
                (self.tracing).copy(copy, listener, &self.processes, &mut self.namer);
            }
            Record::SidebandLost => self.processes.distrust(),
            _ => {}
        }
    }

    /// Says whether the timeline gets the traced calls from now on. They slow decoding.
    pub fn keep_traced_calls(&mut self, keeps: bool) {
        self.tracing.keep_calls(keeps, &mut self.namer);
    }

    /// Returns what was gathered since the last call.
    pub fn take(&mut self) -> Profile {
        self.tracing.flush(&self.processes, &mut self.namer);
        self.namer.take()
    }

    /// Frees what belongs to live processes that are gone. It acts at most once a second.
    pub fn sweep(&mut self, now: Instant) {
        if now < self.next_sweep {
            return;
        }
        self.next_sweep = now + SWEEP_PERIOD;
        self.tracing.flush(&self.processes, &mut self.namer);
        self.processes.sweep();
        self.namer.sweep();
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

    /// The files of code that have been needed.
    pub fn images(&self) -> &Images {
        &self.namer.images
    }

    fn sample(&mut self, sample: &Sample<'_>) {
        let Sample { task, time, .. } = *sample;
        let comm = sample
            .comm
            .map(printable)
            .or_else(|| self.processes.thread_name(task.tid));
        let process = self.processes.sampled(task, time, sample.comm);
        let owner = self
            .namer
            .owner(task.pid, process, comm.clone(), sample.cgroup_id);
        let mut user = self
            .unwinder
            .unwind(sample, process, &mut self.namer.images);
        let mut code = Code {
            process,
            tid: task.tid,
            images: &mut self.namer.images,
            unwinder: &mut self.unwinder,
        };
        if let Some(stitch) = self.call_stacks.improve(sample, &mut user, &mut code) {
            self.namer.profile.totals.stitches[stitch as usize] += 1;
        }
        let stack = self.namer.stack(sample, &user, owner);
        let measure = stack.measure;
        let profile = &mut self.namer.profile;
        if let Some(cause) = TRUNCATIONS
            .iter()
            .position(|&(end, _)| stack.truncated && end == user.end)
        {
            profile.totals.truncated[cause] += 1;
        }
        profile.totals.unwound_by_agent += u64::from(sample.user_stack.rest.is_some());
        if self.has_timeline {
            profile.timeline.add_span(Span {
                start: time,
                period: sample.period,
                tid: task.tid,
                stack: stack.clone(),
            });
        }
        if let Some(operations) = Operations::of(sample) {
            *profile.operations.entry(stack.clone()).or_default() += operations;
        }
        *profile.stacks.entry(stack).or_default() += Weight {
            samples: 1,
            period: sample.period,
        };
        profile.totals.samples += 1;
        profile.totals.branch_entries = profile
            .totals
            .branch_entries
            .saturating_add(sample.branch_stack.entries.len() as u64);

        let sampled = Sampled {
            sample,
            process,
            user: &user,
            comm: &comm,
        };
        branches::count(&sampled, measure, owner, &mut self.namer);
        self.tracing.sample(&sampled, owner, &mut self.namer);
        if let Some(listener) = &mut self.samples {
            listener.sample(&sampled, &mut self.namer.images, &self.namer.kernel);
        }
    }
}
