//! `run`: the fleet agent.

use std::process::ExitCode;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use clap::Args;
use tokio::net::TcpListener;

use super::args::{SamplingArgs, ScopeArgs, duration};
use super::stop::{StopSignals, pids_end};
use crate::capture::{Capture, Stream, TraceWindows};
use crate::image::Source;
use crate::metrics::{Metrics, serve};
use crate::profile::{Builder, Listeners};
use crate::text::printable;
use crate::unwind::Store;

/// How old the metrics can be.
const TICK: Duration = Duration::from_millis(500);

#[derive(Args)]
pub struct Run {
    /// Where to serve /metrics; :9747 is every address
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:9747")]
    listen: String,
    /// Always export the time in this function and its callees
    #[arg(long, value_name = "FUNCTION")]
    watch: Vec<String>,
    /// The most series that /metrics has
    #[arg(long, value_name = "N", default_value_t = 500)]
    max_series: usize,
    #[command(flatten)]
    scope: ScopeArgs,
    #[command(flatten)]
    sampling: SamplingArgs,
    /// How long --trace auto traces at a time
    #[arg(long, value_name = "TIME", default_value = "100ms", value_parser = duration)]
    trace_window: Duration,
    /// How often it does so
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = duration)]
    trace_period: Duration,
}

impl Run {
    pub async fn execute(self) -> Result<ExitCode> {
        let watched: Vec<_> = self
            .watch
            .iter()
            .map(|name| crate::image::demangle(name.trim().as_bytes()).to_string())
            .collect();
        Metrics::check(self.max_series, &watched)?;
        let address = match self.listen.split_once(':') {
            Some(("", port)) => format!("0.0.0.0:{port}"),
            None if self.listen.parse::<u16>().is_ok() => format!("127.0.0.1:{}", self.listen),
            _ => self.listen,
        };
        let listener = TcpListener::bind(&address)
            .await
            .with_context(|| format!("cannot listen on {}", printable(address.as_bytes())))?;

        let mut signals = StopSignals::listen()?;
        let windows = TraceWindows {
            length: self.trace_window,
            period: self.trace_period,
        };
        let scope = self.scope.scope(false);
        let sampling = self.sampling.sampling(Some(windows));
        crate::image::Kernel::prepare();
        crate::image::debuginfod::start_background().context("starting debuginfod's thread")?;
        let capture = Capture::open(&scope, &sampling)?;
        if let Some(reason) = capture.fallback_reason() {
            log::info!("unwinding every stack in the agent, which costs more: {reason:#}");
        }
        let store = Store::new(capture.tables()?)?;
        let metrics = Arc::new(Mutex::new(Metrics::new(
            self.max_series,
            &watched,
            &sampling,
            capture.may_trace(),
        )?));
        let (stream, stopper) = capture.stream(TICK)?;
        let mut worker = tokio::task::spawn_blocking({
            let metrics = Arc::clone(&metrics);
            move || aggregate(stream, store, &metrics)
        });
        log::info!(
            "serving metrics at http://{}/metrics",
            listener.local_addr()?
        );

        tokio::spawn(async move {
            pids_end(&scope, Duration::from_secs(5)).await;
            log::warn!("every process of --pid has ended, so only descendants are left to sample");
        });

        tokio::select! {
            failed = &mut worker => failed??,
            never = serve(listener, metrics) => match never {},
            () = signals.received() => {
                drop(stopper);
                worker.await??;
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn aggregate(mut stream: Stream, store: Store, metrics: &Mutex<Metrics>) -> Result<()> {
    let (mut builder, mut next_update) = (
        Builder::new(Source::Live, store, Listeners::default()),
        Instant::now(),
    );
    while let Some(status) = stream.next_batch(|record| builder.add(record)) {
        let now = Instant::now();
        // Full rings make batches come faster than ticks.
        if now >= next_update {
            next_update = now + TICK / 2;
            let profile = builder.take();
            metrics
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .update(&profile, &status, now);
        }
        builder.sweep(now);
    }
    stream.finish()
}
