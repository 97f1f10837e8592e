//! Per-CPU state, in an array that the agent maps: a map system call would make the kernel drop
//! that CPU's samples, uncounted.

/// The words of one CPU's entry. Whole cache lines, so that no two CPUs share one.
pub type CpuState = [u64; 32];

/// The meaning of each word of a [`CpuState`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Word {
    /// Samples of the idle task.
    Idle,
    /// Samples that `--pid` rejected.
    OtherPid,
    /// Samples that `--cgroup` rejected.
    OtherCgroup,
    /// Samples that `--comm` rejected.
    OtherComm,
    /// Samples that `--uid` rejected.
    OtherUid,
    /// Samples that `--label` rejected.
    OtherLabel,
    /// Samples that `--exclude` rejected.
    Excluded,
    /// Samples of a cgroup that had no verdict yet.
    Unidentified,
    /// Samples that were written to the ring.
    Written,
    /// Samples for which the ring had no room.
    RingFull,
    /// Samples that the output event refused for another reason.
    OutputFailed,
    /// Trace snapshots for which the ring had no room.
    SnapshotDropped,
    /// New tasks of the scope for which the lineage table had no room.
    TaskUntracked,
    /// `CLOCK_MONOTONIC` at the last context switch.
    SwitchedInNs,
    /// Records of waits and probed calls for which there was no room.
    MarkDropped,
    /// Waits of threads for which the table had no room.
    WaitUntracked,
    /// The state of this CPU's [`Rate`](crate::wait::Rate) of stacks for waits.
    WaitStacksDueNs,
    /// Not zero if the running thread owes a stack when its system call returns.
    OwesStack,
}
