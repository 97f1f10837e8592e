//! Why records did not become samples.

use std::ops::{AddAssign, Index, IndexMut};

use perf_event_open_sys::bindings as abi;

/// A cause.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loss {
    /// A record of a task that is not in the scope, or of an idle CPU.
    OutOfScope,
    /// A record whose thread is not known.
    Unowned,
    /// A stretch of damage that began with a byte which is no header.
    BadPacket,
    /// One that began with a record which has no end, or no instruction.
    BadRecord,
    /// The data ended within a record.
    CutShort,
    /// The buffer was full, and sampling stopped until it was read.
    BufferFull,
    /// While a piece was recorded, the CPU skipped operations because it was still following another.
    Collision,
    /// A piece was dropped, because the agent was behind.
    QueueFull,
}

impl Loss {
    /// Each, with its label.
    pub const ALL: [(Self, &str); 8] = [
        (Self::OutOfScope, "out_of_scope"),
        (Self::Unowned, "unowned"),
        (Self::BadPacket, "bad_packet"),
        (Self::BadRecord, "bad_record"),
        (Self::CutShort, "cut_short"),
        (Self::BufferFull, "buffer_full"),
        (Self::Collision, "collision"),
        (Self::QueueFull, "queue_full"),
    ];
}

/// A count for each [`Loss`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Losses([u64; Loss::ALL.len()]);

impl Losses {
    /// Counts what the flags of an `AUX` record tell of.
    pub fn add_flags(&mut self, flags: u64) {
        let has = |flag: u32| u64::from(flags & u64::from(flag) != 0);
        self[Loss::BufferFull] += has(abi::PERF_AUX_FLAG_TRUNCATED);
        self[Loss::Collision] += has(abi::PERF_AUX_FLAG_COLLISION);
    }

    /// Each label with its count.
    pub fn by_cause(&self) -> [(&'static str, u64); Loss::ALL.len()] {
        Loss::ALL.map(|(loss, name)| (name, self[loss]))
    }
}

impl Index<Loss> for Losses {
    type Output = u64;

    fn index(&self, loss: Loss) -> &u64 {
        &self.0[loss as usize]
    }
}

impl IndexMut<Loss> for Losses {
    fn index_mut(&mut self, loss: Loss) -> &mut u64 {
        &mut self.0[loss as usize]
    }
}

impl AddAssign for Losses {
    fn add_assign(&mut self, other: Self) {
        std::iter::zip(&mut self.0, other.0).for_each(|(sum, count)| *sum += count);
    }
}
