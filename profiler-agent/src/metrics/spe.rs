//! The metrics of `--event spe`.

use std::time::Instant;

use anyhow::{Result, anyhow};
use prometheus::CounterVec;

use super::top::{Labels, Top};
use crate::profile::{Operations, Profile};
use crate::record::spe::Loss;

pub struct SpeMetrics {
    functions: Top<{ Operations::COUNTS.len() }>,
    left_out: CounterVec,
}

impl SpeMetrics {
    /// They get at most `series`.
    pub fn new(
        series: usize,
        family: impl Fn(&str, &str, &[&str]) -> Result<CounterVec>,
    ) -> Result<Self> {
        let families = Operations::COUNTS.iter().map(|(name, meaning)| {
            let help = format!("{meaning} in a function, estimated from SPE.");
            family(
                &format!("spe_{name}_total"),
                &help,
                &["workload", "function"],
            )
        });
        let families = families.collect::<Result<Vec<_>>>()?.try_into();
        let families = families.map_err(|_| anyhow!("a count of SPE has no metric"))?;
        let help = "SPE records, or stretches of them, that did not become samples.";
        let left_out = family("spe_left_out_total", help, &["cause"])?;
        for (_, cause) in Loss::ALL {
            left_out.with_label_values(&[cause]);
        }
        Ok(Self {
            functions: Top::new(families, 2, series - Loss::ALL.len()),
            left_out,
        })
    }

    /// `labels` gives those of an owner and a function.
    pub fn update(&mut self, profile: &Profile, labels: impl Fn(u32, u32) -> Labels, now: Instant) {
        let amounts = profile.operations.iter().filter_map(|(stack, operations)| {
            let labels = labels(stack.owner, profile.functions_of(stack).next()?);
            Some((labels, operations.estimates().map(|count| count as f64)))
        });
        self.functions.update(amounts, now);
        for (cause, count) in profile.totals.spe_losses.unwrap_or_default().by_cause() {
            self.left_out
                .with_label_values(&[cause])
                .inc_by(count as f64);
        }
    }
}
