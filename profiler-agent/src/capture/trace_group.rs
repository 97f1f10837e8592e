//! The group of events that takes snapshots of one CPU's Intel PT.

use anyhow::{Context, Result};

use super::TracePmu;
use super::format::Format;
use super::rings::Cpu;
use crate::record::TscClock;
use crate::sys::{PerfEvent, Ring};

/// A leader that traces user space into an overwrite buffer, and a bpf-output member whose
/// samples carry the end of that buffer. Dropping it frees the PMU.
///
/// The sampling clock stays outside: some kernels stop a whole group when one member is throttled,
/// and the trace does not restart.
pub struct TraceGroup {
    pub member: PerfEvent,
    leader: Ring,
}

impl TraceGroup {
    /// Opens the group, stopped. Its samples go to the permanent ring of `cpu`.
    pub fn open(pmu: &TracePmu, cpu: &Cpu, format: &Format) -> Result<Self> {
        let place = format!("CPU {}", cpu.number);
        let mut leader = pmu.open(&place, 0, |attr| PerfEvent::open(attr, cpu.number, None))?;
        let attr = format.attr();
        leader
            .map_aux(2 * attr.aux_sample_size as usize)
            .context("mapping the trace buffer")?;

        let member = PerfEvent::open(attr, cpu.number, Some(leader.event()));
        let member = member.context("the kernel refused AUX sampling of intel_pt")?;
        member
            .set_output(cpu.samples.event())
            .context("sharing the ring with the trace group")?;
        Ok(Self { member, leader })
    }

    pub fn enable(&self) -> Result<()> {
        self.leader.event().enable().context("starting intel_pt")
    }

    /// The conversion of the trace's timestamps.
    pub fn clock(&self) -> Result<TscClock> {
        clock_of(&self.leader).context(
            "the kernel does not trust the TSC, so one task's trace cannot be told from another's",
        )
    }
}

/// The conversion of trace timestamps, if the kernel gives one.
pub fn clock_of(ring: &Ring) -> Option<TscClock> {
    let (shift, mult, zero) = ring.time_conversion()?;
    TscClock::new(shift, mult, zero)
}
