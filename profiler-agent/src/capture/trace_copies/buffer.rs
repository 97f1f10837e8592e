//! One CPU's CoreSight event, with what the kernel has said of its overwrite buffer.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd};

use anyhow::{Context, Result, ensure};
use perf_event_open_sys::bindings as abi;
use profiler_ebpf::cpu::Word;
use rustix::time::{ClockId, clock_gettime};

use crate::capture::TracePmu;
use crate::capture::program::Program;
use crate::capture::trace_group::clock_of;
use crate::record::{
    AuxFragment, Event, Events, Layout, Record, TraceUnit, TscClock, split, switched_in,
};
use crate::sys::{PerfEvent, Ring};

/// A TRBE interrupts its CPU each time that it wraps, so this is far more than a snapshot needs.
pub const BUFFER_BYTES: usize = 256 << 10;
const RING_BYTES: usize = 16 << 10;
const MAX_FRAGMENTS: usize = 16;
const FIELDS: u32 = abi::PERF_SAMPLE_TID | abi::PERF_SAMPLE_TIME | abi::PERF_SAMPLE_CPU;

pub struct Buffer {
    ring: Ring,
    events: Events,
    pub unit: TraceUnit,
    /// Whether its sink is known to be its own: only a TRBE writes raw trace.
    is_raw: bool,
    has_trbe: bool,
    /// The newest fragments since the last copy.
    fragments: VecDeque<AuxFragment>,
    /// The perf time of the last start, once a record has said that it happened.
    pub since: Option<u64>,
    /// The thread that ran then.
    first_thread: Option<u32>,
}

impl Buffer {
    /// Opens the event, stopped.
    pub fn open(pmu: &TracePmu, unit: TraceUnit) -> Result<Self> {
        let place = format!("CPU {}", unit.cpu);
        let mut ring = pmu.open(&place, RING_BYTES, |mut attr| {
            attr.sample_type = FIELDS.into();
            attr.set_sample_id_all(1);
            attr.set_exclude_guest(1);
            PerfEvent::open(attr, unit.cpu, None)
        })?;
        ring.map_aux(BUFFER_BYTES).with_context(|| {
            format!("mapping the trace buffer of {place}, which needs a sink (TRBE, ETR or ETF)")
        })?;
        let mut events = Events::default();
        events.add(Event {
            layout: Layout {
                sample_type: FIELDS.into(),
                sample_id_all: true,
                ..Layout::default()
            },
            ..Event::default()
        });
        Ok(Self {
            ring,
            events,
            unit,
            is_raw: false,
            has_trbe: pmu.trbes.contains(&unit.cpu),
            fragments: VecDeque::new(),
            since: None,
            first_thread: None,
        })
    }

    pub fn clock(&self) -> Option<TscClock> {
        clock_of(&self.ring)
    }

    /// Whether its sink is its own, or is expected to turn out so at the first stop.
    pub fn seems_alone(&self) -> bool {
        self.is_raw || self.has_trbe
    }

    /// Whether it may write to the same sink. Before Linux 6.12 the kernel does not say.
    pub fn may_share_sink(&self, other: &Self) -> bool {
        let sink = |it: &Self| it.unit.hardware_id.map(|id| (id >> 8) as u32);
        !self.is_raw && !other.is_raw && sink(self) == sink(other)
    }

    /// Starts the trace, and notes in the unit which thread has the CPU.
    pub fn start(&mut self, program: &Program) -> Result<()> {
        let now = clock_gettime(ClockId::Monotonic);
        let now = now.tv_sec as u64 * 1_000_000_000 + now.tv_nsec as u64;
        (self.since, self.first_thread) = (None, None);
        self.ring.event().enable().context("starting cs_etm")?;
        self.read_records();
        // The driver reports a failed start in this way alone.
        let is_refusal = |it: &AuxFragment| it.size == 0 && it.is_truncated();
        ensure!(
            !self.fragments.iter().any(is_refusal),
            "the kernel could not start CoreSight on CPU {}: another tracer may hold its sink",
            self.unit.cpu
        );
        let on_cpu = now.checked_sub(program.cpu_word(self.unit.cpu, Word::SwitchedInNs));
        let switched_in = (self.since.zip(on_cpu)).map(|(time, on_cpu)| switched_in(time, on_cpu));
        self.unit.last_thread = self.first_thread.zip(switched_in);
        Ok(())
    }

    /// Stops the trace, which makes the kernel publish it.
    pub fn stop(&mut self) -> Result<()> {
        self.ring.event().disable().context("stopping cs_etm")?;
        self.read_records();
        Ok(())
    }

    pub fn read_records(&mut self) {
        let mut records = Vec::new();
        self.ring.drain(&mut records);
        for (_, record) in split(&records) {
            match self.events.parse(record) {
                Ok(Some(Record::Aux(fragment))) => {
                    self.is_raw = fragment.format() == AuxFragment::RAW;
                    if self.fragments.len() == MAX_FRAGMENTS {
                        self.fragments.pop_front();
                    }
                    self.fragments.push_back(fragment);
                }
                Ok(Some(Record::TraceSource { hardware_id, .. })) => {
                    self.unit.hardware_id = Some(hardware_id);
                }
                // `ITRACE_START`, which comes each time that the kernel starts the event.
                Ok(Some(Record::Switch { time, to, .. })) if self.since.is_none() => {
                    (self.since, self.first_thread) = (Some(time), to.map(|task| task.tid));
                }
                _ => {}
            }
        }
    }

    /// The last `bytes` of what came since the last call. The event must be stopped.
    pub fn take(&mut self, bytes: usize) -> Vec<(AuxFragment, Vec<u8>)> {
        let oldest = (self.ring.aux_head()).saturating_sub(bytes.min(BUFFER_BYTES) as u64);
        let fragments = self.fragments.drain(..).filter_map(|fragment| {
            let start = fragment.end.saturating_sub(fragment.size).max(oldest);
            let bytes = self.ring.copy_aux_range(start..fragment.end);
            (!bytes.is_empty() || fragment.is_truncated()).then_some((fragment, bytes))
        });
        fragments.collect()
    }
}

impl AsFd for Buffer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.ring.as_fd()
    }
}
