//! The Intel PT decoder against hand-built cases, real captures, real programs, perf and libipt.

mod errata;
mod flow;
mod handmade;
mod packets;
mod programs;
mod recovery;
mod samples;
mod time;

use profiler_agent::trace::pt::Queue;
use profiler_agent::trace::{
    BlockCounts, BlockGraph, Branches, CodeMemory, Counted, Outcome, Skip, TraceError,
};
use tests::generator::Branch;

/// A queue that keeps its branches and adds up its outcomes.
///
/// A twin decodes the same bytes to counts, which takes other paths through the decoder.
struct Decoding<M> {
    queue: Queue,
    twin: Queue,
    counts: BlockCounts,
    graph: BlockGraph,
    memory: M,
    branches: Vec<Branch>,
    total: Outcome,
}

impl<M: CodeMemory> Decoding<M> {
    fn new(memory: M) -> Self {
        Self {
            queue: Queue::default(),
            twin: Queue::default(),
            counts: BlockCounts::default(),
            graph: BlockGraph::default(),
            memory,
            branches: Vec::new(),
            total: Outcome::default(),
        }
    }

    fn of(memory: M, trace: &[u8]) -> Self {
        let mut decoding = Self::new(memory);
        decoding.stream(trace);
        decoding
    }

    fn stream(&mut self, bytes: &[u8]) -> Outcome {
        let sink = &mut Branches(|from, to| self.branches.push((from, to)));
        let (graph, memory) = (&mut self.graph, &mut self.memory);
        let outcome = self.queue.stream(bytes, graph, memory, sink);
        let twin = self.twin.stream(bytes, graph, memory, &mut self.counts);
        self.account(bytes, outcome, twin)
    }

    fn sample(&mut self, bytes: &[u8], since_tsc: Option<u64>) -> Outcome {
        let sink = &mut Branches(|from, to| self.branches.push((from, to)));
        let (graph, memory) = (&mut self.graph, &mut self.memory);
        let outcome = self.queue.sample(bytes, since_tsc, graph, memory, sink);
        let twin = self
            .twin
            .sample(bytes, since_tsc, graph, memory, &mut self.counts);
        self.account(bytes, outcome, twin)
    }

    fn gap(&mut self) -> Outcome {
        self.twin.gap();
        self.queue.gap()
    }

    /// Checks what holds for any input: the twins agree, and count each byte and branch once.
    fn account(&mut self, bytes: &[u8], outcome: Outcome, twin: Outcome) -> Outcome {
        let mut instructions = 0;
        self.counts.drain(&self.graph, |counted| {
            if let Counted::Instructions { count, .. } = counted {
                instructions += count;
            }
        });
        assert_eq!(instructions, twin.instructions);
        assert_eq!(twin.total_errors(), outcome.total_errors());
        // The laps of an endless loop depend on which of its links are known.
        if outcome.errors(TraceError::EndlessLoop) == 0 {
            let flow = |of: Outcome| [of.instructions, of.branches, of.cut_calls];
            assert_eq!(flow(twin), flow(outcome));
        }
        let skipped = Skip::ALL.map(|cause| outcome.skipped_bytes(cause));
        let counted = outcome.decoded_bytes + skipped.iter().sum::<u64>();
        assert_eq!(counted, bytes.len() as u64, "{outcome:?}");
        self.total += outcome;
        assert_eq!(self.total.branches, self.branches.len() as u64);
        outcome
    }

    /// Each error so far, in the order of [`TraceError::ALL`].
    fn errors(&self) -> Vec<TraceError> {
        let each = |cause| std::iter::repeat_n(cause, self.total.errors(cause) as usize);
        TraceError::ALL.into_iter().flat_map(each).collect()
    }
}
