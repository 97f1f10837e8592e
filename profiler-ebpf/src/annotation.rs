//! What the sampler writes about a sample that it keeps.

use bytemuck::{Pod, Zeroable};

use crate::filter::Comm;

/// The most kernel frames: the default of `kernel.perf_event_max_stack`.
pub const MAX_KERNEL_FRAMES: usize = 127;
/// The most user frames.
pub const MAX_USER_FRAMES: usize = 1023;

/// The `PERF_SAMPLE_RAW` field of a bpf-output record begins with this. `kernel_frames` addresses
/// follow, then `user_frames`, each leaf first. If there is a `ticket`, a
/// [`Cursor`](crate::unwind::Cursor) ends it.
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
    /// The key under which eBPF looks for the process's mappings.
    pub process_key: u64,
    /// The perf time as of which the mappings that it found were right.
    pub mappings_as_of: u64,
    /// Not zero if the stack was handed over, as the [`StackPage`]s with this ticket.
    pub ticket: u64,
    /// The number of kernel addresses.
    pub kernel_frames: u16,
    /// The number of user addresses.
    pub user_frames: u16,
    /// Why the user stack ends there: an [`End`](crate::unwind::End).
    pub end: u32,
}

impl Annotation {
    /// The number of addresses. Each limit is a mask too: older verifiers lose the bound that a
    /// comparison gives as soon as LLVM has made a copy of the value.
    #[inline(always)]
    pub fn frames(&self) -> usize {
        (self.kernel_frames as usize & MAX_KERNEL_FRAMES)
            + (self.user_frames as usize & MAX_USER_FRAMES)
    }
}

/// The size of a piece of a stack. A read of user memory is all or nothing, so it is the smallest page.
pub const STACK_PAGE_BYTES: usize = 4096;
/// How far up a stack is handed over at first: 256 KiB.
pub const STACK_PAGES: u32 = 64;
/// How far it is once the agent has found that its process needs more: 1 MiB.
pub const MAX_STACK_PAGES: u32 = 256;

/// A page of a stack that the agent must finish. Pages that were never touched are left out.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct StackPage {
    /// The sample that it belongs to.
    pub ticket: u64,
    /// Its address.
    pub address: u64,
    /// Its content.
    pub bytes: [u8; STACK_PAGE_BYTES],
}
