//! The metrics of the history.

use anyhow::Result;
use prometheus::core::Collector;
use prometheus::{IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Opts};

#[derive(Clone)]
pub struct Health {
    pub window_bytes: IntGauge,
    pub capture_bytes: IntGauge,
    pub queue_full: IntCounter,
    pub write_failed: IntCounter,
    pub size_limit: IntCounter,
    pub recorder_full: IntCounter,
    pub captures_dropped: IntCounter,
    bytes: IntGaugeVec,
    dropped: IntCounterVec,
}

impl Health {
    pub fn new() -> Result<Self> {
        let bytes = Opts::new(
            "profiler_stored_bytes",
            "Disk space that the state directory's files take.",
        );
        let dropped = Opts::new(
            "profiler_history_dropped_total",
            "Ticks, windows and captures that were not kept for as long as they should be.",
        );
        let bytes = IntGaugeVec::new(bytes, &["kind"])?;
        let dropped = IntCounterVec::new(dropped, &["cause"])?;
        let cause = |cause| dropped.with_label_values(&[cause]);
        Ok(Self {
            window_bytes: bytes.with_label_values(&["history"]),
            capture_bytes: bytes.with_label_values(&["captures"]),
            queue_full: cause("queue_full"),
            write_failed: cause("write_failed"),
            size_limit: cause("size_limit"),
            recorder_full: cause("recorder_full"),
            captures_dropped: cause("capture_not_stored"),
            bytes,
            dropped,
        })
    }

    pub fn collectors(&self) -> Vec<Box<dyn Collector>> {
        vec![Box::new(self.bytes.clone()), Box::new(self.dropped.clone())]
    }
}
