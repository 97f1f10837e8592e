//! What ends a capture.

use std::time::Duration;

use anyhow::Result;
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::capture::Scope;

pub struct StopSignals {
    interrupt: Signal,
    terminate: Signal,
    hangup: Option<Signal>,
}

impl StopSignals {
    /// From here on, Ctrl-C, SIGTERM and a closed terminal no longer kill the process.
    pub fn listen() -> Result<Self> {
        Ok(Self {
            interrupt: signal(SignalKind::interrupt())?,
            terminate: signal(SignalKind::terminate())?,
            hangup: (!is_under_nohup())
                .then(|| signal(SignalKind::hangup()))
                .transpose()?,
        })
    }

    pub async fn received(&mut self) {
        tokio::select! {
            _ = self.interrupt.recv() => {}
            _ = self.terminate.recv() => {}
            Some(()) = async { self.hangup.as_mut()?.recv().await } => {}
        }
    }
}

/// Waits until every process of `--pid` has ended. Without that flag, it waits for ever.
pub async fn pids_end(scope: &Scope, period: Duration) {
    if scope.pids.is_empty() {
        std::future::pending::<()>().await;
    }
    while scope.has_running_pid() {
        tokio::time::sleep(period).await;
    }
}

/// SIGHUP is the lowest bit of the mask of ignored signals.
fn is_under_nohup() -> bool {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let ignored = status
        .lines()
        .find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
    ignored.is_some_and(|ignored| ignored & 1 != 0)
}
