//! The events of each CPU that has SPE.

use std::os::fd::{AsFd, BorrowedFd};

use anyhow::{Context, Result, anyhow, ensure};
use perf_event_open_sys::bindings as abi;

use super::pmu::Pmu;
use crate::capture::Sampling;
use crate::capture::format::Format;
use crate::capture::program::Program;
use crate::capture::rings::{Cpu, Rings};
use crate::record::spe::{Loss, Losses};
use crate::record::{Events, Record, TscClock, split};
use crate::sys::{PerfEvent, Ring};

/// About 8,000 records. The reader is woken when it is half full.
const BUFFER_BYTES: usize = 512 << 10;

struct Buffer {
    cpu: u32,
    /// The SPE event. Its ring has only the `AUX` records, which tell of losses.
    ring: Ring,
    /// Runs the sampler on each task that leaves the CPU. Its switch records go to the ring of the
    /// samples, so that the order of the two is certain, and so is the place of a loss.
    switches: PerfEvent,
}

pub struct Buffers {
    buffers: Vec<Buffer>,
    is_enabled: bool,
    period: u64,
    tick_ns: u64,
}

/// What the buffers held.
#[derive(Default)]
pub struct Drained {
    /// Whole records, by CPU.
    pub(super) pieces: Vec<(u32, Vec<u8>)>,
    pub(super) clock: Option<TscClock>,
    pub(super) period: u64,
    /// The period of the clock that runs the sampler.
    pub(super) tick_ns: u64,
    pub(super) losses: Losses,
}

impl Drained {
    pub fn size(&self) -> usize {
        self.pieces.iter().map(|(_, bytes)| bytes.len()).sum()
    }
}

impl Buffers {
    /// Opens and starts the events. Switch records are those of the event at `index`.
    pub fn open(
        sampling: &Sampling,
        program: &Program,
        rings: &mut Rings,
        index: usize,
    ) -> Result<Self> {
        let settings = sampling.event.spe.as_ref().context("it is another event")?;
        let (cpus, format, events) = (&rings.cpus, &rings.format, &mut rings.events);
        let mut buffers = Vec::new();
        for pmu in Pmu::find()? {
            let attr = pmu.attr(settings)?;
            for cpu in cpus {
                if pmu.has_cpu(cpu.number)? {
                    let buffer = Buffer::open(attr, cpu, program, format);
                    let buffer = buffer.with_context(|| format!("on CPU {}", cpu.number))?;
                    events.bind(buffer.switches.id()?, index);
                    buffers.push(buffer);
                }
            }
        }
        if buffers.len() < cpus.len() {
            let (some, all) = (buffers.len(), cpus.len());
            log::warn!("only {some} of {all} CPUs have SPE, and the others are not sampled");
        }
        let buffers = Self {
            buffers,
            is_enabled: true,
            period: settings.period,
            tick_ns: sampling.period_ns(),
        };
        let started = buffers.events().try_for_each(PerfEvent::enable);
        started.context("starting SPE")?;
        ensure!(
            buffers.clock().is_some(),
            "the kernel does not convert SPE's timestamps, so one task's records cannot be told from another's"
        );
        Ok(buffers)
    }

    pub fn disable(&mut self) -> Result<()> {
        self.is_enabled = false;
        let stopped = self.events().rev().try_for_each(PerfEvent::disable);
        stopped.context("stopping SPE")
    }

    /// The descriptors that become readable when a buffer is filling up.
    pub fn fds(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.buffers.iter().map(|buffer| buffer.ring.as_fd())
    }

    /// Takes every record up to now, and drops them unless the next stage `has_room`.
    pub fn drain(&mut self, has_room: bool) -> Drained {
        let mut drained = Drained {
            clock: self.clock(),
            period: self.period,
            tick_ns: self.tick_ns,
            ..Drained::default()
        };
        let (events, mut notes) = (Events::default(), Vec::new());
        for Buffer { cpu, ring, .. } in &mut self.buffers {
            // The driver publishes its records only when it stops. A full buffer stopped it for good.
            let _ = ring.event().disable();
            let mut bytes = Vec::new();
            ring.drain_aux(&mut bytes);
            ring.drain(&mut notes);
            if self.is_enabled {
                // It fails for no event that could be opened.
                let _ = ring.event().enable();
            }
            match has_room {
                true => drained.pieces.push((*cpu, bytes)),
                false => drained.losses[Loss::QueueFull] += u64::from(!bytes.is_empty()),
            }
        }
        for (_, note) in split(&notes) {
            if let Ok(Some(Record::Aux(fragment))) = events.parse(note) {
                drained.losses.add_flags(fragment.flags);
            }
        }
        drained
    }

    /// In the order in which they start. They stop the other way round, since a record that no
    /// switch sets apart could pass for another task's.
    fn events(&self) -> impl DoubleEndedIterator<Item = &PerfEvent> {
        let buffers = self.buffers.iter();
        buffers.flat_map(|buffer| [&buffer.switches, buffer.ring.event()])
    }

    fn clock(&self) -> Option<TscClock> {
        let (shift, mult, zero) = self.buffers.first()?.ring.time_conversion()?;
        TscClock::new(shift, mult, zero)
    }
}

impl Buffer {
    fn open(
        mut attr: abi::perf_event_attr,
        cpu: &Cpu,
        program: &Program,
        format: &Format,
    ) -> Result<Self> {
        attr.set_disabled(1);
        let event = PerfEvent::open(attr, cpu.number, None);
        let event = event.map_err(|error| match error.raw_os_error() {
            Some(libc::EBUSY) => anyhow!("SPE is busy: perf or another agent holds it"),
            Some(libc::EOPNOTSUPP) => anyhow!("SPE lacks one of these filters"),
            _ => anyhow!(error).context("opening arm_spe"),
        })?;
        let mut ring = Ring::map(event, 0).context("mapping the ring of arm_spe")?;
        ring.map_aux_stream(BUFFER_BYTES).context(
            "mapping SPE's buffer, which counts against `ulimit -l` without CAP_IPC_LOCK",
        )?;

        let mut attr = format.attr();
        attr.config = abi::PERF_COUNT_SW_CONTEXT_SWITCHES.into();
        attr.set_context_switch(1);
        attr.set_disabled(1);
        let switches = || -> Result<_> {
            let switches = PerfEvent::open(attr, cpu.number, None)?;
            switches.set_output(cpu.samples.event())?;
            switches.set_bpf(program.fd("on_sample")?)?;
            Ok(switches)
        };
        Ok(Self {
            cpu: cpu.number,
            ring,
            switches: switches().context("following context switches")?,
        })
    }
}
