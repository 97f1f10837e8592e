//! The record of reloads, in the log and in the metrics.

use anyhow::Result;
use log::Level;
use prometheus::{IntCounterVec, IntGauge, Opts, Registry};

use crate::logging::event;

pub struct Reloads {
    total: IntCounterVec,
    last_succeeded: IntGauge,
}

impl Reloads {
    pub fn new(registry: &Registry) -> Result<Self> {
        let about = Opts::new("profiler_config_reloads_total", "Reloads of the settings.");
        let total = IntCounterVec::new(about, &["outcome"])?;
        for outcome in ["applied", "refused"] {
            total.with_label_values(&[outcome]);
        }
        let last_succeeded = IntGauge::new(
            "profiler_config_last_reload_successful",
            "0 while the agent runs on older settings, because it refused the latest.",
        )?;
        last_succeeded.set(1);
        registry.register(Box::new(total.clone()))?;
        registry.register(Box::new(last_succeeded.clone()))?;
        Ok(Self {
            total,
            last_succeeded,
        })
    }

    pub fn applied(&self) {
        self.total.with_label_values(&["applied"]).inc();
        self.last_succeeded.set(1);
        event(Level::Info, "reloaded the settings", &[]);
    }

    pub fn refused(&self, error: &anyhow::Error) {
        self.total.with_label_values(&["refused"]).inc();
        self.last_succeeded.set(0);
        let error = format!("{error:#}");
        event(Level::Error, "kept the old settings", &[("error", &error)]);
    }
}
