//! What the sampler writes about a sample that it keeps.

use bytemuck::{Pod, Zeroable};

use crate::filter::Comm;
use crate::wait::Times;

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
    /// What the record is, if it is not a sample of the profile.
    pub mark: Mark,
}

/// Why a record was written.
#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, bytemuck::CheckedBitPattern)]
pub enum Occasion {
    /// The sampled event overflowed.
    Sample,
    /// The fast clock found a thread inside a probed call. Its records from before the
    /// `CLOCK_MONOTONIC` in the first of `times` are of no more use.
    InCall,
    /// A call that took `period` has ended, at the `CLOCK_MONOTONIC` in the first of `times`.
    SlowCall,
    /// A thread leaves its CPU. `times` are of earlier waits that this stack stands for.
    WaitBegins,
    /// A system call returns. `times` are of waits that this stack stands for.
    Waited,
    /// The wait of `thread` has ended, and took `times`. From here on, records have no stack.
    WaitEnds,
    /// `strand` has left its probed calls.
    CallsLeft,
    /// A process of the scope has run.
    ProcessRan,
    /// A probed call has jumped away, and will return to the address in `strand`.
    TailCall,
}

/// What triggers and waits add to a record.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Mark {
    /// An [`Occasion`].
    pub occasion: u8,
    /// The trigger's slot.
    pub trigger: u8,
    /// The index into `times` of the state in which a wait begins. For a slow call, not zero if it
    /// is a request, whose first wait may be missing.
    pub state: u8,
    /// Not zero if a wait belongs in the profile, and not only in a capture.
    pub is_profiled: u8,
    /// The system call that waits, or a negative number.
    pub syscall: i32,
    /// The thread's global ID.
    pub thread: u32,
    /// Its real user ID.
    pub uid: u32,
    /// The thread or goroutine that is inside a probed call, or 0.
    pub strand: u64,
    /// Nanoseconds of waiting.
    pub times: Times,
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
