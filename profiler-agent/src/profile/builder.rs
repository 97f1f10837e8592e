//! Routes each record to the stage that needs it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::captures::{Captures, Strand};
use super::namer::Namer;
use super::tracing::{Tracing, Wanted};
use super::waits::Waits;
use super::{
    Importer, Listeners, Operations, Profile, SampleListener, Sampled, Span, Weight, branches,
};
use crate::image::{Images, Source};
use crate::lbr::{CallStacks, Code};
use crate::process::Processes;
use crate::record::{Mark, Occasion, Record, Sample};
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
    waits: Waits,
    captures: Captures,
    has_timeline: bool,
    keeps_traced_calls: bool,
    wants_only_captures: bool,
    /// What turns `CLOCK_MONOTONIC` into the perf clock.
    clock_offset: u64,
    /// The perf time up to which a live stream has been read.
    read_until: u64,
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
            keeps_traced_calls: listeners.timeline,
            wants_only_captures: false,
            waits: Waits::new(listeners.timeline),
            captures: Captures::default(),
            clock_offset: 0,
            read_until: 0,
            processes: Processes::new(matches!(source, Source::Live)),
            samples: listeners.samples,
            tracing: Tracing::new(listeners.branches, wanted, &source),
            unwinder: Unwinder::new(store.clone()),
            call_stacks: CallStacks::default(),
            namer: Namer::new(source, store),
            next_sweep: Instant::now() + SWEEP_PERIOD,
        }
    }

    /// Takes the next record.
    pub fn add(&mut self, record: Record<'_>) {
        if self.wants_only_captures
            && matches!(record, Record::TraceCopy(copy) if !copy.is_triggered)
        {
            return;
        }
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
            Record::Piece(piece) => self.namer.interpreted.add(piece),
            Record::Exit(task) => {
                self.processes.exit(task);
                self.waits.forget(task.tid);
                if task.pid == task.tid {
                    self.captures.release_process(task.pid);
                }
            }
            Record::Marked {
                sample,
                occasion,
                mark,
                trigger,
            } => self.marked(&sample, occasion, mark, trigger),
            Record::ReadUntil { monotonic_ns } => {
                self.read_until = monotonic_ns.wrapping_add(self.clock_offset)
            }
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
        self.keeps_traced_calls = keeps;
        self.tracing.keep_calls(keeps, &mut self.namer);
    }

    /// From now on, trace is decoded and listeners are told for slow calls alone.
    pub fn want_only_captures(&mut self) {
        self.wants_only_captures = true;
        self.keep_traced_calls(false);
    }

    /// Returns what was gathered since the last call.
    pub fn take(&mut self) -> Profile {
        self.tracing.flush(&self.processes, &mut self.namer);
        self.waits.credit(self.read_until, &mut self.namer);
        // What is held passes through the timeline, where its names are settled.
        let spans = &mut self.namer.profile.timeline.spans;
        let own = spans.len();
        spans.extend(
            self.waits
                .held()
                .chain(self.captures.held())
                .map(|span| span.clone()),
        );
        let mut profile = self.namer.take();
        let settled = profile.timeline.spans.split_off(own);
        let held = self.waits.held().chain(self.captures.held());
        held.zip(settled)
            .for_each(|(held, settled)| *held = settled);
        self.captures.cut(&profile);
        let mut next = Importer::new(&mut self.namer.profile, &profile);
        for span in self.waits.held().chain(self.captures.held()) {
            *span = next.span(span);
        }
        self.tracing
            .keep_calls(self.keeps_traced_calls, &mut self.namer);
        profile
    }

    /// Whether a slow call has ended since the last [`Self::take`].
    pub fn has_caught(&self) -> bool {
        self.captures.has_caught()
    }

    /// The slow calls that had ended by then, each as a profile with a timeline.
    pub fn take_captures(&mut self) -> Vec<Profile> {
        self.captures.take()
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

    fn marked(
        &mut self,
        sample: &Sample<'_>,
        occasion: Occasion,
        mark: Mark,
        trigger: Option<&Arc<str>>,
    ) {
        let (task, strand) = (sample.task, Strand::of(sample, &mark));
        match occasion {
            Occasion::WaitEnds => {
                return self
                    .waits
                    .end(sample.time, &mark, &mut self.captures, &mut self.namer);
            }
            Occasion::CallsLeft => {
                return strand
                    .into_iter()
                    .for_each(|strand| self.captures.release(strand));
            }
            Occasion::Sample | Occasion::ProcessRan | Occasion::TailCall => return,
            Occasion::InCall | Occasion::SlowCall | Occasion::WaitBegins | Occasion::Waited => {}
        }
        self.clock_offset = sample.time.wrapping_sub(sample.monotonic_ns.unwrap_or(0));
        self.waits.forget(task.tid);
        let (namer, comm) = (&mut self.namer, sample.comm.map(printable));
        let process = self.processes.sampled(task, sample.time, sample.comm);
        let owner = namer.owner(
            task.pid,
            process,
            comm.clone(),
            (sample.cgroup_id, sample.uid),
        );
        let user = self.unwinder.unwind(sample, process, &mut namer.images);
        let stack = namer.stack(sample, &user, owner);
        match (occasion, strand, trigger) {
            (Occasion::InCall, Some(strand), _) => {
                let span = Span {
                    start: sample.time,
                    period: sample.period,
                    tid: task.tid,
                    stack,
                };
                if mark.times[0] != 0 {
                    self.captures
                        .release_until(strand, mark.times[0].wrapping_add(self.clock_offset));
                }
                self.captures.hold(strand, span);
            }
            (Occasion::SlowCall, _, Some(trigger)) => {
                self.captures
                    .catch(sample, &mark, Arc::clone(trigger), stack, namer);
                // Until the next take, since trace that is not in the record is copied after it.
                self.tracing.keep_calls(true, namer);
                let sampled = Sampled {
                    sample,
                    process,
                    user: &user,
                    comm: &comm,
                };
                self.tracing.sample(&sampled, owner, namer);
                if let Some(listener) = &mut self.samples {
                    // Its period is the call's duration, which was not spent on this stack.
                    let sample = &Sample {
                        period: 0,
                        ..*sample
                    };
                    listener.sample(
                        &Sampled { sample, ..sampled },
                        &mut namer.images,
                        &namer.kernel,
                    );
                }
            }
            _ => {
                self.waits.stack(sample, occasion, mark, stack, namer);
                if occasion == Occasion::WaitBegins
                    && let Some(late) = namer.late_stack(sample, &user, owner)
                {
                    self.waits.improve(&mark, late, namer);
                }
            }
        }
    }

    fn sample(&mut self, sample: &Sample<'_>) {
        let Sample { task, time, .. } = *sample;
        self.waits.forget(task.tid);
        let comm = sample
            .comm
            .map(printable)
            .or_else(|| self.processes.thread_name(task.tid));
        let process = self.processes.sampled(task, time, sample.comm);
        let owner = self.namer.owner(
            task.pid,
            process,
            comm.clone(),
            (sample.cgroup_id, sample.uid),
        );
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
        if self.wants_only_captures {
            return;
        }
        branches::count(&sampled, measure, owner, &mut self.namer);
        self.tracing.sample(&sampled, owner, &mut self.namer);
        if let Some(listener) = &mut self.samples {
            listener.sample(&sampled, &mut self.namer.images, &self.namer.kernel);
        }
    }
}
