//! What became of each profile.

use anyhow::Result;
use prometheus::{IntCounter, IntCounterVec, Opts, Registry};

use super::Protocol;

/// Why a profile was dropped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    QueueFull,
    Expired,
    Rejected,
    TooLarge,
    Shutdown,
}

const CAUSES: [&str; 5] = ["queue_full", "expired", "rejected", "too_large", "shutdown"];

/// The metrics of pushing. They outlive a reload, and an exporter has no series until it is used.
#[derive(Clone)]
pub struct Counters {
    sent: IntCounterVec,
    retries: IntCounterVec,
    dropped: IntCounterVec,
}

/// Those of one exporter.
pub struct Tally {
    pub sent: IntCounter,
    pub retries: IntCounter,
    dropped: [IntCounter; CAUSES.len()],
}

impl Counters {
    /// The most series that there can be.
    pub const SERIES: usize = 2 * (2 + CAUSES.len());

    /// Adds the metrics to `registry`.
    pub fn new(registry: &Registry) -> Result<Self> {
        let family = |name: &str, help: &str, labels: &[&str]| -> Result<_> {
            let family = IntCounterVec::new(Opts::new(name, help).namespace("profiler"), labels)?;
            registry.register(Box::new(family.clone()))?;
            Ok(family)
        };
        Ok(Self {
            sent: family(
                "push_sent_total",
                "Profiles that a receiver accepted.",
                &["exporter"],
            )?,
            retries: family(
                "push_retries_total",
                "Requests that failed in a way that calls for another attempt.",
                &["exporter"],
            )?,
            dropped: family(
                "push_dropped_total",
                "Profiles that a receiver will never have.",
                &["exporter", "cause"],
            )?,
        })
    }

    pub(super) fn of(&self, protocol: Protocol) -> Tally {
        let name = protocol.name();
        Tally {
            sent: self.sent.with_label_values(&[name]),
            retries: self.retries.with_label_values(&[name]),
            dropped: CAUSES.map(|cause| self.dropped.with_label_values(&[name, cause])),
        }
    }
}

impl Tally {
    pub fn drop(&self, cause: Cause, profiles: u64) {
        self.dropped[cause as usize].inc_by(profiles);
    }
}
