//! What is told of each decoded branch.

/// Takes each taken branch, oldest first.
pub trait BranchListener {
    /// Where tracing starts or stops, one of the runtime addresses is 0.
    fn branch(&mut self, from: u64, to: u64);
}
