//! How time off the CPU is measured, and when it gets a stack.

use bytemuck::{Pod, Zeroable};

/// Nanoseconds spent [`BLOCKED`], [`RUNNABLE`] and [`THROTTLED`].
pub type Times = [u64; 3];
/// Waiting for something to happen.
pub const BLOCKED: usize = 0;
/// Waiting for a CPU.
pub const RUNNABLE: usize = 1;
/// Waiting for the next period of a CPU quota.
pub const THROTTLED: usize = 2;

/// The most threads whose waits are timed at once.
pub const MAX_THREADS: u32 = 1 << 14;
/// The stacks that one thread may take as it leaves its CPU.
pub const THREAD_STACKS: Rate = Rate::new(100, 32);
/// The same for all the threads of a CPU.
pub const CPU_STACKS: Rate = Rate::new(1000, 256);
/// Waits that had no stack get one each time that they add up to this.
pub const OWED_NS: u64 = 10_000_000;

/// A token bucket, whose state is one time.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Rate {
    gap_ns: u64,
    burst_ns: u64,
}

impl Rate {
    /// So many a second, and so many at once.
    pub const fn new(per_second: u64, burst: u64) -> Self {
        let gap_ns = 1_000_000_000 / per_second;
        Self {
            gap_ns,
            burst_ns: gap_ns * (burst - 1),
        }
    }

    /// The next state, if there is a token at `now`.
    #[inline(always)]
    pub fn take(self, due_ns: u64, now: u64) -> Option<u64> {
        (due_ns <= now + self.burst_ns).then(|| due_ns.max(now) + self.gap_ns)
    }
}

/// What the scheduler's programs need to know. An offset is 0 where the kernel has no such member.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct WaitSettings {
    /// Not zero if every wait of the scope is timed, and not only those inside probed calls.
    pub is_profiled: u32,
    /// The offset of `task_struct::__state`.
    pub state: u32,
    /// That of `task_struct::se.cfs_rq`.
    pub run_queue: u32,
    /// That of `cfs_rq::throttle_count`.
    pub throttle_count: u32,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_allows_its_burst_and_then_its_rate() {
        let (rate, mut due) = (Rate::new(100, 5), 0);
        let mut taken = |from_ms: u64, to_ms: u64| {
            let times = (from_ms * 1000..to_ms * 1000).map(|micros| micros * 1000);
            times
                .filter(|&now| rate.take(due, now).map(|next| due = next).is_some())
                .count()
        };
        assert_eq!(taken(0, 1), 5);
        assert_eq!(taken(1, 1001), 100);
        assert_eq!(taken(9000, 9001), 5);
    }
}
