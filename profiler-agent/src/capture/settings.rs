//! How to sample.

use std::time::Duration;

use anyhow::{Result, ensure};

use super::{Lbr, SampledEvent};
use crate::probe::Rule;

/// When to take hardware-trace snapshots.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum TraceMode {
    /// Where the hardware is there and free
    Auto,
    /// All the time, or fail
    On,
    /// Never
    Off,
}

/// Where user stacks are unwound.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Unwinding {
    /// In the kernel where that is safe, and else in the agent
    Auto,
    /// In the kernel, or fail
    Kernel,
    /// In the agent, from a copy of each sample's stack
    Agent,
}

/// Tracing in short windows, which leaves the PMU to others in between.
#[derive(Clone, Copy, Debug)]
pub struct TraceWindows {
    /// How long each window is.
    pub length: Duration,
    /// The time from one window's start to the next.
    pub period: Duration,
}

/// The sampling flags.
#[derive(Clone, Debug)]
pub struct Sampling {
    /// What is sampled.
    pub event: SampledEvent,
    /// Where stacks are unwound.
    pub unwinding: Unwinding,
    /// Samples per second of CPU time.
    pub frequency: u32,
    /// When to trace.
    pub trace: TraceMode,
    /// How [`TraceMode::Auto`] traces. `None` is all the time.
    pub windows: Option<TraceWindows>,
    /// The bytes of trace in each sample.
    pub aux_sample_size: u64,
    /// The branch records in each sample.
    pub lbr: Option<Lbr>,
    /// Whether waits are timed too.
    pub off_cpu: bool,
    /// The calls to catch.
    pub triggers: Vec<Rule>,
    /// What the probes of one trigger may cost, in percent of one CPU.
    pub probe_budget: u32,
    /// How many calls one trigger may capture in a second.
    pub capture_rate: u32,
    /// Whether somebody waits for the result, so that a rule which fits nothing is an error.
    pub is_attended: bool,
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            event: SampledEvent::default(),
            unwinding: Unwinding::Auto,
            frequency: 97,
            trace: TraceMode::Auto,
            windows: None,
            aux_sample_size: 8 << 10,
            lbr: None,
            off_cpu: false,
            triggers: Vec::new(),
            probe_budget: 5,
            capture_rate: 1,
            is_attended: false,
        }
    }
}

impl Sampling {
    const MAX_FREQUENCY: u32 = 20_000;
    /// A record holds 64 KiB, and the annotation needs room too.
    const MAX_AUX_SAMPLE_SIZE: u64 = 60 << 10;
    const MIN_AUX_SAMPLE_SIZE: u64 = 1 << 10;

    /// The nanoseconds between samples.
    pub fn period_ns(&self) -> u64 {
        1_000_000_000 / u64::from(self.frequency)
    }

    /// The rate of samples inside probed calls: eight for a call that just crosses its threshold.
    pub fn fast_frequency(&self) -> u32 {
        let shortest = self.triggers.iter().map(|rule| rule.threshold).min();
        let wanted = 8.0 / shortest.unwrap_or(Duration::MAX).as_secs_f64();
        (wanted as u32).clamp(500, 5000)
    }

    /// Whether the scheduler is followed, for `--off-cpu` or for triggers.
    pub fn times_waits(&self) -> bool {
        self.off_cpu || !self.triggers.is_empty()
    }

    /// Under SPE the sampler only vouches for tasks, which takes neither their stacks nor trace.
    pub(super) fn in_effect(&self) -> Self {
        let mut sampling = self.clone();
        if self.event.spe.is_some() {
            (sampling.unwinding, sampling.trace) = (Unwinding::Agent, TraceMode::Off);
        }
        sampling
    }

    pub(super) fn check(&self) -> Result<()> {
        super::timing::check(self)?;
        let Self {
            frequency,
            aux_sample_size: size,
            ..
        } = *self;
        let (most, least, fastest) = (
            Self::MAX_AUX_SAMPLE_SIZE,
            Self::MIN_AUX_SAMPLE_SIZE,
            Self::MAX_FREQUENCY,
        );
        ensure!(
            (1..=fastest).contains(&frequency),
            "--frequency {frequency} is outside of 1 to {fastest} Hz"
        );
        ensure!(
            size <= most,
            "--aux-sample-size {size} is too large: a sample holds at most {most} bytes (60 KiB) of trace"
        );
        ensure!(
            size >= least,
            "--aux-sample-size {size} is too small: with less than {least} bytes, few samples could be decoded"
        );
        ensure!(
            self.event.spe.is_none()
                || self.lbr.is_none() && self.trace != TraceMode::On && !self.times_waits(),
            "--event spe cannot be used with --lbr, --off-cpu, triggers or hardware trace"
        );
        if self.lbr.is_some() {
            ensure!(
                !self.event.is_software(),
                "--lbr needs a hardware event, and {} is none: leave --event out to sample cycles",
                self.event.name
            );
            ensure!(
                self.trace != TraceMode::On,
                "--lbr cannot be used with hardware trace, which --trace on and --format branches ask for"
            );
        }
        if let Some(TraceWindows { length, period }) = self.windows {
            ensure!(
                !length.is_zero(),
                "--trace-window must be longer than zero; --trace off turns tracing off"
            );
            ensure!(
                length < period,
                "--trace-window must be shorter than --trace-period; --trace on traces all the time"
            );
        }
        Ok(())
    }
}
