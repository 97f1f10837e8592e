//! What became of each overflow of the sampling event.

/// Totals since the capture began. None of them ever falls.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counts {
    pub(super) idle: u64,
    pub(super) other_pid: u64,
    pub(super) other_cgroup: u64,
    pub(super) other_comm: u64,
    pub(super) other_uid: u64,
    pub(super) other_label: u64,
    pub(super) excluded: u64,
    pub(super) unidentified: u64,
    pub(super) written: u64,
    pub(super) ring_full: u64,
    pub(super) output_failed: u64,
    pub(super) not_delivered: u64,
    pub(super) queue_full: u64,
    pub(super) malformed: u64,
    /// Samples that reached the later stages.
    pub kept: u64,
    /// Trace snapshots that did not fit in the ring.
    pub snapshots_dropped: u64,
    /// Samples that were kept without the branch stack that they should have had.
    pub branch_stacks_lost: u64,
    /// Tasks of the scope that could not be followed, because there were too many.
    pub tasks_untracked: u64,
    /// Records of waits and probed calls that were lost.
    pub marks_lost: u64,
    /// Waits that were not timed, because too many threads had some.
    pub waits_untracked: u64,
    /// Records of process life that were lost.
    pub sideband_lost: u64,
}

impl Counts {
    /// Every overflow. Once all samples have left the queues, it is the sum of kept, filtered and lost.
    pub fn seen(&self) -> u64 {
        self.delivered() + self.not_delivered
    }

    /// The samples that the filter rejected, by cause.
    pub fn filtered(&self) -> [(&'static str, u64); 8] {
        [
            ("idle", self.idle),
            ("pid", self.other_pid),
            ("cgroup", self.other_cgroup),
            ("comm", self.other_comm),
            ("uid", self.other_uid),
            ("label", self.other_label),
            ("excluded", self.excluded),
            ("unidentified", self.unidentified),
        ]
    }

    /// The samples that were lost, by cause.
    pub fn lost(&self) -> [(&'static str, u64); 5] {
        [
            ("not_delivered", self.not_delivered),
            ("ring_full", self.ring_full),
            ("output_failed", self.output_failed),
            ("queue_full", self.queue_full),
            ("malformed", self.malformed),
        ]
    }

    /// The samples that passed the filter and did not reach the stream.
    pub(super) fn dropped(&self) -> u64 {
        self.ring_full + self.output_failed + self.queue_full
    }

    /// The overflows that ran the eBPF program.
    pub(super) fn delivered(&self) -> u64 {
        let filtered: u64 = self.filtered().iter().map(|(_, count)| count).sum();
        filtered + self.written + self.ring_full + self.output_failed
    }
}
