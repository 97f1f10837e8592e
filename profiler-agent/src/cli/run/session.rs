//! One capture, and the worker that cuts it into slices. A reload that changes the plan starts another.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use prometheus::Registry;
use tokio::task::JoinHandle;

use super::consumers::Consumers;
use super::settings::Plan;
use crate::capture::{Capture, Status, Stopper, Stream};
use crate::cli::stop::pids_end;
use crate::image::Source;
use crate::metrics::{Metrics, count_series};
use crate::profile::{Builder, Listeners, Slice};
use crate::unwind::Store;

/// How old the metrics can be.
const TICK: Duration = Duration::from_millis(500);

/// A capture whose samples wait in its queue.
pub struct Opened {
    stream: Stream,
    stopper: Stopper,
    store: Store,
    start: SystemTime,
}

impl Opened {
    /// Starts sampling. The metrics leave room for those of `lasting`.
    pub fn new(plan: &Plan, lasting: &Registry) -> Result<(Self, Metrics)> {
        let capture = Capture::open(&plan.scope, &plan.sampling)?;
        let start = SystemTime::now();
        if let Some(reason) = capture.fallback_reason() {
            log::info!("unwinding every stack in the agent, which costs more: {reason:#}");
        }
        let store = Store::new(capture.tables()?)?;
        let mut metrics = Metrics::new(
            plan.max_series
                .saturating_sub(count_series(&lasting.gather())),
            &plan.watched,
            &plan.sampling,
            capture.may_trace(),
        )?;
        metrics.serve_with(lasting, plan.max_series);
        let (stream, stopper) = capture.stream(TICK)?;
        let opened = Self {
            stream,
            stopper,
            store,
            start,
        };
        Ok((opened, metrics))
    }

    /// Starts the worker. Its first slice begins where that of the session before ended.
    pub fn run(self, plan: &Plan, consumers: Arc<Consumers>, after: Option<SystemTime>) -> Session {
        let (start, scope) = (after.unwrap_or(self.start), plan.scope.clone());
        let work = move || slice(self.stream, self.store, &consumers, start);
        Session {
            stopper: Some(self.stopper),
            worker: tokio::task::spawn_blocking(work),
            watcher: tokio::spawn(async move {
                pids_end(&scope, Duration::from_secs(5)).await;
                log::warn!(
                    "every process of --pid has ended, so only descendants are left to sample"
                );
            }),
        }
    }
}

pub struct Session {
    stopper: Option<Stopper>,
    worker: JoinHandle<Result<SystemTime>>,
    watcher: JoinHandle<()>,
}

impl Session {
    /// Waits for the worker, which ends by itself only if it fails. Returns the end of its last slice.
    pub async fn ended(&mut self) -> Result<SystemTime> {
        (&mut self.worker).await?
    }

    /// Ends the capture, and waits until its last sample has reached the consumers.
    pub async fn stop(&mut self) -> Result<SystemTime> {
        self.stopper = None;
        self.watcher.abort();
        self.ended().await
    }
}

fn slice(
    mut stream: Stream,
    store: Store,
    consumers: &Consumers,
    mut start: SystemTime,
) -> Result<SystemTime> {
    let listeners = Listeners {
        timeline: true,
        ..Listeners::default()
    };
    let mut builder = Builder::new(Source::Live, store, listeners);
    let mut cut = |builder: &mut Builder, status: &Status| {
        let end = SystemTime::now();
        let slice = Slice {
            profile: builder.take(),
            start: std::mem::replace(&mut start, end),
            end,
            captures: Vec::new(),
        };
        consumers.give(&Arc::new(slice), status);
    };
    let (mut next_cut, mut last) = (Instant::now(), Status::default());
    while let Some(status) = stream.next_batch(|record| builder.add(record)) {
        let now = Instant::now();
        // Full rings make batches come faster than ticks.
        if now >= next_cut {
            next_cut = now + TICK / 2;
            cut(&mut builder, &status);
        }
        builder.sweep(now);
        last = status;
    }
    cut(&mut builder, &last);
    stream.finish().map(|()| start)
}
