//! Opens and closes the trace events, as `--trace` says.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use aya::programs::raw_trace_point::RawTracePointLink;

use super::program::Program;
use super::rings::Rings;
use super::trace_control::{Control, Loans};
use super::trace_copies::Copier;
use super::trace_group::TraceGroup;
use super::{Sampling, TraceMode, TracePmu, TraceWindows};
use crate::record::{AuxQueue, Events, TraceCopy};

/// How long continuous `auto` tracing waits before it tries a busy PMU again.
const RETRY: Duration = Duration::from_secs(1);

/// The trace events of all CPUs: groups for Intel PT, or a copier for CoreSight.
struct Window {
    groups: Vec<TraceGroup>,
    copier: Option<Copier>,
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
    copies: Vec<TraceCopy>,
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
            copies: Vec::new(),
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
        if self.required {
            self.open_window(program, rings).context("--trace on")?;
        } else {
            self.change(program, rings);
        }
        Ok(())
    }

    /// The bytes of trace in a sample, if there can be trace. CoreSight's is not in samples.
    pub fn snapshot_size(&self) -> Option<u32> {
        let pmu = self.pmu.as_ref()?;
        Some(self.snapshot_size * u32::from(!pmu.is_coresight()))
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
        let buffers = self.copier().into_iter().flat_map(Copier::fds);
        buffers.chain([self.loans.as_fd()])
    }

    /// When [`Self::attend`] is due at the latest.
    pub fn next_change(&self) -> Option<Instant> {
        let copier = self.copier().and_then(Copier::next_change);
        copier.into_iter().chain(self.next_change).min()
    }

    /// Does what is due. It is called whenever the thread wakes.
    pub fn attend(&mut self, program: &mut Program, rings: &Rings) {
        self.copy(program, rings, Copier::attend);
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

    /// Copies all the CoreSight trace that `cpu` has. It comes before [`Self::attend`], whose
    /// snapshot would leave it none.
    pub fn snapshot_now(&mut self, cpu: u32, program: &mut Program, rings: &Rings) {
        self.copy(program, rings, |copier, program, copies| {
            copier.snapshot_now(cpu, program, copies)
        });
    }

    /// The copies since the last call, or `None` if there can never be any.
    pub fn take_copies(&mut self) -> Option<Vec<TraceCopy>> {
        let may_copy = self.pmu.as_ref().is_some_and(TracePmu::is_coresight);
        may_copy.then(|| std::mem::take(&mut self.copies))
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

    fn copier(&self) -> Option<&Copier> {
        self.open.as_ref()?.copier.as_ref()
    }

    fn copy(
        &mut self,
        program: &mut Program,
        rings: &Rings,
        copy: impl FnOnce(&mut Copier, &Program, &mut Vec<TraceCopy>) -> Result<()>,
    ) {
        if let Some(copier) = self.open.as_mut().and_then(|window| window.copier.as_mut())
            && let Err(error) = copy(copier, program, &mut self.copies)
        {
            self.fail(&error, program, rings);
        }
    }

    /// Closes the window that is open, or else tries to open one.
    fn change(&mut self, program: &mut Program, rings: &Rings) {
        if self.open.is_some() {
            self.close_window(program, rings);
            self.change_after(self.windows.map(|it| it.period - it.length));
        } else if let Err(error) = self.open_window(program, rings) {
            self.fail(&error, program, rings);
        } else if self.open.is_some() {
            self.change_after(self.windows.map(|windows| windows.length));
        }
    }

    fn fail(&mut self, error: &anyhow::Error, program: &mut Program, rings: &Rings) {
        self.close_window(program, rings);
        self.explain(error);
        self.change_after(Some(self.windows.map_or(RETRY, |windows| windows.period)));
    }

    fn change_after(&mut self, wait: Option<Duration>) {
        self.next_change = wait.and_then(|wait| Instant::now().checked_add(wait));
    }

    /// Does nothing without a PMU.
    fn open_window(&mut self, program: &mut Program, rings: &Rings) -> Result<()> {
        let Some((pmu, size)) = self.pmu.as_ref().zip(self.snapshot_size()) else {
            return Ok(());
        };
        let format = rings.format.with_trace(size);
        let copier = (pmu.is_coresight())
            .then(|| Copier::open(pmu, rings, self.snapshot_size as usize))
            .transpose()?;
        let groups = rings.cpus.iter().filter(|_| copier.is_none());
        let groups = groups.map(|cpu| TraceGroup::open(pmu, cpu, &format));
        let window = self.open.insert(Window {
            groups: groups.collect::<Result<_>>()?,
            copier,
            // Switches are watched before any trace exists, so none within it is missed.
            _switches: program.watch_switches()?,
        });
        window.groups.iter().try_for_each(TraceGroup::enable)?;
        window
            .copier
            .iter_mut()
            .try_for_each(|copier| copier.start(program))?;

        let members = rings.cpus.iter().zip(&window.groups);
        let outputs: Vec<_> = members
            .map(|(cpu, group)| (cpu.number, &group.member))
            .chain(window.copier.iter().flat_map(Copier::outputs))
            .collect();
        let ids = outputs.iter().map(|&(cpu, event)| Ok((event.id()?, cpu)));
        let ids = ids.collect::<Result<Vec<_>>>()?;
        let mut events = rings.events.clone();
        events.clock = window.groups.first().map(TraceGroup::clock).transpose()?;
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
        let mut outputs = outputs.into_iter();
        outputs.try_for_each(|(cpu, event)| program.trace_outputs.insert(cpu, event))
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
