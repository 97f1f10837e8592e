//! Prometheus metrics, within a fixed number of series. `docs/metrics.md` lists them.

mod durations;
mod exposition;
mod health;
mod lbr;
mod scrapers;
mod spe;
mod timing;
mod top;
mod workloads;

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Result, ensure};
use foldhash::HashMap;
use prometheus::{Counter, CounterVec, Opts, Registry};

use crate::capture::{Lbr, Sampling, Status};
use crate::profile::{Profile, Stack, State, Weight};
use durations::Durations;
use exposition::Exposition;
use health::Health;
use lbr::LbrMetrics;
use spe::SpeMetrics;
use timing::Timing;
use top::Top;

/// Longer names are cut in labels.
const MAX_LABEL_CHARS: usize = 200;
/// The series that rankings need at least.
const MIN_RANKED_SERIES: usize = 40;

/// Every metric of an agent.
pub struct Metrics {
    registry: Registry,
    health: Health,
    workloads: Top<1>,
    functions: Top<1>,
    traced: Option<(Top<1>, Top<2>)>,
    lbr: Option<LbrMetrics>,
    durations: Option<Durations>,
    timing: Option<Timing>,
    spe: Option<SpeMetrics>,
    watched_totals: CounterVec,
    watched: Vec<String>,
    /// How much of a sample's period makes one unit of its metrics.
    periods_per_unit: f64,
    exposition: Exposition,
}

impl Metrics {
    /// Fails unless there is room for `watched` within `max_series`.
    pub fn check(max_series: usize, watched: &[String]) -> Result<()> {
        let needed = Self::least(watched);
        ensure!(
            max_series >= needed,
            "--max-series {max_series} is too few: with {} watched functions, the least is {needed}",
            watched.len()
        );
        Ok(())
    }

    fn least(watched: &[String]) -> usize {
        Health::SERIES + Exposition::SERIES + watched.len() + MIN_RANKED_SERIES
    }

    /// Shares out `max_series`. Trace gets a part only if the agent `may_trace`.
    pub fn new(
        max_series: usize,
        watched: &[String],
        sampling: &Sampling,
        may_trace: bool,
    ) -> Result<Self> {
        Self::check(max_series, watched)?;
        let (registry, event) = (Registry::new(), &sampling.event);
        let family = |name: &str, help: &str, labels: &[&str]| -> Result<CounterVec> {
            let family = CounterVec::new(Opts::new(name, help).namespace("profiler"), labels)?;
            registry.register(Box::new(family.clone()))?;
            Ok(family)
        };
        let (by_workload, by_function) = (&["workload"], &["workload", "function"]);
        let least = Self::least(watched) + Timing::series(sampling);
        ensure!(
            max_series >= least,
            "--max-series {max_series} is too few: with these triggers and waits, the least is {least}"
        );
        let for_durations = Durations::room(max_series, least, watched, may_trace)?;
        let ranked = max_series - least + MIN_RANKED_SERIES - for_durations;
        let for_waits = if sampling.off_cpu { ranked / 4 } else { 0 };
        let ranked = ranked - for_waits;
        let share = |percent: usize| ranked * percent / 100;

        // Other events than the clock say nothing of time, so they get names of their own.
        let (unit, what) = if event.counts_time() {
            ("cpu_seconds", "CPU time".to_owned())
        } else {
            ("events", format!("Events of the kind {}", event.name))
        };
        let workloads = family(
            &format!("{unit}_total"),
            &format!("{what} of the scope, estimated from samples."),
            by_workload,
        )?;
        let functions = family(
            &format!("function_{unit}_total"),
            &format!("{what} in the hottest functions, without their callees."),
            by_function,
        )?;
        let traced = || -> Result<_> {
            let seconds = family(
                "trace_seconds_total",
                "CPU time that decoded trace covers.",
                by_workload,
            )?;
            let instructions = family(
                "trace_instructions_total",
                "Instructions of a function in decoded trace.",
                by_function,
            )?;
            let calls = family(
                "trace_calls_total",
                "Calls to a function in decoded trace.",
                by_function,
            )?;
            Ok((
                Top::new([seconds], 1, share(10)),
                Top::new([instructions, calls], 2, share(35)),
            ))
        };
        let watched_totals = family(
            &format!("watched_function_{unit}_total"),
            &format!("{what} in a watched function and its callees."),
            &["function"],
        )?;
        let mut watched = watched.to_vec();
        watched.sort_unstable();
        watched.dedup();
        watched
            .iter()
            .for_each(|function| _ = watched_totals.with_label_values(&[function]));
        // Branch records take the place of trace.
        let lbr = sampling
            .lbr
            .map(|mode| LbrMetrics::new(mode, share(45), family));
        let spe = event
            .spe
            .as_ref()
            .map(|_| SpeMetrics::new(share(70), family));
        let for_functions = match sampling.lbr {
            None if spe.is_some() => share(15),
            Some(Lbr::CallStack) => share(85) - LbrMetrics::CALL_STACK_SERIES,
            None if !may_trace => share(85),
            _ => share(40),
        };
        Ok(Self {
            lbr: lbr.transpose()?,
            spe: spe.transpose()?,
            workloads: Top::new([workloads], 1, share(15)),
            functions: Top::new([functions], 2, for_functions),
            traced: may_trace.then(traced).transpose()?,
            durations: (for_durations > 0)
                .then(|| Durations::new(&watched, &registry, family))
                .transpose()?,
            timing: sampling
                .times_waits()
                .then(|| Timing::new(sampling, for_waits, &registry, family))
                .transpose()?,
            health: Health::new(&registry, family)?,
            watched_totals,
            watched,
            periods_per_unit: if event.counts_time() { 1e9 } else { 1.0 },
            registry,
            exposition: Exposition::new(max_series),
        })
    }

