//! CPU by workload over time.

use std::cmp::Reverse;
use std::sync::Arc;

use foldhash::HashMap;
use serde::Serialize;

use super::plan::Plan;
use super::usage::Usage;
use super::{Millis, Period};

const MAX_STEPS: Millis = 360;
/// Round steps, in seconds. A longer one is a multiple of the last.
const STEPS: [Millis; 11] = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900];
/// From this step on, a sum of windows is fine enough.
const COARSE: Millis = 120_000;
const SERIES: usize = 9;

/// Steps of equal length, from `start` on.
#[derive(Debug, Serialize)]
pub struct Chart {
    pub start: Millis,
    pub step: Millis,
    /// What is counted per second, unless it is seconds of CPU time.
    pub event: Option<Arc<str>>,
    /// The rate of all workloads in each step, where the agent was watching.
    pub total: Vec<Option<f32>>,
    /// The same of the busiest.
    pub workloads: Vec<(Arc<str>, Vec<f32>)>,
}

impl Chart {
    pub fn new(plan: &Plan, range: Period) -> Self {
        let least = range.length() / MAX_STEPS + 1;
        let mut steps = STEPS.into_iter().map(|seconds| seconds * 1000);
        let step = steps.find(|&step| step >= least);
        let step = step.unwrap_or((least / 900_000 + 1) * 900_000);
        let start = range.start - range.start % step;
        let count = ((range.end - start + step - 1) / step) as usize;
        // The steps that `period` touches, and for how long.
        let overlaps = |period: Period| {
            let period = period.within(range);
            let first = (period.start - start) / step;
            let steps = (first..).map(move |at| {
                let (start, end) = (start + at * step, start + (at + 1) * step);
                (at as usize, period.within(Period { start, end }).length())
            });
            steps.take_while(|&(_, length)| length != 0)
        };

        let pieces = pieces(plan, step >= COARSE);
        let latest = pieces.iter().rev().find(|(_, usage)| usage.total != 0);
        let event = latest.and_then(|(_, usage)| usage.event.clone());
        let pieces = (pieces.iter()).filter(|(_, usage)| usage.total == 0 || usage.event == event);
        let mut totals = HashMap::<&Arc<str>, u64>::default();
        for (name, period) in pieces.clone().flat_map(|(_, usage)| &usage.workloads) {
            let total = totals.entry(name).or_default();
            *total = total.saturating_add(*period);
        }
        let mut busiest = Vec::from_iter(totals);
        busiest.sort_unstable_by_key(|&(name, total)| (Reverse(total), name));
        busiest.truncate(SERIES);

        let mut watched = vec![0; count];
        // Those of the busiest, then that of all.
        let mut sums = vec![vec![0.0; count]; busiest.len() + 1];
        for (periods, usage) in pieces {
            let of = |(name, _): &(&Arc<str>, u64)| {
                let found = usage.workloads.iter().find(|(other, _)| other == *name);
                found.map_or(0, |&(_, period)| period)
            };
            let amounts = Vec::from_iter(busiest.iter().map(of).chain([usage.total]));
            let whole: Millis = periods.iter().map(|period| period.length()).sum();
            for (at, length) in periods.iter().flat_map(|&period| overlaps(period)) {
                watched[at] += length;
                for (sums, &amount) in sums.iter_mut().zip(&amounts) {
                    sums[at] += amount as f64 * length as f64 / whole as f64;
                }
            }
        }
        let per_second = if event.is_some() { 1e3 } else { 1e-6 };
        let mut rates = sums.into_iter().map(|sums| {
            let rate = |(sum, &time): (f64, &Millis)| {
                (time != 0).then(|| (sum * per_second / time as f64) as f32)
            };
            sums.into_iter().zip(&watched).map(rate)
        });
        let workloads = busiest.iter().zip(&mut rates).map(|((name, _), rates)| {
            let rates = rates.map(Option::unwrap_or_default);
            (Arc::clone(name), rates.collect())
        });
        Self {
            start,
            step,
            workloads: workloads.collect(),
            total: rates.flatten().collect(),
            event,
        }
    }
}

/// What was used, and the times that it is spread over. A file that cannot be read is a gap.
fn pieces(plan: &Plan, is_coarse: bool) -> Vec<(Vec<Period>, Usage)> {
    let read = |path| Usage::read(&plan.state_dir.join(path));
    let mut pieces = Vec::new();
    for part in &plan.parts {
        let (idle, sampled): (Vec<_>, Vec<_>) = part.windows.iter().partition(|at| at.is_idle);
        let periods = |windows: &[&super::layout::Window]| {
            windows.iter().map(|window| window.period).collect()
        };
        pieces.push((periods(&idle), Usage::default()));
        match (part.sum.filter(|_| is_coarse)).and_then(|sum| read(sum.path())) {
            Some(usage) => pieces.push((periods(&sampled), usage)),
            None => pieces.extend(
                (sampled.iter()).filter_map(|at| Some((vec![at.period], read(at.path())?))),
            ),
        }
    }
    let slices = plan.slices.iter();
    pieces.extend(slices.map(|at| (vec![at.period], Usage::of(&at.slice.profile))));
    pieces
}
