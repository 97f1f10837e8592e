//! Takes snapshots of CoreSight trace. The kernel has no AUX sampling for it, so a snapshot stops
//! the trace, copies the end of the buffer, and starts it again.

mod buffer;

use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use profiler_ebpf::cpu::Word;

use super::TracePmu;
use super::program::Program;
use super::rings::Rings;
use crate::record::{TraceCopy, TscClock};
use crate::sys::PerfEvent;
use buffer::{BUFFER_BYTES, Buffer};

/// The least and the most time for which a CPU's samples cause no further snapshot.
const MIN_REST: Duration = Duration::from_millis(20);
const MAX_REST: Duration = Duration::from_secs(1);
/// Between those, the snapshots of all CPUs together take at most one part in so many of the time.
const REST_PER_WORK: u32 = 20;
/// Trace is started anew at this age. It is credited only to a thread that has not changed since.
const MAX_AGE: Duration = Duration::from_secs(1);

struct Cpu {
    buffer: Buffer,
    /// A bpf-output event that wakes the reader at each sample. While it is disabled, eBPF falls
    /// back on the plain one.
    bell: PerfEvent,
    /// Unless it is resting, the next sample after so many causes a snapshot.
    armed_at: Option<u64>,
    /// When its rest ends, or else when its trace is too old.
    due: Instant,
}

/// Why the trace is stopped.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Cause {
    Sample,
    Trigger,
    Age,
}

/// The CoreSight events of all CPUs. Dropping it frees the PMU.
pub struct Copier {
    cpus: Vec<Cpu>,
    snapshot_size: usize,
    is_timed: bool,
}

impl Copier {
    /// Opens the events, stopped.
    pub fn open(pmu: &TracePmu, rings: &Rings, snapshot_size: usize) -> Result<Self> {
        let mut attr = rings.format.attr();
        attr.wakeup_events = 1;
        attr.set_disabled(1);
        let mut cpus = Vec::new();
        for cpu in &rings.cpus {
            if let Some(unit) = pmu.units.iter().find(|unit| unit.cpu == cpu.number) {
                let buffer = Buffer::open(pmu, *unit)?;
                let bell = PerfEvent::open(attr, cpu.number, None)
                    .and_then(|bell| bell.set_output(cpu.samples.event()).map(|()| bell));
                cpus.push(Cpu {
                    buffer,
                    bell: bell.context("opening the output event for traced samples")?,
                    armed_at: None,
                    due: Instant::now(),
                });
            }
        }
        Ok(Self {
            cpus,
            snapshot_size,
            is_timed: pmu.is_timed,
        })
    }

    /// The event that is to take each CPU's samples.
    pub fn outputs(&self) -> Vec<(u32, &PerfEvent)> {
        let cpus = self.cpus.iter();
        cpus.map(|cpu| (cpu.buffer.unit.cpu, &cpu.bell)).collect()
    }

    pub fn start(&mut self, program: &Program) -> Result<()> {
        self.cpus
            .iter_mut()
            .try_for_each(|cpu| cpu.buffer.start(program))
    }

    /// The descriptors that become readable when [`Self::attend`] is due.
    pub fn fds(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.cpus.iter().map(|cpu| cpu.buffer.as_fd())
    }

    /// When it is due at the latest.
    pub fn next_change(&self) -> Option<Instant> {
        self.cpus.iter().map(|cpu| cpu.due).min()
    }

