//! The parts of a running agent, and how new settings reach them.

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use prometheus::Registry;
use tokio::net::{TcpListener, UnixListener};
use tokio::sync::watch;
use tokio::task::{JoinHandle, spawn_blocking};

use super::consumers::Consumers;
use super::exporters::{Exporters, Feed};
use super::neighbours::Neighbours;
use super::reloads::Reloads;
use super::session::{Opened, Session};
use super::settings::{Credentials, Settings};
use crate::capture::TraceLoan;
use crate::history::{self, History};
use crate::http::{Access, Observed, Routes, Server};
use crate::labels;
use crate::metrics::Metrics;
use crate::state::StateDir;
use crate::text::printable;

pub struct Agent {
    pub session: Session,
    settings: Settings,
    consumers: Arc<Consumers>,
    exporters: Exporters,
    neighbours: Neighbours,
    access: watch::Sender<Access>,
    reloads: Reloads,
    server: JoinHandle<std::convert::Infallible>,
    state: StateDir,
}

/// What new settings need, made ready. Nothing can refuse them any more.
struct Change {
    access: Access,
    /// If the exporters change.
    feed: Option<Option<Feed>>,
    /// With the loan that keeps the old capture off the trace PMU until it has ended.
    capture: Option<((Opened, Metrics), Option<TraceLoan>)>,
}

impl Agent {
    pub async fn start(settings: Settings, credentials: Credentials) -> Result<Self> {
        let tcp = TcpListener::bind(&settings.listen).await.with_context(|| {
            format!("cannot listen on {}", printable(settings.listen.as_bytes()))
        })?;
        crate::capture::check_privileges()?;
        let locate = |error| settings.file.locate(error);
        let state = StateDir::open(&settings.state_dir).map_err(locate)?;
        let socket = UnixListener::from_std(state.listen()?)?;
        let access = credentials.access(&state)?;
        let scheme = access.tls.as_ref().map_or("http", |_| "https");

        // The metrics that no reload replaces.
        let (access, lasting) = (watch::Sender::new(access), Registry::new());
        let server = Server::new(access.subscribe(), &lasting)?;
        let reloads = Reloads::new(&lasting)?;
        let exporters = Exporters::new(&lasting)?;
        let feed = exporters.start(&settings.push)?;

        crate::image::debuginfod::start_background().context("starting debuginfod's thread")?;
        let (opened, mut metrics) = Opened::new(&settings.plan).map_err(locate)?;
        let history = History::start(state.path(), settings.history)?;
        (history.collectors().into_iter()).try_for_each(|collector| lasting.register(collector))?;
        metrics.serve_with(lasting);
        let observed = Arc::new(Observed::new(metrics));
        let neighbours = Neighbours::new(settings.allows_probes, opened.control.clone());
        let routes = Routes {
            open: history::page(),
            protected: history::routes(Arc::clone(&history)),
            local: neighbours.routes(),
        };
        let consumers = Arc::new(Consumers::new(Arc::clone(&observed), history, feed));
        let session = opened.run(&settings.plan, Arc::clone(&consumers), None);

        let address = tcp.local_addr()?;
        log::info!("serving metrics at {scheme}://{address}/metrics");
        Ok(Self {
            server: tokio::spawn(server.serve((tcp, socket), observed, routes)),
            session,
            settings,
            consumers,
            exporters,
            neighbours,
            access,
            reloads,
            state,
        })
    }

    /// Applies all of `loaded`, or none of it. It fails only if the agent cannot go on.
    pub async fn reload(&mut self, loaded: Result<(Settings, Credentials)>) -> Result<()> {
        let error = match loaded {
            Ok((settings, credentials)) => match self.prepare(&settings, credentials).await {
                Ok(change) => return self.apply(settings, change).await,
                Err(error) => settings.file.locate(error),
            },
            Err(error) => error,
        };
        self.reloads.refused(&error);
        Ok(())
    }

    /// Stores and sends what has been sampled, and lets go of the state directory.
    pub async fn stop(mut self) -> Result<()> {
        let stopped = self.session.stop().await;
        self.server.abort();
        self.consumers.finish();
        stopped.map(drop)
    }

    async fn prepare(&self, new: &Settings, credentials: Credentials) -> Result<Change> {
        let old = &self.settings;
        ensure!(new.listen == old.listen, "a new --listen needs a restart");
        ensure!(
            new.state_dir == old.state_dir,
            "a new --state-dir needs a restart"
        );
        let mut change = Change {
            access: credentials.access(&self.state)?,
            feed: None,
            capture: None,
        };
        if new.push != old.push {
            change.feed = Some(self.exporters.start(&new.push)?);
        }
        if !new.plan.is_like(&old.plan) {
            let (plan, loan) = (new.plan.clone(), self.neighbours.borrow_trace().await);
            change.capture = Some((spawn_blocking(move || Opened::new(&plan)).await??, loan));
        }
        Ok(change)
    }

    async fn apply(&mut self, settings: Settings, change: Change) -> Result<()> {
        let relabel = || labels::configure(settings.labels.clone());
        if let Some(((opened, metrics), _loan)) = change.capture {
            self.neighbours.follow(opened.control.clone());
            // The new capture's samples wait in its queue meanwhile.
            let seam = self.session.stop().await?;
            relabel();
            (self.consumers.observed).update(|last| last.hand_over(metrics, Instant::now()));
            self.session = opened.run(&settings.plan, Arc::clone(&self.consumers), Some(seam));
        } else {
            relabel();
        }
        if let Some(feed) = change.feed {
            self.consumers.push_to(feed);
        }
        self.consumers.history.configure(settings.history);
        self.neighbours.allow_probes(settings.allows_probes);
        self.access.send_replace(change.access);
        self.settings = settings;
        self.reloads.applied();
        Ok(())
    }
}
