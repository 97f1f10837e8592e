//! How long the calls of watched functions take, from hardware trace.

use anyhow::{Result, ensure};
use foldhash::HashMap;
use prometheus::{Counter, CounterVec, Histogram, HistogramOpts, HistogramVec, Registry};

use crate::profile::Profile;

/// In seconds. A snapshot seldom holds a longer call whole.
const BUCKETS: [f64; 9] = [1e-7, 3e-7, 1e-6, 3e-6, 1e-5, 3e-5, 1e-4, 3e-4, 1e-3];
/// Why a call's duration is not known.
const CAUSES: [&str; 4] = ["start", "end", "both", "untimed"];

struct Watched {
    durations: Histogram,
    /// For each of [`CAUSES`].
    cut: [Counter; CAUSES.len()],
    cut_seconds: Counter,
}

pub struct Durations(HashMap<String, Watched>);

impl Durations {
    /// The series of one function. A histogram also has an endless bucket, a sum and a count.
    const SERIES: usize = BUCKETS.len() + 3 + CAUSES.len() + 1;

    /// The series that it takes of `max_series`, where the other metrics need `others`.
    pub fn room(
        max_series: usize,
        others: usize,
        watched: &[String],
        may_trace: bool,
    ) -> Result<usize> {
        let series = watched.len() * Self::SERIES * usize::from(may_trace);
        ensure!(
            max_series >= others + series,
            "--max-series {max_series} is too few: with hardware trace each watched function has a histogram, so the least is {} (or give --trace off)",
            others + series
        );
        Ok(series)
    }

    pub fn new(
        watched: &[String],
        registry: &Registry,
        family: impl Fn(&str, &str, &[&str]) -> Result<CounterVec>,
    ) -> Result<Self> {
        let options = HistogramOpts::new(
            "profiler_watched_function_duration_seconds",
            "Calls of a watched function that decoded trace holds whole.",
        );
        let durations = HistogramVec::new(options.buckets(BUCKETS.into()), &["function"])?;
        registry.register(Box::new(durations.clone()))?;
        let cut = family(
            "watched_function_cut_calls_total",
            "Calls of a watched function of which decoded trace lacks an edge, or the time.",
            &["function", "cause"],
        )?;
        let cut_seconds = family(
            "watched_function_cut_seconds_total",
            "The time that decoded trace holds of a watched function's cut calls.",
            &["function"],
        )?;
        let series = |name: &String| Watched {
            durations: durations.with_label_values(&[name]),
            cut: CAUSES.map(|cause| cut.with_label_values(&[name.as_str(), cause])),
            cut_seconds: cut_seconds.with_label_values(&[name]),
        };
        let all = watched.iter().map(|name| (name.clone(), series(name)));
        Ok(Self(all.collect()))
    }

    pub fn update(&self, profile: &Profile) {
        for call in &profile.timeline.watched {
            let Some(watched) = self.0.get(&**profile.function(call.function).0) else {
                continue;
            };
            let seconds = (call.end - call.start) as f64 / 1e9;
            let cause = match (call.is_cut_at_start, call.is_cut_at_end) {
                _ if !call.is_timed => {
                    watched.cut[3].inc();
                    continue;
                }
                (false, false) => {
                    watched.durations.observe(seconds);
                    continue;
                }
                (true, false) => 0,
                (false, true) => 1,
                (true, true) => 2,
            };
            watched.cut[cause].inc();
            watched.cut_seconds.inc_by(seconds);
        }
    }
}
