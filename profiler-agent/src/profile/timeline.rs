//! What happened when. Times are nanoseconds of the perf clock, and a `u32` other than a thread ID
//! is an index into the profile.

use std::sync::Arc;
use std::time::SystemTime;

use super::Stack;

/// The parts of a profile that have a time.
#[derive(Clone, Debug, Default)]
pub struct Timeline {
    /// Samples and waits.
    pub spans: Vec<Span>,
    /// The calls that trace showed.
    pub calls: Vec<TracedCall>,
    /// The calls that a trigger caught.
    pub slow: Vec<SlowCall>,
}

/// A sample or a wait.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Span {
    /// The time of the sample, or the start of the wait.
    pub start: u64,
    /// The period of the sample, or the length of the wait.
    pub period: u64,
    /// The thread.
    pub tid: u32,
    /// Where it was.
    pub stack: Stack,
}

/// One call in hardware trace.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TracedCall {
    /// When it began, or the trace did.
    pub start: u64,
    /// When it ended, or the trace did.
    pub end: u64,
    /// The thread's owner.
    pub owner: u32,
    /// The thread.
    pub tid: u32,
    /// The function.
    pub function: u32,
    /// The number of calls around it.
    pub depth: u32,
    /// Whether it began before the trace.
    pub is_cut_at_start: bool,
    /// Whether it went on after the trace.
    pub is_cut_at_end: bool,
    /// Whether the calls around it reach the root of the stack.
    pub is_anchored: bool,
}

/// A call that took longer than its trigger's threshold.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SlowCall {
    /// The trigger's name.
    pub trigger: Arc<str>,
    /// When it began.
    pub start: u64,
    /// When it ended.
    pub end: u64,
    /// The same by the wall clock.
    pub ended_at: SystemTime,
    /// The thread on which it ended.
    pub tid: u32,
    /// The stack there.
    pub stack: Stack,
    /// The samples that were taken during it.
    pub samples: u32,
    /// How much of it hardware trace covers.
    pub traced_ns: u64,
}
