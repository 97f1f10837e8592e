//! Decodes the trace of some queues. It shares nothing that changes, so it can run on any thread.

use std::ops::Range;
use std::sync::Arc;

use foldhash::HashMap;
use foldhash::fast::RandomState;
use indexmap::IndexMap;

use super::code::{Answer, KERNEL, Known, Memory, Question};
use super::kcore::Kcore;
use super::setup::Setup;
use crate::record::TscClock;
use crate::trace::etm::Turn;
use crate::trace::pt::{Queue, widen_tsc};
use crate::trace::{BlockCounts, BlockGraph, Counted, ImageId, Outcome, Sink, Step};

/// What is the same for all workers.
#[derive(Default)]
pub struct Shared {
    pub setup: Setup,
    pub kcore: Option<Kcore>,
    pub wants_steps: bool,
    pub wants_counts: bool,
}

/// Turns the 56 bits of a time in the trace into perf time.
#[derive(Clone, Copy, PartialEq)]
pub struct Conversion {
    pub clock: TscClock,
    /// A whole TSC value of about the same time.
    pub near: u64,
}

impl Conversion {
    pub fn time(&self, tsc: u64) -> u64 {
        self.clock.time(widen_tsc(tsc, self.near))
    }
}

#[derive(Clone, Copy)]
pub enum Kind {
    /// An AUX sample, of which trace from before this TSC value is left out.
    Sample(Option<u64>),
    /// The next part of a whole trace.
    Next,
    /// The first part after a gap.
    AfterGap,
}

/// Some trace of one thread.
#[derive(Clone)]
pub struct Job {
    pub queue: u32,
    pub kind: Kind,
    pub piece: Arc<[u8]>,
    pub bytes: Range<usize>,
    /// The serial number and the owner of the thread. Without one, packets are only kept up with.
    pub thread: Option<(u64, u32)>,
    pub kernel_version: usize,
    pub conversion: Option<Conversion>,
}

/// What came of a job.
pub struct Done {
    pub outcome: Outcome,
    /// The steps with their perf times, if they are wanted.
    pub steps: Vec<(u64, Step)>,
}

#[derive(Default)]
pub struct Worker {
    graph: BlockGraph,
    queues: HashMap<u32, Queue>,
    known: Known,
    kernel_version: usize,
    counts: BlockCounts,
    /// Whose blocks `counts` holds.
    counted_owner: u32,
    /// What was counted before, by owner.
    totals: IndexMap<(u32, Counted), u64, RandomState>,
}

impl Worker {
    pub fn run(
        &mut self,
        job: &Job,
        shared: &Shared,
        ask: &mut dyn FnMut(u64, Question) -> Answer,
    ) -> Done {
        let mut queues = std::mem::take(&mut self.queues);
        let queue = queues.entry(job.queue);
        let input = (
            job,
            queue.or_insert_with(|| Queue::new(shared.setup.timing)),
        );
        let done = self.follow(
            input,
            job.thread,
            job.kernel_version,
            job.conversion,
            shared,
            ask,
        );
        self.queues = queues;
        done
    }

    /// Decodes `input`. The next three arguments are as in a [`Job`].
    pub fn follow(
        &mut self,
        input: impl Input,
        thread: Option<(u64, u32)>,
        kernel_version: usize,
        conversion: Option<Conversion>,
        shared: &Shared,
        ask: &mut dyn FnMut(u64, Question) -> Answer,
    ) -> Done {
        if let Some((_, owner)) = thread.filter(|(_, owner)| *owner != self.counted_owner) {
            self.add_up();
            self.counted_owner = owner;
        }
        if std::mem::replace(&mut self.kernel_version, kernel_version) != kernel_version {
            self.graph.forget(KERNEL);
        }
        self.known.keep_small();
        let memory = &mut Memory {
            thread: thread.map(|(serial, _)| serial),
            kernel: shared.kcore.as_ref().map(|kcore| (kcore, kernel_version)),
            setup: &shared.setup,
            known: &mut self.known,
            ask,
        };
        let mut recorder = Recorder {
            steps: Vec::new(),
            time: 0,
            conversion,
            counts: shared.wants_counts.then_some(&mut self.counts),
        };
        let outcome = match &mut recorder.counts {
            Some(counts) if !shared.wants_steps => input.decode(&mut self.graph, memory, *counts),
            _ => input.decode(&mut self.graph, memory, &mut recorder),
        };
        Done {
            outcome,
            steps: recorder.steps,
        }
    }

    /// Hands over all that was counted, by owner.
    pub fn drain(&mut self) -> impl Iterator<Item = (u32, Counted)> {
        self.add_up();
        self.known = Known::default();
        self.totals.drain(..).map(|((owner, mut counted), count)| {
            *counted.count_mut() = count;
            (owner, counted)
        })
    }

    pub fn forget(&mut self, image: ImageId) {
        self.graph.forget(image);
    }

    fn add_up(&mut self) {
        self.counts.drain(&self.graph, |mut counted| {
            let count = std::mem::take(counted.count_mut());
            *self
                .totals
                .entry((self.counted_owner, counted))
                .or_default() += count;
        });
    }
}

/// Trace of one thread, with the state of its decoder.
pub trait Input {
    fn decode(
        self,
        graph: &mut BlockGraph,
        memory: &mut Memory<'_>,
        sink: &mut impl Sink,
    ) -> Outcome;
}

impl Input for Turn<'_> {
    /// The outcome goes to the turn's queue.
    fn decode(
        self,
        graph: &mut BlockGraph,
        memory: &mut Memory<'_>,
        sink: &mut impl Sink,
    ) -> Outcome {
        Turn::decode(self, graph, memory, sink);
        Outcome::default()
    }
}

impl Input for (&Job, &mut Queue) {
    fn decode(
        self,
        graph: &mut BlockGraph,
        memory: &mut Memory<'_>,
        sink: &mut impl Sink,
    ) -> Outcome {
        let (job, queue) = self;
        let bytes = &job.piece[job.bytes.clone()];
        let mut outcome = match job.kind {
            Kind::Sample(since_tsc) => return queue.sample(bytes, since_tsc, graph, memory, sink),
            Kind::Next => Outcome::default(),
            Kind::AfterGap => queue.gap(),
        };
        outcome += queue.stream(bytes, graph, memory, sink);
        outcome
    }
}

struct Recorder<'a> {
    steps: Vec<(u64, Step)>,
    time: u64,
    conversion: Option<Conversion>,
    counts: Option<&'a mut BlockCounts>,
}

impl Sink for Recorder<'_> {
    const WANTS_STEPS: bool = true;
    const WANTS_TIME: bool = true;

    #[inline]
    fn step(&mut self, step: Step) {
        self.steps.push((self.time, step));
    }

    fn time(&mut self, ticks: u64) {
        self.time = self
            .conversion
            .map_or(0, |conversion| conversion.time(ticks));
    }

    fn follow(&mut self, graph: &BlockGraph) {
        self.counts
            .iter_mut()
            .for_each(|counts| counts.follow(graph));
    }

    #[inline]
    fn ran(&mut self, block: u32, times: u64) {
        self.counts
            .iter_mut()
            .for_each(|counts| counts.ran(block, times));
    }

    #[inline]
    fn entered(&mut self, block: u32, by: crate::trace::Entry) {
        self.counts
            .iter_mut()
            .for_each(|counts| counts.entered(block, by));
    }
}
