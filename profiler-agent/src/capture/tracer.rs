//! Opens and closes the trace groups, as `--trace` says.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use aya::programs::raw_trace_point::RawTracePointLink;

use super::program::Program;
use super::rings::Rings;
use super::trace_control::{Control, Loans};
use super::trace_group::{TraceGroup, TracePmu};
use super::{Sampling, TraceMode, TraceWindows};
use crate::record::{AuxQueue, Events};

/// How long continuous `auto` tracing waits before it tries a busy PMU again.
const RETRY: Duration = Duration::from_secs(1);

/// The trace groups of all CPUs.
struct Window {
    groups: Vec<TraceGroup>,
    _switches: RawTracePointLink,
}

pub struct Tracer {
    pmu: Option<TracePmu>,
    required: bool,
    windows: Option<TraceWindows>,
    snapshot_size: u32,
    open: Option<Window>,
    /// When the window opens or closes next.
    next_change: Option<Instant>,
    /// The reasons for not tracing that have been logged.
    explained: Vec<String>,
    /// The sample IDs of the last window, whose samples may still be queued.
    last_ids: Vec<(u64, u32)>,
    events: Arc<Events>,
    /// Dropped after the window, so that a borrower who still waits finds the PMU free.
    loans: Loans,
}

impl Tracer {
    pub fn new(sampling: &Sampling) -> Result<Self> {
        let required = sampling.trace == TraceMode::On;
        let mut tracer = Self {
            pmu: None,
            required,
            windows: sampling.windows.filter(|_| !required),
            snapshot_size: sampling.aux_sample_size as u32,
            open: None,
            next_change: None,
            explained: Vec::new(),
            last_ids: Vec::new(),
            events: Arc::default(),
            loans: Loans::new()?,
        };
        // Older cores cannot trace and record branches at once.
        if sampling.trace != TraceMode::Off && sampling.lbr.is_none() {
            match TracePmu::find() {
                Ok(pmu) => tracer.pmu = Some(pmu),
                Err(error) if required => return Err(error.context("--trace on")),
                Err(error) => tracer.explain(&error),
            }
        }
        Ok(tracer)
    }

    /// Opens the first window.
    pub fn start(&mut self, program: &mut Program, rings: &Rings) -> Result<()> {
        self.events = Arc::new(rings.events.clone());
        match self.pmu {
            Some(pmu) if self.required => self
                .open_window(pmu, program, rings)
                .context("--trace on")?,
            Some(_) => self.change(program, rings),
            None => {}
        }
        Ok(())
    }

    /// The bytes of trace in a sample, if there can be any.
    pub fn snapshot_size(&self) -> Option<u32> {
        self.pmu.map(|_| self.snapshot_size)
    }

    pub fn is_tracing(&self) -> bool {
        self.open.is_some()
    }

    /// The events of every record that can be in a ring or a queue.
    pub fn events(&self) -> Arc<Events> {
        Arc::clone(&self.events)
    }

    pub fn control(&self) -> Control {
        self.loans.control()
    }

    /// The descriptors that become readable when [`Self::attend`] is due.
    pub fn fds(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        std::iter::once(self.loans.as_fd())
    }

    /// When [`Self::attend`] is due at the latest.
    pub fn next_change(&self) -> Option<Instant> {
        self.next_change
    }

    /// Does what is due. It is called whenever the thread wakes.
    pub fn attend(&mut self, program: &mut Program, rings: &Rings) {
        let was_lent = self.loans.is_lent();
        let borrowers = self.loans.receive();
        if self.loans.is_lent() {
            self.close_window(program, rings);
            self.next_change = None;
        } else if was_lent || self.next_change.is_some_and(|due| due <= Instant::now()) {
            self.change(program, rings);
        }
        drop(borrowers);
    }

    /// Closes the window that is open, or else tries to open one.
    fn change(&mut self, program: &mut Program, rings: &Rings) {
        let wait = if self.open.is_some() {
            self.close_window(program, rings);
            self.windows.map(|windows| windows.period - windows.length)
        } else if let Some(Err(error)) = self.pmu.map(|pmu| self.open_window(pmu, program, rings)) {
            self.close_window(program, rings);
            self.explain(&error);
            Some(self.windows.map_or(RETRY, |windows| windows.period))
        } else {
            self.windows.map(|windows| windows.length)
        };
        self.next_change = wait.and_then(|wait| Instant::now().checked_add(wait));
    }

    /// Picks up a new conversion of the TSC, which the kernel makes after a suspend.
    pub fn refresh_clock(&mut self) {
        let clock = self
            .open
            .as_ref()
            .and_then(|window| window.groups.first()?.clock().ok());
        if clock.is_some() && clock != self.events.clock {
            Arc::make_mut(&mut self.events).clock = clock;
        }
    }

    fn open_window(&mut self, pmu: TracePmu, program: &mut Program, rings: &Rings) -> Result<()> {
        let format = rings.format.with_trace(self.snapshot_size);
        let groups = rings
            .cpus
            .iter()
            .map(|cpu| TraceGroup::open(pmu, cpu, &format));
        let groups = groups.collect::<Result<Vec<_>>>()?;
        let ids = rings
            .cpus
            .iter()
            .zip(&groups)
            .map(|(cpu, group)| Ok((group.member.id()?, cpu.number)));
        let ids = ids.collect::<Result<Vec<_>>>()?;

        let mut events = rings.events.clone();
        events.clock = groups.first().map(TraceGroup::clock).transpose()?;
        let traced = events.add(format.event());
        for &(id, cpu) in self.last_ids.iter().chain(&ids) {
            events.bind(id, traced);
            events.route(
                id,
                AuxQueue {
                    index: cpu,
                    cpu: Some(cpu),
                    tid: None,
                },
            );
        }
        (self.events, self.last_ids) = (Arc::new(events), ids);

        // Switches are watched before any trace exists, so none within it is missed.
        let window = self.open.insert(Window {
            groups,
            _switches: program.watch_switches()?,
        });
        for (cpu, group) in rings.cpus.iter().zip(&window.groups) {
            group.enable()?;
            program.trace_outputs.insert(cpu.number, &group.member)?;
        }
        Ok(())
    }

    fn close_window(&mut self, program: &mut Program, rings: &Rings) {
        if self.open.is_some() {
            rings
                .cpus
                .iter()
                .for_each(|cpu| program.trace_outputs.remove(cpu.number));
            self.open = None;
        }
    }

    fn explain(&mut self, error: &anyhow::Error) {
        let reason = format!("{error:#}");
        if !self.explained.contains(&reason) {
            log::info!("sampling without hardware trace: {reason}");
            self.explained.push(reason);
        }
    }
}
