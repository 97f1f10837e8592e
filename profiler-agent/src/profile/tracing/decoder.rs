//! Runs trace through the decoder, and credits what it finds to threads and functions.

use foldhash::HashMap;

use crate::image::Images;
use crate::process::AddressSpace;
use crate::profile::namer::Namer;
use crate::profile::{BranchListener, Traced};
use crate::record::{Snapshot, TscClock};
use crate::trace::pt::{Queue, widen_tsc};
use crate::trace::{
    Began, BlockCounts, BlockGraph, Branches, CodeMapping, CodeMemory, Counted, ImageId, Location,
    Outcome, Sink,
};

/// The thread that a piece of trace belongs to.
pub struct Thread<'a> {
    pub tid: u32,
    pub owner: u32,
    pub space: &'a AddressSpace,
}

#[derive(Default)]
struct QueueState {
    queue: Queue,
    last_sample_time: u64,
}

#[derive(Clone, Copy)]
enum Input<'a> {
    Sample(&'a [u8], Option<u64>),
    Stream(&'a [u8]),
}

#[derive(Default)]
pub struct Decoder<'a> {
    graph: BlockGraph,
    queues: HashMap<u32, QueueState>,
    counts: BlockCounts,
    /// Whose blocks `counts` holds.
    counted_owner: u32,
    /// Takes the place of `counts` if it is set.
    pub branches: Option<&'a mut dyn BranchListener>,
}

impl Decoder<'_> {
    /// Decodes the snapshot of a sample taken at `time`, leaving out any trace older than `since`.
    pub fn snapshot(
        &mut self,
        queue: u32,
        snapshot: &Snapshot<'_>,
        time: u64,
        since: Option<(TscClock, u64)>,
        thread: &Thread<'_>,
        namer: &mut Namer,
    ) {
        let since_tsc = since.map(|(clock, since)| clock.tsc(since));
        let outcome = self.decode(
            queue,
            Input::Sample(snapshot.bytes, since_tsc),
            thread,
            namer,
        );
        let last_time = std::mem::replace(
            &mut self.queues.entry(queue).or_default().last_sample_time,
            time,
        );
        let began = match (outcome.began, snapshot.clock) {
            (Began::Continued, _) => last_time,
            (Began::AtTsc(tsc), Some(clock)) => clock.time(widen_tsc(tsc, clock.tsc(time))),
            _ => return,
        };
        *namer.profile.traced_ns.entry(thread.owner).or_default() += time.saturating_sub(began);
    }

    /// Decodes the next piece of a full trace.
    pub fn stream(&mut self, queue: u32, bytes: &[u8], thread: &Thread<'_>, namer: &mut Namer) {
        self.decode(queue, Input::Stream(bytes), thread, namer);
    }

    /// Says that what comes next in `queue` does not follow on.
    pub fn gap(&mut self, queue: u32, namer: &mut Namer) {
        namer.profile.totals.trace += self.queues.entry(queue).or_default().queue.gap();
    }

    pub fn forget(&mut self, image: u32) {
        self.graph.forget(ImageId(image));
    }

    /// Moves the counts of blocks to their functions.
    pub fn attribute(&mut self, namer: &mut Namer) {
        self.counts.drain(&self.graph, |counted| {
            let mut function = |at: Location| namer.function(at.image.0, at.offset);
            let (function, traced) = match counted {
                Counted::Instructions { at, count } => (
                    function(at),
                    Traced {
                        calls: 0,
                        instructions: count,
                    },
                ),
                Counted::Call { to, count } => (
                    function(to),
                    Traced {
                        calls: count,
                        instructions: 0,
                    },
                ),
                // A jump to the start of another function is a tail call, or the end of a PLT stub.
                Counted::Jump { from, to, count } => {
                    let callee = function(to).filter(|&(callee, is_start)| {
                        is_start
                            && from
                                .and_then(&mut function)
                                .is_none_or(|(caller, _)| caller != callee)
                    });
                    (
                        callee,
                        Traced {
                            calls: count,
                            instructions: 0,
                        },
                    )
                }
            };
            if let Some((function, _)) = function {
                *namer
                    .profile
                    .traced
                    .entry((self.counted_owner, function))
                    .or_default() += traced;
            }
        });
    }

    fn decode(
        &mut self,
        queue: u32,
        input: Input<'_>,
        thread: &Thread<'_>,
        namer: &mut Namer,
    ) -> Outcome {
        if thread.owner != self.counted_owner {
            self.attribute(namer);
            self.counted_owner = thread.owner;
        }
        let queue = &mut self.queues.entry(queue).or_default().queue;
        let memory = &mut Memory {
            thread,
            images: &mut namer.images,
        };
        let outcome = match &mut self.branches {
            Some(listener) => input.decode(
                queue,
                &mut self.graph,
                memory,
                &mut Branches(|from, to| listener.branch(from, to)),
            ),
            None => input.decode(queue, &mut self.graph, memory, &mut self.counts),
        };
        namer.profile.totals.trace += outcome;
        outcome
    }
}

impl Input<'_> {
    fn decode(
        self,
        queue: &mut Queue,
        graph: &mut BlockGraph,
        memory: &mut Memory<'_>,
        sink: &mut impl Sink,
    ) -> Outcome {
        match self {
            Self::Sample(bytes, since_tsc) => queue.sample(bytes, since_tsc, graph, memory, sink),
            Self::Stream(bytes) => queue.stream(bytes, graph, memory, sink),
        }
    }
}

struct Memory<'a> {
    thread: &'a Thread<'a>,
    images: &'a mut Images,
}

impl CodeMemory for Memory<'_> {
    fn mapping(&mut self, address: u64) -> Option<CodeMapping> {
        let mapping = self.thread.space.find(address)?;
        let image = ImageId(mapping.image(self.thread.tid, self.images).id);
        Some(CodeMapping {
            start: mapping.start,
            end: mapping.end,
            image,
            offset: mapping.offset,
        })
    }

    fn read(&mut self, at: Location, into: &mut [u8]) -> usize {
        self.images
            .get(at.image.0)
            .map_or(0, |image| image.read(at.offset, into))
    }
}
