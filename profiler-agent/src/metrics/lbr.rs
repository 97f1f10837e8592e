//! The metrics of `--lbr`.

use std::time::Instant;

use anyhow::Result;
use prometheus::{Counter, CounterVec};

use super::label;
use super::top::{Labels, Top};
use crate::capture::{Lbr, Status};
use crate::lbr::Stitch;
use crate::profile::Profile;

pub struct LbrMetrics {
    lost: Counter,
    mode: Mode,
}

enum Mode {
    Any(Box<(Top<3>, Top<1>)>),
    CallStack(CounterVec),
}

impl LbrMetrics {
    /// The series of `--lbr call-stack`.
    pub const CALL_STACK_SERIES: usize = 1 + Stitch::ALL.len();

    /// Hot branches get at most `series`.
    pub fn new(
        mode: Lbr,
        series: usize,
        family: impl Fn(&str, &str, &[&str]) -> Result<CounterVec>,
    ) -> Result<Self> {
        let by_function = |name, help| family(name, help, &["workload", "function"]);
        let mode = match mode {
            Lbr::Any => {
                let functions = [
                    by_function(
                        "lbr_branches_total",
                        "Taken branches of a function in samples.",
                    )?,
                    by_function("lbr_predicted_total", "Those marked as predicted.")?,
                    by_function("lbr_mispredicted_total", "Those marked as mispredicted.")?,
                ];
                let edges = family(
                    "lbr_edges_total",
                    "Taken branches from a function to a target function in samples.",
                    &["workload", "function", "target"],
                )?;
                let for_functions = series * 2 / 3;
                Mode::Any(Box::new((
                    Top::new(functions, 2, for_functions),
                    Top::new([edges], 3, series - for_functions - 1),
                )))
            }
            Lbr::CallStack => {
                let help = "Samples by how their LBR call stack was joined to earlier ones.";
                let stacks = family("lbr_stacks_total", help, &["outcome"])?;
                for (_, outcome) in Stitch::ALL {
                    stacks.with_label_values(&[outcome]);
                }
                Mode::CallStack(stacks)
            }
        };
        let lost = family(
            "lbr_lost_total",
            "Samples whose branch stack was lost.",
            &[],
        )?;
        Ok(Self {
            lost: lost.with_label_values::<&str>(&[]),
            mode,
        })
    }

    /// `labels` gives those of an owner and a function.
    pub fn update(
        &mut self,
        profile: &Profile,
        status: &Status,
        labels: impl Fn(u32, u32) -> Labels,
        now: Instant,
    ) {
        super::raise(&self.lost, status.counts.branch_stacks_lost);
        match &mut self.mode {
            Mode::Any(tops) => {
                let function = |frame: u32| profile.frames[frame as usize].function;
                let branches = profile.branches.iter().map(|(edge, taken)| {
                    let counts = [taken.count, taken.predicted, taken.mispredicted];
                    let from = labels(edge.owner, function(edge.from));
                    (from, counts.map(|count| count as f64), edge.to)
                });
                let functions = branches.clone().map(|(from, counts, _)| (from, counts));
                tops.0.update(functions, now);
                let edges = branches.map(|(mut labels, [count, ..], to)| {
                    labels.push(label(profile.function(function(to)).0));
                    (labels, [count])
                });
                tops.1.update(edges, now);
            }
            Mode::CallStack(stacks) => {
                for ((_, outcome), count) in Stitch::ALL.iter().zip(profile.totals.stitches) {
                    stacks.with_label_values(&[outcome]).inc_by(count as f64);
                }
            }
        }
    }
}