    /// Adds what happened since the last update.
    pub fn update(&mut self, profile: &Profile, status: &Status, now: Instant) {
        let workloads: Vec<_> = profile
            .owners
            .iter()
            .map(|owner| label(&owner.workload))
            .collect();
        let workload = |owner: u32| vec![workloads[owner as usize].clone()];
        let function = |owner: u32, function| {
            vec![
                workloads[owner as usize].clone(),
                label(profile.function(function).0),
            ]
        };
        let seconds = |nanoseconds: u64| [nanoseconds as f64 / 1e9];

        let stacks = || {
            running(profile)
                .map(|(stack, weight)| (stack, [weight.period as f64 / self.periods_per_unit]))
        };
        self.workloads.update(
            stacks().map(|(stack, time)| (workload(stack.owner), time)),
            now,
        );
        let leaves = stacks().filter_map(|(stack, time)| {
            Some((
                function(stack.owner, profile.functions_of(stack).next()?),
                time,
            ))
        });
        self.functions.update(leaves, now);
        if let Some((workloads, functions)) = &mut self.traced {
            workloads.update(
                profile
                    .traced_ns
                    .iter()
                    .map(|(&owner, &time)| (workload(owner), seconds(time))),
                now,
            );
            let traced = profile.traced.iter().map(|(&(owner, index), traced)| {
                (
                    function(owner, index),
                    [traced.instructions as f64, traced.calls as f64],
                )
            });
            functions.update(traced, now);
        }
        if let Some(lbr) = &mut self.lbr {
            lbr.update(profile, status, function, now);
        }
        self.exposition.labels.update(profile, now);
        if let Some(spe) = &mut self.spe {
            spe.update(profile, function, now);
        }
        self.update_watched(profile);
        if let Some(timing) = &mut self.timing {
            timing.update(profile, status, &workloads, now);
        }
        self.durations.iter().for_each(|it| it.update(profile));
        self.health.update(&profile.totals, status);
    }

    /// The text exposition format. A `scraper` is the address of a client that will work out rates.
    pub fn render(&mut self, scraper: Option<IpAddr>, now: Instant) -> Result<String> {
        self.exposition.render(self.gather(), scraper, now)
    }

    fn gather(&self) -> Vec<prometheus::proto::MetricFamily> {
        let mut families = self.registry.gather();
        self.timing.iter().for_each(|it| it.add_to(&mut families));
        families
    }

    fn update_watched(&mut self, profile: &Profile) {
        let position = |name: &str| {
            self.watched
                .binary_search_by(|watched| watched.as_str().cmp(name))
                .ok()
        };
        let functions = profile.functions.iter().enumerate();
        let watched: HashMap<_, _> = functions
            .filter_map(|(index, function)| Some((index as u32, position(&function.name)?)))
            .collect();
        for (stack, weight) in running(profile).filter(|_| !watched.is_empty()) {
            let mut found: Vec<_> = profile
                .functions_of(stack)
                .filter_map(|function| watched.get(&function))
                .collect();
            // A recursive function has the sample once.
            found.sort_unstable();
            found.dedup();
            for &position in found {
                self.watched_totals
                    .with_label_values(&[&self.watched[position]])
                    .inc_by(weight.period as f64 / self.periods_per_unit);
            }
        }
    }
}

/// The samples, without the waits.
fn running(profile: &Profile) -> impl Iterator<Item = (&Stack, &Weight)> {
    profile
        .stacks
        .iter()
        .filter(|(stack, _)| stack.state == State::Running)
}

/// Brings `counter` up to a total that is kept elsewhere.
fn raise(counter: &Counter, total: u64) {
    counter.inc_by((total as f64 - counter.get()).max(0.0));
}

fn label(name: &Arc<str>) -> Arc<str> {
    match name.char_indices().nth(MAX_LABEL_CHARS) {
        Some((end, _)) => format!("{}…", &name[..end]).into(),
        None if **name == *top::OTHER => "other (by name)".into(),
        None => Arc::clone(name),
    }
}

#[cfg(test)]
mod tests;
