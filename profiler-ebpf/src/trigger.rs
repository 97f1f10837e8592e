//! What the agent tells the probe programs, and what they count.

use bytemuck::{Pod, Zeroable};

use crate::wait::{Rate, WaitSettings};

/// The most triggers. A power of two, so that a mask bounds an index for the verifier.
pub const MAX_TRIGGERS: usize = 8;
/// The most calls that are timed at once. A further one displaces the oldest.
pub const MAX_CALLS: u32 = 1 << 13;
/// The buckets of a histogram. The last has no upper bound.
pub const BUCKETS: usize = 22;
/// The upper bound of the first. Each further one is twice the last.
pub const FIRST_BUCKET_NS: u64 = 15_625;
/// How many hits a wait inside a call counts as, for the stack that it takes.
pub const HITS_PER_WAIT: u64 = 4;

/// One trigger.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Trigger {
    /// A call that takes longer is slow. It is 0 while the trigger is disarmed.
    pub threshold_ns: u64,
    /// The number of its system call plus one, or 0.
    pub syscall: u64,
    /// How often it captures.
    pub captures: Rate,
    /// The state of that rate.
    pub capture_due_ns: u64,
    /// The state of the rate at which tail calls are reported.
    pub tail_call_due_ns: u64,
}

/// All that the agent sets for triggers and waits.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Settings {
    /// Unused slots are zero.
    pub triggers: [Trigger; MAX_TRIGGERS],
    /// Not zero if there is a trigger.
    pub has_triggers: u32,
    /// Not zero if one has probes, for which processes must be found.
    pub has_probes: u32,
    /// Not zero once a Go function is probed.
    pub has_goroutines: u64,
    /// With probes, the offsets of `task_struct::utask`, and of `xol_vaddr` and `vaddr` in that.
    pub stepping: [u32; 4],
    /// For the scheduler's programs.
    pub waits: WaitSettings,
}

/// What one trigger has seen on one CPU.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Tally {
    /// The calls, by [`bucket`].
    pub buckets: [u64; BUCKETS],
    /// The sum of their durations.
    pub total_ns: u64,
    /// The longest of them.
    pub longest_ns: u64,
    /// Hits of its probes, which is what it costs.
    pub hits: u64,
    /// Slow calls that were written.
    pub captured: u64,
    /// Slow calls beyond the rate of captures.
    pub rate_limited: u64,
    /// Slow calls inside another call of the same function, which is captured in their place.
    pub nested: u64,
    /// Slow calls for which there was no room.
    pub no_room: u64,
}

/// The bucket of a duration.
#[inline(always)]
pub fn bucket(duration_ns: u64) -> usize {
    // Without a branch, so that the verifier has one path to follow.
    let exceeds = |bucket| (FIRST_BUCKET_NS << bucket as u32).wrapping_sub(duration_ns) >> 63;
    (0..BUCKETS - 1).map(exceeds).sum::<u64>() as usize
}

/// What a hit of a uprobe means. It is the probe's cookie.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Site {
    /// The trigger's slot in the low half, and in the high half the bytes of the argument.
    pub trigger_and_bytes: u8,
    /// Bits, which apply in ascending order.
    pub roles: u8,
    /// What a start and its end have in common.
    pub key: u8,
    /// The word of `struct pt_regs` that the argument is counted from, or [`Self::NO_BASE`].
    pub base: u8,
    /// What is added to that.
    pub displacement: i32,
}

impl Site {
    /// The second point of a pair.
    pub const END: u8 = 1;
    /// The instruction after a call.
    pub const AFTER_CALL: u8 = 2;
    /// A function's first instruction.
    pub const ENTRY: u8 = 4;
    /// The first point of a pair.
    pub const BEGIN: u8 = 8;
    /// A return instruction.
    pub const RETURN: u8 = 16;
    /// A jump to code that is not probed.
    pub const TAIL_CALL: u8 = 32;
    /// A jump back to an entry, which is not a new call.
    pub const REENTRY: u8 = 64;

    /// The key is the thread.
    pub const BY_THREAD: u8 = 0;
    /// The key is the goroutine.
    pub const BY_GOROUTINE: u8 = 1;
    /// The key is `base + displacement`.
    pub const BY_VALUE: u8 = 2;
    /// The key is in memory at that address.
    pub const BY_MEMORY: u8 = 3;

    /// The `base` of a constant.
    pub const NO_BASE: u8 = u8::MAX;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bucket_includes_its_upper_bound() {
        let durations = [0, 15_625, 15_626, 2_000_000, 2_000_001, 1 << 62];
        assert_eq!(durations.map(bucket), [0, 0, 1, 7, 8, BUCKETS - 1]);
    }
}
