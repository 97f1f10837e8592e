//! The permanent events of every CPU: a clock that runs the sampler, and two rings.

use std::os::fd::{AsFd, BorrowedFd};

use anyhow::{Context, Result, anyhow};
use aya::programs::raw_trace_point::RawTracePointLink;
use perf_event_open_sys::bindings::perf_event_attr as Attr;

use super::event::{CorePmus, max_sample_rate};
use super::format::Format;
use super::program::Program;
use super::spe::Buffers;
use super::{Lbr, Sampling};
use crate::record::Events;
use crate::sys::{PerfEvent, Ring};

/// Room for the bursts of waits, of samples within calls, and of SPE's checks.
const TIMING_RING_SIZE: usize = 512 << 10;
const SIDEBAND_RING_SIZE: usize = 128 << 10;

pub struct Cpu {
    pub number: u32,
    clock: PerfEvent,
    pub samples: Ring,
    /// Sideband has a ring of its own, so that bulky samples cannot crowd it out.
    sideband: Ring,
    /// The event for records without a stack, if there can be any.
    notes: Option<PerfEvent>,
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
    /// The format of samples without trace.
    pub format: Format,
    pub spe: Option<Buffers>,
    /// The period of the sampled event, if it is a clock.
    period_ns: Option<u64>,
    /// Annotations have the time of the last context switch where that wipes call stacks.
    _switches: Option<RawTracePointLink>,
}

impl Rings {
    /// Opens the events, stopped. Samples will carry `snapshot_size` bytes of trace, if any.
    pub fn open(
        program: &mut Program,
        sampling: &Sampling,
        snapshot_size: Option<u32>,
    ) -> Result<Self> {
        // Room for an eighth of a second, in case the reader is slow to get a CPU.
        let format = Format::samples(&sampling.event, !program.unwinds(), sampling.lbr);
        let sample = format.with_trace(snapshot_size.unwrap_or(0)).large_sample();
        let ring_size =
            (sample * (sampling.frequency as usize / 8).max(8)).clamp(64 << 10, 4 << 20);
        let ring_size = ring_size.max(if sampling.times_waits() || sampling.event.spe.is_some() {
            TIMING_RING_SIZE
        } else {
            0
        });

        let is_wiped = sampling.lbr.is_some_and(Lbr::is_wiped_at_switches);
        let mut rings = Self {
            cpus: Vec::new(),
            events: Events::default(),
            format,
            spe: None,
            period_ns: sampling.event.counts_time().then(|| sampling.period_ns()),
            _switches: is_wiped.then(|| program.watch_switches()).transpose()?,
        };
        let plain = rings.events.add(rings.format.event());
        let sideband = rings.events.add(Format::sideband().event());
        let branches = rings
            .format
            .branch_event()
            .map(|event| rings.events.add(event));
        let note_format = Format::samples(&sampling.event, false, None);
        let notes = sampling
            .times_waits()
            .then(|| rings.events.add(note_format.event()));
        rings.events.triggers = sampling
            .triggers
            .iter()
            .map(|rule| rule.name().into())
            .collect();
        let cores = CorePmus::find()?;
        for number in
            aya::util::online_cpus().map_err(|(path, error)| anyhow!(error).context(path))?
        {
            let clock = sampling
                .event
                .open(number, sampling.frequency, &cores, &rings.format)?;
            let cpu = Cpu::open(number, clock, program, &rings.format, ring_size);
            let mut cpu = cpu.with_context(|| format!("setting up CPU {number}"))?;
            rings.events.bind(cpu.samples.event().id()?, plain);
            rings.events.bind(cpu.sideband.event().id()?, sideband);
            if let Some(branches) = branches {
                cpu.clock
                    .set_output(cpu.samples.event())
                    .context("giving branch stacks a ring")?;
                rings.events.bind(cpu.clock.id()?, branches);
            }
            if let Some(notes) = notes {
                let event = cpu
                    .notes
                    .insert(PerfEvent::open(note_format.attr(), number, None)?);
                event
                    .set_output(cpu.samples.event())
                    .context("giving waits a ring")?;
                program.note_outputs.insert(number, event)?;
                rings.events.bind(event.id()?, notes);
            }
            rings.cpus.push(cpu);
        }
        if sampling.event.spe.is_some() {
            let spe = Buffers::open(sampling, program, &mut rings, plain);
            rings.spe = Some(spe.context("--event spe")?);
        }
        Ok(rings)
    }

    /// Opens the clocks that sample threads inside probed calls, stopped.
    pub fn fast_clocks(&self, program: &Program, sampling: &Sampling) -> Result<Vec<PerfEvent>> {
        let frequency = sampling
            .fast_frequency()
            .min(max_sample_rate().unwrap_or(u32::MAX));
        let open = |cpu: &Cpu| {
            let clock =
                sampling
                    .event
                    .open(cpu.number, frequency, &CorePmus::default(), &self.format)?;
            clock.set_bpf(program.fd("on_fast_sample")?)?;
            Ok(clock)
        };
        self.cpus
            .iter()
            .map(open)
            .collect::<Result<_>>()
            .context("opening the clock that samples probed calls")
    }

    pub fn enable(&self) -> Result<()> {
        self.cpus
            .iter()
            .try_for_each(|cpu| cpu.clock.enable())
            .context("starting the sampling clock")
    }

    pub fn disable(&mut self) -> Result<()> {
        self.spe.iter_mut().try_for_each(Buffers::disable)?;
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
            .chain(self.spe.iter().flat_map(Buffers::fds))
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
        let due = |cpu: &Cpu| {
            self.period_ns.map_or(0, |period| {
                (cpu.clock.count().unwrap_or(0) / period).saturating_sub(1)
            })
        };
        self.cpus.iter().map(due).sum()
    }
}

impl Cpu {
    fn open(
        number: u32,
        clock: PerfEvent,
        program: &mut Program,
        format: &Format,
        ring_size: usize,
    ) -> Result<Self> {
        let mut attr = Format::sideband().attr();
        attr.set_ksymbol(1);
        attr.set_mmap(1);
        attr.set_mmap2(1);
        attr.set_comm(1);
        attr.set_comm_exec(1);
        attr.set_task(1);
        let sideband =
            ring(attr, number, SIDEBAND_RING_SIZE).context("opening the event for process life")?;

        let attr = format.attr();
        let samples = ring(attr, number, ring_size).context("opening the output event")?;
        program.plain_outputs.insert(number, samples.event())?;

        clock
            .set_bpf(program.fd("on_sample")?)
            .context("attaching the eBPF sampler")?;
        Ok(Self {
            number,
            clock,
            samples,
            sideband,
            notes: None,
        })
    }
}

fn ring(mut attr: Attr, cpu: u32, size: usize) -> Result<Ring> {
    attr.set_watermark(1);
    attr.wakeup_watermark = size as u32 / 4;
    let event = PerfEvent::open(attr, cpu, None)?;
    Ring::map_permanent(event, size)
        .context("mapping its ring, which counts against `ulimit -l` without CAP_IPC_LOCK")
}
