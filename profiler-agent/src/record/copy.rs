//! Live CoreSight trace. The kernel cannot put it in a sample, so it is copied from its buffer.

use super::{AuxFragment, TscClock};

/// The end of one buffer's trace. It holds whatever ran, in the scope or not.
#[derive(Clone, Debug)]
pub struct TraceCopy {
    /// The CPU of the buffer.
    pub cpu: u32,
    /// The units whose trace it may hold.
    pub units: Vec<TraceUnit>,
    /// A time before all of the trace.
    pub since: u64,
    /// The conversion of its timestamps, if it has any.
    pub clock: Option<TscClock>,
    /// Whether a trigger asked for it, and not a sample.
    pub is_triggered: bool,
    /// The last bytes of each fragment, oldest first.
    pub fragments: Vec<(AuxFragment, Vec<u8>)>,
}

impl TraceCopy {
    /// The bytes of trace.
    pub fn size(&self) -> usize {
        self.fragments.iter().map(|(_, bytes)| bytes.len()).sum()
    }
}

/// The trace unit of one CPU.
#[derive(Clone, Copy, Debug, Default)]
pub struct TraceUnit {
    /// The CPU.
    pub cpu: u32,
    /// TRCIDR0, TRCIDR1, TRCIDR2 and TRCIDR8.
    pub idr: [u32; 4],
    /// TRCCONFIGR.
    pub configr: u32,
    /// TRCDEVARCH, or 0.
    pub devarch: u32,
    /// `hw_id` of `AUX_OUTPUT_HW_ID`, if the kernel sends that.
    pub hardware_id: Option<u64>,
    /// The thread that had the CPU at the end of a copy's trace, and since when.
    pub last_thread: Option<(u32, u64)>,
}
