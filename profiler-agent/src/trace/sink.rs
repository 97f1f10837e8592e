//! Where the flow engine reports what the program did.

use super::BlockGraph;

/// How the program entered a block whose address the code before it does not give.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Entry {
    /// By a call.
    Call,
    /// By an unconditional jump.
    Jump,
}

/// A consumer of decoded trace. Blocks are named by their index in the graph.
pub trait Sink {
    /// Whether [`Sink::branch`] is to be called. Working out addresses slows the walk.
    const WANTS_BRANCHES: bool = false;

    /// A branch was taken, between runtime addresses. Where tracing starts or stops, one is 0.
    fn branch(&mut self, _from: u64, _to: u64) {}

    /// The graph may have grown or been flushed. This comes before any block of it is named.
    fn follow(&mut self, _graph: &BlockGraph) {}

    /// A block ran to its end, so many times. Without branches, blocks come in no order.
    fn ran(&mut self, _block: u32, _times: u64) {}

    /// An indirect branch, or a direct one from another mapping, led to a block.
    fn entered(&mut self, _block: u32, _by: Entry) {}
}

/// Calls a function with `from` and `to` of each taken branch, oldest first.
pub struct Branches<F: FnMut(u64, u64)>(pub F);

impl<F: FnMut(u64, u64)> Sink for Branches<F> {
    const WANTS_BRANCHES: bool = true;

    #[inline]
    fn branch(&mut self, from: u64, to: u64) {
        (self.0)(from, to);
    }
}
