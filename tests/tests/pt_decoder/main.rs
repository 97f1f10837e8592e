//! The Intel PT decoder against hand-built cases, real captures, real programs, perf and libipt.

mod flow;
mod handmade;
mod packets;
mod programs;
mod samples;

use profiler_agent::trace::pt::Queue;
use profiler_agent::trace::{BlockGraph, Branches, CodeMemory, Outcome, Skip, TraceError};
use tests::generator::Branch;

/// A queue that keeps its branches and adds up its outcomes.
struct Decoding<M> {
    queue: Queue,
    graph: BlockGraph,
    memory: M,
    branches: Vec<Branch>,
    total: Outcome,
}

impl<M: CodeMemory> Decoding<M> {
    fn new(memory: M) -> Self {
        Self {
            queue: Queue::default(),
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
        self.account(bytes, outcome)
    }

    fn sample(&mut self, bytes: &[u8], since_tsc: Option<u64>) -> Outcome {
        let sink = &mut Branches(|from, to| self.branches.push((from, to)));
        let (graph, memory) = (&mut self.graph, &mut self.memory);
        let outcome = self.queue.sample(bytes, since_tsc, graph, memory, sink);
        self.account(bytes, outcome)
    }

    /// Checks what holds for any input: every byte and every branch is counted once.
    fn account(&mut self, bytes: &[u8], outcome: Outcome) -> Outcome {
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
