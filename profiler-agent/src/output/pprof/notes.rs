//! What pprof has no field for, as JSON in a comment. pprof hides comments that start with `#`.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::lbr::Stitch;
use crate::output::About;
use crate::profile::{Measure, Profile, State, Totals};
use crate::record::spe::Loss;
use crate::trace::{Skip, TraceError};
use crate::unwind::TRUNCATIONS;

const PREFIX: &str = "#profiler-agent ";

/// Stored files hold this, so a field may be added and never changed.
#[derive(Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Notes {
    /// The sampled event, and whether it counts time.
    event: Option<(Arc<str>, bool)>,
    /// The same for the waits.
    wait_event: Option<(Arc<str>, bool)>,
    /// The IDs of the kernel's mappings.
    pub kernel: Vec<u64>,
    /// The totals that are not zero.
    totals: BTreeMap<String, u64>,
    /// [`About::counts`].
    pub counts: Map<String, Value>,
}

/// The event of the samples and branches, if there are any.
pub fn sampled(profile: &Profile) -> Option<&Measure> {
    let running = (profile.stacks.keys()).find(|stack| stack.state == State::Running);
    let edge = || Some(profile.branches.first()?.0.measure);
    let measure = running.map(|stack| stack.measure).or_else(edge)?;
    Some(&profile.measures[measure as usize])
}

impl Notes {
    pub fn new(profile: &Profile, about: &About, kernel: Vec<u64>) -> Self {
        let wait = (profile.stacks.keys()).find(|stack| stack.state != State::Running);
        let pair = |measure: &Measure| (measure.name.clone(), measure.counts_time);
        let (mut totals, trace) = (profile.totals, profile.totals.trace);
        let plain = counters(&mut totals).map(|(name, count)| (name, *count));
        let skipped = Skip::ALL.map(|cause| (skipped(cause), trace.skipped_bytes(cause)));
        let errors = TraceError::ALL.map(|cause| (error(cause), trace.errors(cause)));
        let spe = profile.totals.spe_losses.unwrap_or_default().by_cause();
        let spe = spe.map(|(cause, count)| (left_out(cause), count));
        let totals = plain.chain(skipped).chain(errors).chain(spe);
        Self {
            event: sampled(profile).map(pair),
            wait_event: wait.map(|stack| pair(&profile.measures[stack.measure as usize])),
            kernel,
            totals: totals.filter(|&(_, count)| count != 0).collect(),
            counts: about.counts.clone(),
        }
    }

    pub fn to_comment(&self) -> String {
        PREFIX.to_owned() + &serde_json::to_string(self).expect("its keys are strings")
    }

    pub fn from_comments<'a>(mut comments: impl Iterator<Item = &'a str>) -> Result<Self> {
        let json = comments.find_map(|comment| comment.strip_prefix(PREFIX));
        let json = json.context("profiler-agent did not write it")?;
        Ok(serde_json::from_str(json)?)
    }

    /// The events of samples and of waits.
    pub fn measures(&self) -> [Option<Measure>; 2] {
        [&self.event, &self.wait_event]
            .map(|event| (event.clone()).map(|(name, counts_time)| Measure { name, counts_time }))
    }

    pub fn totals(&self) -> Totals {
        let stored = |name: String| self.totals.get(&name).copied().unwrap_or(0);
        let mut totals = Totals::default();
        counters(&mut totals).for_each(|(name, count)| *count = stored(name));
        for cause in Skip::ALL {
            totals.trace.skip(cause, stored(skipped(cause)) as usize);
        }
        for cause in TraceError::ALL {
            totals.trace.add_errors(cause, stored(error(cause)));
        }
        for (loss, cause) in Loss::ALL {
            if let count @ 1.. = stored(left_out(cause)) {
                totals.spe_losses.get_or_insert_default()[loss] = count;
            }
        }
        totals
    }
}

fn left_out(cause: &str) -> String {
    format!("spe_left_out.{cause}")
}

fn skipped(cause: Skip) -> String {
    format!("trace_skipped.{}", cause.name())
}

fn error(cause: TraceError) -> String {
    format!("trace_errors.{}", cause.name())
}

fn counters(totals: &mut Totals) -> impl Iterator<Item = (String, &mut u64)> {
    let plain = [
        ("samples", &mut totals.samples),
        ("lost", &mut totals.lost),
        ("unwound_by_agent", &mut totals.unwound_by_agent),
        ("branch_entries", &mut totals.branch_entries),
        ("aux_samples", &mut totals.aux_samples),
        ("trace_bytes", &mut totals.trace_bytes),
        ("unowned_trace_bytes", &mut totals.unowned_trace_bytes),
        ("instructions", &mut totals.trace.instructions),
        ("branches", &mut totals.trace.branches),
        ("decoded_bytes", &mut totals.trace.decoded_bytes),
        ("cut_calls", &mut totals.trace.cut_calls),
    ];
    let truncated = (TRUNCATIONS.iter()).map(|(_, cause)| format!("truncated.{cause}"));
    let stitches = (Stitch::ALL.iter()).map(|(_, outcome)| format!("lbr_stacks.{outcome}"));
    (plain.into_iter())
        .map(|(name, count)| (name.to_owned(), count))
        .chain(truncated.zip(&mut totals.truncated))
        .chain(stitches.zip(&mut totals.stitches))
}
