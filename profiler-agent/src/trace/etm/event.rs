//! What the decoder tells of a trace, beyond what a sink gets.

/// The state of the processor in which instructions ran.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Context {
    /// 0 for programs, and 1 or 2 for the kernel.
    pub exception_level: u8,
    /// False for AArch32.
    pub is_aarch64: bool,
    /// Whether the security state is Non-secure or Realm.
    pub is_non_secure: bool,
    /// CONTEXTIDR_EL1, if it is traced.
    pub context_id: Option<u32>,
    /// The virtual context identifier, if it is traced.
    pub vmid: Option<u32>,
}

/// A step in the life of a memory transaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transaction {
    /// It began.
    Start,
    /// It took effect.
    Commit,
    /// It was rolled back. Its instructions did run, and are counted.
    Fail,
}

/// Something that the trace says, in the order of execution.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// Consecutive instructions ran.
    Range {
        /// The address of the first.
        start: u64,
        /// The address after the last.
        end: u64,
        /// False if the last has an N atom: it is a branch that was not taken.
        executed: bool,
    },
    /// So many instructions ran, if even that is known, and the trace does not say which.
    UnknownPath(Option<u32>),
    /// An exception was taken.
    Exception {
        /// The packet's TYPE field, such as 2 for a system call or 14 for an IRQ.
        kind: u16,
        /// The preferred return address.
        return_address: u64,
    },
    /// The system's trace clock had this value.
    Timestamp(u64),
    /// So many cycles have passed since the last count, if the unit knows.
    Cycles(Option<u32>),
    /// A memory transaction began or ended.
    Transaction(Transaction),
    /// Events that the unit was programmed to trace occurred, one for each bit.
    Programmed(u8),
    /// A TRCIT instruction traced this value.
    Instrumentation(u64),
}
