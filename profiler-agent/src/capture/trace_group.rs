//! The trace PMU, and the group of events that takes snapshots of one CPU's trace.

use std::path::Path;
use std::{fs, io};

use anyhow::{Context, Result, anyhow, ensure};
use perf_event_open_sys::bindings::perf_event_attr as Attr;

use super::format::Format;
use super::rings::Cpu;
use crate::record::TscClock;
use crate::sys::{PerfEvent, Ring};

const SYSFS: &str = "/sys/bus/event_source/devices/intel_pt";

/// The Intel PT driver.
#[derive(Clone, Copy, Debug)]
pub struct TracePmu {
    kind: u32,
    config: u64,
}

impl TracePmu {
    /// Reads the driver's description.
    pub fn find() -> Result<Self> {
        ensure!(
            Path::new(SYSFS).exists(),
            "this machine has no Intel PT (there is no intel_pt PMU)"
        );
        let number = |file: &str, prefix: &str| -> Result<u32> {
            let text = fs::read_to_string(Path::new(SYSFS).join(file))
                .with_context(|| format!("reading {SYSFS}/{file}"))?;
            let number = text
                .trim()
                .strip_prefix(prefix)
                .and_then(|number| number.parse().ok());
            number.with_context(|| format!("{SYSFS}/{file} holds {text:?}"))
        };
        // Branches, with a timestamp at each sync point. `psb_period` stays 0: one every 2 KiB.
        let mut config = 0;
        for option in ["format/pt", "format/branch", "format/tsc"] {
            config |= 1u64.checked_shl(number(option, "config:")?).unwrap_or(0);
        }
        Ok(Self {
            kind: number("type", "")?,
            config,
        })
    }

    /// Runs `work` on this thread, and returns the last `bytes` of its trace.
    pub fn trace_this_thread(self, bytes: usize, work: impl FnOnce()) -> Result<Vec<u8>> {
        let mut ring = self.open("this thread", PerfEvent::open_on_this_thread)?;
        ring.map_aux(bytes).context("mapping the trace buffer")?;
        ring.event().enable().context("starting intel_pt")?;
        work();
        ring.event().disable().context("stopping intel_pt")?;
        Ok(ring.copy_aux())
    }

    /// Has `open` open a stopped event that traces user space on `place`.
    fn open(self, place: &str, open: impl FnOnce(Attr) -> io::Result<PerfEvent>) -> Result<Ring> {
        let mut attr = Attr {
            type_: self.kind,
            config: self.config,
            ..Attr::default()
        };
        attr.set_disabled(1);
        attr.set_exclude_kernel(1);
        attr.set_exclude_hv(1);
        let event = open(attr).map_err(|error| match error.raw_os_error() {
            Some(libc::EBUSY) => {
                anyhow!("the intel_pt PMU is busy: perf or another tracer holds it")
            }
            _ => anyhow!(error).context(format!("opening intel_pt on {place}")),
        })?;
        Ring::map(event, 0).context("mapping the ring of intel_pt")
    }
}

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
    pub fn open(pmu: TracePmu, cpu: &Cpu, format: &Format) -> Result<Self> {
        let place = format!("CPU {}", cpu.number);
        let mut leader = pmu.open(&place, |attr| PerfEvent::open(attr, cpu.number, None))?;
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
        let clock = self
            .leader
            .time_conversion()
            .and_then(|(shift, mult, zero)| TscClock::new(shift, mult, zero));
        clock.context(
            "the kernel does not trust the TSC, so one task's trace cannot be told from another's",
        )
    }
}
