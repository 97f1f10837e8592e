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

/// How control passed in a [`Step`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transfer {
    /// A conditional branch or a jump, whose target is in the code.
    Direct,
    /// An indirect jump, or the abort of a transaction.
    Indirect,
    /// A call, direct or not.
    Call,
    /// A return.
    Return,
    /// A system call, an interrupt or a stop of tracing.
    Trap,
    /// A return from a trap, or a start of tracing.
    Resume,
    /// No branch: decoding begins at `to`.
    Found,
    /// No branch: the decoder lost track.
    Lost,
    /// No branch: the bytes have run out for now.
    Pause,
}

impl Transfer {
    /// Whether it is a taken branch.
    pub fn is_branch(self) -> bool {
        !matches!(self, Self::Found | Self::Lost | Self::Pause)
    }
}

/// The end of a straight run of instructions. Addresses are those of run time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Step {
    /// The branch, or the instruction that an interrupt delayed. 0 where tracing starts.
    pub from: u64,
    /// The target. 0 where tracing stops, unless the trace has it.
    pub to: u64,
    /// The instructions so far in this call to the decoder.
    pub instructions: u64,
    /// The size of the instruction at `from`, if it ran.
    pub bytes: u8,
    /// What happened.
    pub transfer: Transfer,
}

/// A consumer of decoded trace. Blocks are named by their index in the graph.
pub trait Sink {
    /// Whether [`Sink::step`] is to be called. Working out addresses slows the walk.
    const WANTS_STEPS: bool = false;

    /// Whether [`Sink::time`] is to be called as well. Then timing packets must be read.
    const WANTS_TIME: bool = false;

    /// Takes each step, oldest first.
    fn step(&mut self, _step: Step) {}

    /// The steps that follow were no earlier than `ticks` of the trace's clock.
    fn time(&mut self, _ticks: u64) {}

    /// The graph may have grown or been flushed. This comes before any block of it is named.
    fn follow(&mut self, _graph: &BlockGraph) {}

    /// A block ran to its end, so many times. Without steps, blocks come in no order.
    fn ran(&mut self, _block: u32, _times: u64) {}

    /// An indirect branch, or a direct one from another mapping, led to a block.
    fn entered(&mut self, _block: u32, _by: Entry) {}
}

/// Calls a function with `from` and `to` of each taken branch, oldest first.
pub struct Branches<F: FnMut(u64, u64)>(pub F);

impl<F: FnMut(u64, u64)> Sink for Branches<F> {
    const WANTS_STEPS: bool = true;

    #[inline]
    fn step(&mut self, step: Step) {
        if step.transfer.is_branch() {
            (self.0)(step.from, step.to);
        }
    }
}
