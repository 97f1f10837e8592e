//! `summary`: counts, as one JSON object.

use serde_json::{Map, Value, json};

use super::{About, breakdown};
use crate::lbr::Stitch;
use crate::profile::{Profile, State, Taken};
use crate::runtime::Outcome;
use crate::trace::{Skip, TraceError};
use crate::unwind::TRUNCATIONS;

pub fn json(profile: &Profile, about: &About) -> Value {
    let (totals, trace) = (&profile.totals, &profile.totals.trace);
    let errors = TraceError::ALL.map(|cause| (cause.name().to_owned(), trace.errors(cause).into()));
    let skipped =
        Skip::ALL.map(|cause| (cause.name().to_owned(), trace.skipped_bytes(cause).into()));
    let unowned = ("unowned".to_owned(), totals.unowned_trace_bytes.into());
    let mut taken = Taken::default();
    profile.branches.values().for_each(|&edge| taken += edge);
    let mut summary = json!({
        "samples": totals.samples,
        "lost": totals.lost,
        "unwound_by_agent": totals.unwound_by_agent,
        "truncated_by_cause": Value::from_iter(TRUNCATIONS.iter().map(|(_, cause)| *cause).zip(totals.truncated)),
        "interpreted_by_outcome": Value::from_iter(Outcome::ALL.iter().map(|(_, outcome)| *outcome).zip(totals.interpreted)),
        "branch_entries": totals.branch_entries,
        "branch_entries_predicted": taken.predicted,
        "branch_entries_mispredicted": taken.mispredicted,
        "lbr_stacks": Value::from_iter(Stitch::ALL.iter().map(|(_, outcome)| *outcome).zip(totals.stitches)),
        "aux_samples": totals.aux_samples,
        "trace_bytes": totals.trace_bytes,
        "instructions": trace.instructions,
        "branches": trace.branches,
        "cut_calls": trace.cut_calls,
        "trace_errors": trace.total_errors(),
        "trace_errors_by_cause": Map::from_iter(errors),
        "trace_bytes_skipped": skipped.into_iter().chain([unowned]).collect::<Map<_, _>>(),
    });
    if let Some(spe) = super::operations::json(profile) {
        summary["spe"] = spe;
    }
    if profile.measure().is_none_or(|measure| measure.counts_time) {
        let times = State::ALL
            .map(State::name)
            .into_iter()
            .zip(breakdown::by_state(profile));
        summary["nanoseconds_by_state"] = times.collect();
    }
    if !profile.timeline.slow.is_empty() {
        summary["slow_calls"] = breakdown::calls_json(profile);
    }
    about
        .counts
        .iter()
        .for_each(|(name, count)| summary[name] = count.clone());
    summary
}
