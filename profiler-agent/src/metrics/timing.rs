//! The metrics of triggers, and of time off the CPU.

use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use profiler_ebpf::trigger::{BUCKETS, FIRST_BUCKET_NS};
use prometheus::proto::{Bucket, Histogram, LabelPair, Metric, MetricFamily, MetricType};
use prometheus::{CounterVec, IntGaugeVec, Opts, Registry};

use super::top::Top;
use super::{label, raise};
use crate::capture::{Sampling, Status, TriggerStatus};
use crate::profile::{Profile, State};

/// A histogram also has a sum and a count.
const TRIGGER_SERIES: usize = BUCKETS + 2 + 7;
const LOSS_SERIES: usize = 2;

pub struct Timing {
    triggers: Vec<(Arc<str>, TriggerStatus)>,
    captures: CounterVec,
    skipped: CounterVec,
    hits: CounterVec,
    disarmed: CounterVec,
    armed: IntGaugeVec,
    lost: CounterVec,
    waits: Option<Top<1>>,
}

impl Timing {
    /// The series that are not ranked.
    pub fn series(sampling: &Sampling) -> usize {
        sampling.triggers.len() * TRIGGER_SERIES + LOSS_SERIES * usize::from(sampling.times_waits())
    }

    /// Waits are ranked within `for_waits` series.
    pub fn new(
        sampling: &Sampling,
        for_waits: usize,
        registry: &Registry,
        family: impl Fn(&str, &str, &[&str]) -> Result<CounterVec>,
    ) -> Result<Self> {
        let help = "1 while a trigger can fire.";
        let armed = IntGaugeVec::new(Opts::new("profiler_trigger_armed", help), &["trigger"])?;
        registry.register(Box::new(armed.clone()))?;
        let waits = family(
            "off_cpu_seconds_total",
            "Time that threads of the scope waited.",
            &["workload", "state", "reason"],
        )?;
        let rules = sampling.triggers.iter();
        let mut timing = Self {
            triggers: rules
                .map(|rule| (label(&rule.name().into()), TriggerStatus::default()))
                .collect(),
            captures: family(
                "trigger_captures_total",
                "Slow calls that were captured.",
                &["trigger"],
            )?,
            skipped: family(
                "trigger_captures_skipped_total",
                "Slow calls that were not captured.",
                &["trigger", "cause"],
            )?,
            hits: family(
                "trigger_hits_total",
                "Hits of a trigger's probes, which count against its budget.",
                &["trigger"],
            )?,
            disarmed: family(
                "trigger_disarmed_total",
                "Times that a trigger went over its budget.",
                &["trigger"],
            )?,
            lost: family(
                "wait_records_lost_total",
                "Waits, and records of probed calls, that were lost.",
                &["cause"],
            )?,
            waits: sampling.off_cpu.then(|| Top::new([waits], 3, for_waits)),
            armed,
        };
        timing.update(&Profile::default(), &Status::default(), &[], Instant::now());
        Ok(timing)
    }

    /// `workloads` has the label of each owner.
    pub fn update(
        &mut self,
        profile: &Profile,
        status: &Status,
        workloads: &[Arc<str>],
        now: Instant,
    ) {
        for ((name, last), &status) in self.triggers.iter_mut().zip(&status.triggers) {
            *last = status;
            let (name, tally) = (&**name, &status.tally);
            raise(&self.captures.with_label_values(&[name]), tally.captured);
            raise(
                &self.skipped.with_label_values(&[name, "rate_limit"]),
                tally.rate_limited,
            );
            raise(
                &self.skipped.with_label_values(&[name, "no_room"]),
                tally.no_room,
            );
            raise(
                &self.skipped.with_label_values(&[name, "nested"]),
                tally.nested,
            );
            raise(&self.hits.with_label_values(&[name]), tally.hits);
            raise(&self.disarmed.with_label_values(&[name]), status.disarmed);
            self.armed
                .with_label_values(&[name])
                .set(status.is_armed.into());
        }
        raise(
            &self.lost.with_label_values(&["ring_full"]),
            status.counts.marks_lost,
        );
        raise(
            &self.lost.with_label_values(&["too_many_threads"]),
            status.counts.waits_untracked,
        );
        if let Some(waits) = &mut self.waits {
            let stacks = profile
                .stacks
                .iter()
                .filter(|(stack, _)| stack.state != State::Running);
            let amounts = stacks.map(|(stack, weight)| {
                let labels = vec![
                    workloads[stack.owner as usize].clone(),
                    stack.state.name().into(),
                    profile.reason(stack).into(),
                ];
                (labels, [weight.period as f64 / 1e9])
            });
            waits.update(amounts, now);
        }
    }

    /// The histograms, which eBPF keeps.
    pub fn add_to(&self, families: &mut Vec<MetricFamily>) {
        let mut family = MetricFamily::default();
        family.set_name("profiler_trigger_duration_seconds".into());
        family.set_help("The calls that a trigger has timed, slow or not.".into());
        family.set_field_type(MetricType::HISTOGRAM);
        family.set_metric(
            self.triggers
                .iter()
                .map(|(name, status)| histogram(name, status))
                .collect(),
        );
        families.extend((!self.triggers.is_empty()).then_some(family));
    }
}

fn histogram(name: &str, status: &TriggerStatus) -> Metric {
    let counts = &status.tally.buckets;
    let bucket = |index: usize| {
        let mut bucket = Bucket::default();
        bucket.set_upper_bound((FIRST_BUCKET_NS << index) as f64 / 1e9);
        bucket.set_cumulative_count(counts[..=index].iter().sum());
        bucket
    };
    let mut histogram = Histogram::default();
    histogram.set_bucket((0..BUCKETS - 1).map(bucket).collect());
    histogram.set_sample_count(counts.iter().sum());
    histogram.set_sample_sum(status.tally.total_ns as f64 / 1e9);
    let mut label = LabelPair::default();
    label.set_name("trigger".into());
    label.set_value(name.into());
    let mut metric = Metric::from_label(vec![label]);
    metric.set_histogram(histogram);
    metric
}
