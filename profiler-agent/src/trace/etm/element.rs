//! What packets mean, once their compression is undone.

use super::{Context, Event};

/// Up to 64 atoms, 1 for E. The oldest is the highest of the low `count` bits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct AtomRun {
    pub bits: u64,
    pub count: u32,
}

/// A statement about the flow of the program.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Element {
    Atoms(AtomRun),
    /// The next instruction is here.
    Address(u64),
    Context(Context),
    /// The program ran straight up to the return address.
    Exception {
        kind: u16,
        return_address: u64,
    },
    /// The program ran straight to the branch at this address, and took it.
    SourceAddress(u64),
    /// The program ran so many instructions. An address follows.
    Q(Option<u32>),
    /// Tracing was off for a while.
    TraceOn,
    /// The trace unit has emptied its return stack.
    TraceInfo,
    /// The program is somewhere else: the processor was reset, or a transaction failed.
    Diverted,
    /// A P0 element from before decoding began, which a commit or a cancel will count.
    Unseen,
    /// What does not change the flow.
    Note(Event),
}
