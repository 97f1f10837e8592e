//! What the sampler writes about a sample that it keeps: the `PERF_SAMPLE_RAW` field of a
//! bpf-output record.

use bytemuck::{Pod, Zeroable};

use crate::filter::Comm;

/// The most frames of each half of a stack: the default of `kernel.perf_event_max_stack`.
pub const MAX_FRAMES: usize = 127;

/// The fixed part. `kernel_frames` addresses follow it, then `user_frames`, each leaf first.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Annotation {
    /// `CLOCK_MONOTONIC` just before the record was written. Its distance from the record's own
    /// time is the offset to the perf clock.
    pub ktime_ns: u64,
    /// `CLOCK_MONOTONIC` at this CPU's last context switch. It is kept only while tracing.
    pub switched_in_ns: u64,
    /// How much of the event this sample stands for. A bpf-output record has no period of its own.
    pub period: u64,
    /// The task's cgroup in the v2 hierarchy.
    pub cgroup_id: u64,
    /// The thread's name.
    pub comm: Comm,
    /// The number of kernel addresses.
    pub kernel_frames: u32,
    /// The number of user addresses.
    pub user_frames: u32,
}
