//! The metrics about the agent itself, whose series are always there.

use anyhow::Result;
use prometheus::{Counter, CounterVec, IntGauge, Registry};

use super::raise;
use crate::capture::Status;
use crate::profile::Totals;
use crate::runtime::Outcome;
use crate::trace::{Skip, TraceError};
use crate::unwind::TRUNCATIONS;

pub struct Health {
    seen: Counter,
    kept: Counter,
    filtered: CounterVec,
    lost: CounterVec,
    unwound: CounterVec,
    truncated: CounterVec,
    interpreted: CounterVec,
    sideband_lost: Counter,
    tasks_untracked: Counter,
    snapshots: Counter,
    snapshots_dropped: Counter,
    cut_calls: Counter,
    errors: CounterVec,
    skipped: CounterVec,
    tracing: IntGauge,
}

impl Health {
    /// The number of series.
    pub const SERIES: usize = 10
        + 8
        + 5
        + TRUNCATIONS.len()
        + Outcome::ALL.len()
        + TraceError::ALL.len()
        + Skip::ALL.len();

    pub fn new(
        registry: &Registry,
        family: impl Fn(&str, &str, &[&str]) -> Result<CounterVec>,
    ) -> Result<Self> {
        let single = |name, help| {
            family(name, help, &[]).map(|family| family.with_label_values::<&str>(&[]))
        };
        let by_cause = |name, help| family(name, help, &["cause"]);
        let tracing = IntGauge::new("profiler_tracing", "1 while the agent holds the trace PMU.")?;
        registry.register(Box::new(tracing.clone()))?;
        let mut health = Self {
            seen: single(
                "samples_seen_total",
                "Overflows of the sampling clock: kept, filtered or lost.",
            )?,
            kept: single(
                "samples_kept_total",
                "Samples that are in the other metrics.",
            )?,
            filtered: by_cause(
                "samples_filtered_total",
                "Samples that the eBPF filter rejected.",
            )?,
            lost: by_cause("samples_lost_total", "Samples that were lost.")?,
            unwound: family(
                "stacks_unwound_total",
                "Samples by where their unwinding ended: in the kernel or the agent.",
                &["by"],
            )?,
            truncated: by_cause(
                "stacks_truncated_total",
                "Samples whose stack does not reach its root.",
            )?,
            interpreted: family(
                "stacks_interpreted_total",
                "Samples in Python code: named, or why they have only native frames.",
                &["outcome"],
            )?,
            sideband_lost: single(
                "process_records_lost_total",
                "Lost mmap, exec, fork and exit records.",
            )?,
            tasks_untracked: single(
                "tasks_untracked_total",
                "New tasks that left the scope because its table was full.",
            )?,
            snapshots: single(
                "trace_snapshots_total",
                "Samples that carried hardware trace.",
            )?,
            snapshots_dropped: single(
                "trace_snapshots_dropped_total",
                "Trace snapshots for which the ring had no room.",
            )?,
            cut_calls: single(
                "trace_cut_calls_total",
                "Calls that began before a snapshot or ended after it.",
            )?,
            errors: by_cause(
                "trace_errors_total",
                "Times that the trace decoder lost track of the program.",
            )?,
            skipped: by_cause(
                "trace_skipped_bytes_total",
                "Bytes of trace that were not decoded.",
            )?,
            tracing,
        };
        health.update(&Totals::default(), &Status::default());
        Ok(health)
    }

    /// `totals` are those since the last update, and `status` has those since the start.
    pub fn update(&mut self, totals: &Totals, status: &Status) {
        let counts = &status.counts;
        raise(&self.seen, counts.seen());
        raise(&self.kept, counts.kept);
        raise(&self.sideband_lost, counts.sideband_lost);
        raise(&self.tasks_untracked, counts.tasks_untracked);
        raise(&self.snapshots_dropped, counts.snapshots_dropped);
        for (family, causes) in [
            (&self.filtered, &counts.filtered()[..]),
            (&self.lost, &counts.lost()[..]),
        ] {
            causes
                .iter()
                .for_each(|&(cause, total)| raise(&family.with_label_values(&[cause]), total));
        }
        self.tracing.set(status.tracing.into());

        for (by, count) in [
            ("kernel", totals.samples - totals.unwound_by_agent),
            ("agent", totals.unwound_by_agent),
        ] {
            self.unwound.with_label_values(&[by]).inc_by(count as f64);
        }
        for ((_, cause), count) in TRUNCATIONS.iter().zip(totals.truncated) {
            self.truncated
                .with_label_values(&[cause])
                .inc_by(count as f64);
        }
        for ((_, outcome), count) in Outcome::ALL.iter().zip(totals.interpreted) {
            self.interpreted
                .with_label_values(&[outcome])
                .inc_by(count as f64);
        }
        self.snapshots.inc_by(totals.aux_samples as f64);
        self.cut_calls.inc_by(totals.trace.cut_calls as f64);
        for cause in TraceError::ALL {
            self.errors
                .with_label_values(&[cause.name()])
                .inc_by(totals.trace.errors(cause) as f64);
        }
        for cause in Skip::ALL {
            self.skipped
                .with_label_values(&[cause.name()])
                .inc_by(totals.trace.skipped_bytes(cause) as f64);
        }
    }
}
