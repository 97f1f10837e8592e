//! What is told of each decoded branch.

use crate::record::TaskId;

/// Takes each taken branch, oldest first.
pub trait BranchListener {
    /// Where tracing starts or stops, one of the runtime addresses is 0.
    ///
    /// `time` is that of the last timing packet, on the perf clock, or 0. In kernel code, both IDs
    /// of `task` are `u32::MAX` where a switch came between two timing packets.
    fn branch(&mut self, from: u64, to: u64, task: TaskId, time: u64);
}