    /// Takes a snapshot on each CPU that has kept a sample and is not resting.
    pub fn attend(&mut self, program: &Program, copies: &mut Vec<TraceCopy>) -> Result<()> {
        let now = Instant::now();
        for index in 0..self.cpus.len() {
            let cpu = &mut self.cpus[index];
            cpu.buffer.read_records();
            let kept = program.cpu_word(cpu.buffer.unit.cpu, Word::Written);
            match cpu.armed_at {
                Some(before) if kept != before => {
                    self.snapshot(index, Cause::Sample, program, copies)?
                }
                Some(_) if cpu.due <= now => self.snapshot(index, Cause::Age, program, copies)?,
                None if cpu.due <= now => {
                    cpu.bell.enable().context("waiting for a traced sample")?;
                    (cpu.armed_at, cpu.due) = (Some(kept), now + MAX_AGE);
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Copies all that the buffer of `cpu` holds, even if it is resting.
    pub fn snapshot_now(
        &mut self,
        cpu: u32,
        program: &Program,
        copies: &mut Vec<TraceCopy>,
    ) -> Result<()> {
        let index = self.cpus.iter().position(|it| it.buffer.unit.cpu == cpu);
        index.map_or(Ok(()), |index| {
            self.snapshot(index, Cause::Trigger, program, copies)
        })
    }

    fn snapshot(
        &mut self,
        wanted: usize,
        cause: Cause,
        program: &Program,
        copies: &mut Vec<TraceCopy>,
    ) -> Result<()> {
        let began = Instant::now();
        // A shared sink hands the trace of all its CPUs to the last that stops. That must be the
        // wanted one, or the others would overwrite its trace while they wait to be stopped.
        let stops_last = !self.cpus[wanted].buffer.seems_alone();
        if !stops_last {
            self.cpus[wanted].buffer.stop()?;
        }
        let mut stopped = vec![wanted];
        for index in (0..self.cpus.len()).filter(|&index| index != wanted) {
            if (self.cpus[wanted].buffer).may_share_sink(&self.cpus[index].buffer) {
                self.cpus[index].buffer.stop()?;
                stopped.push(index);
            }
        }
        if stops_last {
            self.cpus[wanted].buffer.stop()?;
        }
        let taken = stopped
            .iter()
            .filter_map(|&index| self.copy(index, &stopped, cause));
        let taken: Vec<_> = taken.collect();
        for &index in &stopped {
            self.cpus[index].buffer.start(program)?;
        }
        // Starting has told each unit which thread ran last.
        copies.extend(taken.into_iter().map(|(copy, sources)| {
            let units = sources.iter().map(|&index| self.cpus[index].buffer.unit);
            let units = units.collect();
            TraceCopy { units, ..copy }
        }));
        let snapshots = self.cpus.len().div_ceil(stopped.len()) as u32;
        let rest = (began.elapsed() * snapshots * REST_PER_WORK).clamp(MIN_REST, MAX_REST);
        let now = Instant::now();
        for index in stopped {
            let cpu = &mut self.cpus[index];
            if cause != Cause::Age {
                (cpu.armed_at, cpu.due) = (None, now + rest);
                cpu.bell.disable().context("ending a snapshot")?;
            } else if cpu.armed_at.is_some() {
                cpu.due = now + MAX_AGE;
            }
        }
        Ok(())
    }

    /// What the buffer at `index` has got, without its units, and the indexes of those.
    fn copy(
        &mut self,
        index: usize,
        stopped: &[usize],
        cause: Cause,
    ) -> Option<(TraceCopy, Vec<usize>)> {
        let buffer = |index: usize| &self.cpus[index].buffer;
        let mut sources = stopped.to_vec();
        sources.retain(|&other| other == index || buffer(other).may_share_sink(buffer(index)));
        let since = sources
            .iter()
            .filter_map(|&index| buffer(index).since)
            .min();
        let copy = TraceCopy {
            cpu: buffer(index).unit.cpu,
            units: Vec::new(),
            since: since.unwrap_or(u64::MAX),
            clock: self.clock(),
            is_triggered: cause == Cause::Trigger,
            fragments: self.cpus[index].buffer.take(match cause {
                Cause::Sample => self.snapshot_size * sources.len(),
                Cause::Trigger => BUFFER_BYTES,
                Cause::Age => 0,
            }),
        };
        (!copy.fragments.is_empty()).then_some((copy, sources))
    }

    fn clock(&self) -> Option<TscClock> {
        self.cpus.first().filter(|_| self.is_timed)?.buffer.clock()
    }
}
