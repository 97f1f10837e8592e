//! One capture, and the worker that cuts it into slices. A reload that changes the plan starts another.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use rustix::time::{ClockId, clock_gettime};
use tokio::sync::mpsc;
use tokio::task::JoinHandle;

use super::consumers::Consumers;
use super::settings::Plan;
use crate::capture::{Capture, Control, Status, Stopper, Stream};
use crate::cli::stop::pids_end;
use crate::image::Source;
use crate::logging::audit;
use crate::metrics::Metrics;
use crate::profile::{Builder, Listeners, Slice};
use crate::record::Record;
use crate::unwind::Store;

/// How old the metrics can be.
const TICK: Duration = Duration::from_millis(500);

/// Where one session ends and the next begins.
#[derive(Clone, Copy)]
pub struct Seam {
    /// The end of the one's last slice.
    time: SystemTime,
    /// When it stopped sampling. It has counted what the next one sampled before that.
    monotonic_ns: u64,
}

/// A capture whose samples wait in its queue.
pub struct Opened {
    pub control: Control,
    stream: Stream,
    stopper: Stopper,
    store: Store,
    start: SystemTime,
}

impl Opened {
    /// Starts sampling.
    pub fn new(plan: &Plan) -> Result<(Self, Metrics)> {
        let capture = Capture::open(&plan.scope, &plan.sampling)?;
        let start = SystemTime::now();
        if let Some(reason) = capture.fallback_reason() {
            log::info!("unwinding every stack in the agent, which costs more: {reason:#}");
        }
        let store = Store::new(capture.tables()?)?;
        crate::runtime::register_running(&plan.scope, &store);
        let metrics = Metrics::new(
            plan.max_series,
            &plan.watched,
            &plan.sampling,
            capture.may_trace(),
        )?;
        let control = capture.control();
        let (stream, stopper) = capture.stream(TICK)?;
        let opened = Self {
            control,
            stream,
            stopper,
            store,
            start,
        };
        Ok((opened, metrics))
    }

    /// Starts the worker. Its first slice begins where that of the session before ended.
    pub fn run(self, plan: &Plan, consumers: Arc<Consumers>, after: Option<Seam>) -> Session {
        for rule in &plan.sampling.triggers {
            audit(
                "probe",
                &[("peer", &"settings"), ("when", rule), ("allowed", &true)],
            );
        }
        let seam = after.unwrap_or(Seam {
            time: self.start,
            monotonic_ns: 0,
        });
        let (scope, watched) = (plan.scope.clone(), plan.watched.clone());
        let (alive, working) = mpsc::channel(1);
        let work = move || {
            let _alive = alive;
            let listeners = Listeners {
                timeline: true,
                watched: &watched,
                ..Listeners::default()
            };
            let mut builder = Builder::new(Source::Live, self.store, listeners);
            builder.keep_traced_calls(false);
            slice(self.stream, builder, &consumers, seam)
        };
        Session {
            stopper: Some(self.stopper),
            worker: tokio::task::spawn_blocking(work),
            working,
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
    /// Closed when the worker ends.
    working: mpsc::Receiver<Infallible>,
    watcher: JoinHandle<()>,
}

impl Session {
    /// Waits for a worker that ends by itself. [`Self::stop`] then says why.
    pub async fn fails(&mut self) {
        self.working.recv().await;
    }

    /// Ends the capture, and waits until its last slice has reached the consumers.
    pub async fn stop(&mut self) -> Result<Seam> {
        self.stopper = None;
        let now = Duration::try_from(clock_gettime(ClockId::Monotonic))?;
        self.watcher.abort();
        Ok(Seam {
            time: (&mut self.worker).await??,
            monotonic_ns: now.as_nanos() as u64,
        })
    }
}

fn slice(
    mut stream: Stream,
    mut builder: Builder,
    consumers: &Consumers,
    seam: Seam,
) -> Result<SystemTime> {
    let mut start = seam.time;
    let mut cut = |builder: &mut Builder, status: &Status| {
        let end = SystemTime::now();
        let slice = Slice {
            profile: builder.take(),
            start: std::mem::replace(&mut start, end),
            end,
            captures: builder.take_captures(),
        };
        consumers.give(&Arc::new(slice), status);
    };
    let (mut next_cut, mut last) = (Instant::now(), Status::default());
    for batch in 0u64.. {
        // Only the first batches can reach back to the seam, whatever a time namespace does to the clock.
        let counted_until = (batch < 2).then_some(seam.monotonic_ns);
        let add = |record: Record<'_>| match record {
            Record::Sample(sample)
                if sample
                    .monotonic_ns
                    .zip(counted_until)
                    .is_some_and(|(at, until)| at < until) => {}
            record => builder.add(record),
        };
        let Some(status) = stream.next_batch(add) else {
            break;
        };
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
