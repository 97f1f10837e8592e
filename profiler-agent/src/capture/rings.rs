//! The permanent events of every CPU: a clock that runs the sampler, and two rings.

use std::os::fd::{AsFd, BorrowedFd};

use anyhow::{Context, Result, anyhow};
use perf_event_open_sys::bindings::{self as abi, perf_event_attr as Attr};

use super::Sampling;
use super::program::Program;
use crate::record::{Event, Events, Layout};
use crate::sys::{PerfEvent, Ring};

const COMMON_FIELDS: u32 =
    abi::PERF_SAMPLE_IDENTIFIER | abi::PERF_SAMPLE_TID | abi::PERF_SAMPLE_TIME;
pub const PLAIN_FIELDS: u32 = COMMON_FIELDS | abi::PERF_SAMPLE_RAW;

const SIDEBAND_RING_SIZE: usize = 128 << 10;
/// The size of a sample with a deep stack and no trace.
const LARGE_SAMPLE: usize = 1 << 10;

pub struct Cpu {
    pub number: u32,
    clock: PerfEvent,
    pub samples: Ring,
    /// Sideband has a ring of its own, so that bulky samples cannot crowd it out.
    sideband: Ring,
}

/// What one pass over the rings found.
#[derive(Default)]
pub struct Round {
    pub samples: Vec<u8>,
    pub sideband: Vec<u8>,
}

pub struct Rings {
    pub cpus: Vec<Cpu>,
    /// The events that never close.
    pub events: Events,
    period_ns: u64,
}

impl Rings {
    /// Opens the events, stopped. Samples will carry `snapshot_size` bytes of trace, if any.
    pub fn open(
        program: &mut Program,
        sampling: &Sampling,
        snapshot_size: Option<u32>,
    ) -> Result<Self> {
        // Room for an eighth of a second, in case the reader is slow to get a CPU.
        let sample = LARGE_SAMPLE + snapshot_size.unwrap_or(0) as usize;
        let ring_size =
            (sample * (sampling.frequency as usize / 8).max(8)).clamp(64 << 10, 4 << 20);

        let mut rings = Self {
            cpus: Vec::new(),
            events: Events::default(),
            period_ns: sampling.period_ns(),
        };
        let plain = rings.events.add(sample_event(PLAIN_FIELDS));
        let sideband = rings.events.add(sample_event(COMMON_FIELDS));
        for number in
            aya::util::online_cpus().map_err(|(path, error)| anyhow!(error).context(path))?
        {
            let cpu = Cpu::open(number, program, rings.period_ns, ring_size);
            let cpu = cpu.with_context(|| format!("setting up CPU {number}"))?;
            rings.events.bind(cpu.samples.event().id()?, plain);
            rings.events.bind(cpu.sideband.event().id()?, sideband);
            rings.cpus.push(cpu);
        }
        Ok(rings)
    }

    pub fn enable(&self) -> Result<()> {
        self.cpus
            .iter()
            .try_for_each(|cpu| cpu.clock.enable())
            .context("starting the sampling clock")
    }

    pub fn disable(&self) -> Result<()> {
        self.cpus
            .iter()
            .try_for_each(|cpu| cpu.clock.disable())
            .context("stopping the sampling clock")
    }

    /// The descriptors that become readable when a ring is filling up.
    pub fn fds(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.cpus
            .iter()
            .flat_map(|cpu| [cpu.samples.as_fd(), cpu.sideband.as_fd()])
    }

    pub fn drain(&mut self) -> Round {
        let mut round = Round::default();
        for cpu in &mut self.cpus {
            cpu.samples.drain(&mut round.samples);
            cpu.sideband.drain(&mut round.sideband);
        }
        round
    }

    /// The least number of overflows that the clocks have had. This interrupts every CPU.
    pub fn overflows_due(&self) -> u64 {
        let due = |cpu: &Cpu| (cpu.clock.count().unwrap_or(0) / self.period_ns).saturating_sub(1);
        self.cpus.iter().map(due).sum()
    }
}

impl Cpu {
    fn open(number: u32, program: &mut Program, period_ns: u64, ring_size: usize) -> Result<Self> {
        let mut attr = software(abi::PERF_COUNT_SW_DUMMY, COMMON_FIELDS);
        attr.set_mmap(1);
        attr.set_mmap2(1);
        attr.set_comm(1);
        attr.set_comm_exec(1);
        attr.set_task(1);
        let sideband =
            ring(attr, number, SIDEBAND_RING_SIZE).context("opening the event for process life")?;

        let attr = software(abi::PERF_COUNT_SW_BPF_OUTPUT, PLAIN_FIELDS);
        let samples = ring(attr, number, ring_size).context("opening the output event")?;
        program.plain_outputs.insert(number, samples.event())?;

        let mut attr = software(abi::PERF_COUNT_SW_CPU_CLOCK, 0);
        attr.sample_period = period_ns;
        attr.set_disabled(1);
        let clock = PerfEvent::open(attr, number, None).context("opening cpu-clock")?;
        clock
            .set_bpf(program.sampler_fd()?)
            .context("attaching the eBPF sampler")?;
        Ok(Self {
            number,
            clock,
            samples,
            sideband,
        })
    }
}

/// The description of the records of an event with these `fields`.
pub fn sample_event(fields: u32) -> Event {
    Event {
        name: "cpu-clock".into(),
        layout: Layout {
            sample_type: fields.into(),
            sample_id_all: true,
            ..Layout::default()
        },
        counts_time: true,
        period: 0,
        annotated: fields & abi::PERF_SAMPLE_RAW != 0,
    }
}

/// A software event whose records have these `fields`.
pub fn software(config: u32, fields: u32) -> Attr {
    let mut attr = Attr {
        type_: abi::PERF_TYPE_SOFTWARE,
        config: config.into(),
        sample_type: fields.into(),
        ..Attr::default()
    };
    attr.sample_period = 1;
    attr.set_sample_id_all(1);
    attr
}

fn ring(mut attr: Attr, cpu: u32, size: usize) -> Result<Ring> {
    attr.set_watermark(1);
    attr.wakeup_watermark = size as u32 / 4;
    let event = PerfEvent::open(attr, cpu, None)?;
    Ring::map(event, size)
        .context("mapping its ring, which counts against `ulimit -l` without CAP_IPC_LOCK")
}
