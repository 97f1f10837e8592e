//! The parts of a running agent, and how new settings reach them.

use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use prometheus::Registry;
use tokio::net::{TcpListener, UnixListener};
use tokio::sync::watch;
use tokio::task::{JoinHandle, spawn_blocking};

use super::consumers::Consumers;
use super::neighbours::Neighbours;
use super::reloads::Reloads;
use super::session::{Opened, Session};
use super::settings::{Credentials, Settings};
use crate::http::{Access, Observed, Routes, Server};
use crate::metrics::Metrics;
use crate::state::StateDir;
use crate::text::printable;

pub struct Agent {
    pub session: Session,
    settings: Settings,
    consumers: Arc<Consumers>,
    neighbours: Neighbours,
    access: watch::Sender<Access>,
    /// The metrics that no reload replaces.
    registry: Registry,
    reloads: Reloads,
    server: JoinHandle<std::convert::Infallible>,
    state: StateDir,
}

/// New settings that nothing can refuse any more.
struct Change {
    settings: Settings,
    access: Access,
    capture: Option<(Opened, Metrics)>,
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
        let scheme = if access.tls.is_some() {
            "https"
        } else {
            "http"
        };
        let (access, registry) = (watch::Sender::new(access), Registry::new());
        let server = Server::new(access.subscribe(), &registry)?;
        let reloads = Reloads::new(&registry)?;

        crate::image::Kernel::prepare();
        crate::image::debuginfod::start_background().context("starting debuginfod's thread")?;
        let (opened, metrics) = Opened::new(&settings.plan, &registry).map_err(locate)?;
        let observed = Arc::new(Observed::new(metrics));
        let consumers = Arc::new(Consumers {
            observed: Arc::clone(&observed),
        });
        let session = opened.run(&settings.plan, Arc::clone(&consumers), None);

        let neighbours = Neighbours::new(settings.allows_probes);
        let routes = Routes {
            local: neighbours.routes(),
            ..Routes::default()
        };
        log::info!(
            "serving metrics at {scheme}://{}/metrics",
            tcp.local_addr()?
        );
        Ok(Self {
            server: tokio::spawn(server.serve((tcp, socket), observed, routes)),
            session,
            settings,
            consumers,
            neighbours,
            access,
            registry,
            reloads,
            state,
        })
    }

    /// Applies all of `loaded`, or none of it. It fails only if the agent cannot go on.
    pub async fn reload(&mut self, loaded: Result<(Settings, Credentials)>) -> Result<()> {
        let change = match self.prepare(loaded).await {
            Ok(change) => change,
            Err(error) => {
                self.reloads.refused(&error);
                return Ok(());
            }
        };
        if let Some((opened, metrics)) = change.capture {
            // The new capture's samples wait in its queue meanwhile.
            let end = self.session.stop().await?;
            (self.consumers.observed).update(|last| last.hand_over(metrics, Instant::now()));
            self.session = opened.run(
                &change.settings.plan,
                Arc::clone(&self.consumers),
                Some(end),
            );
        }
        self.neighbours.allow_probes(change.settings.allows_probes);
        self.access.send_replace(change.access);
        self.settings = change.settings;
        self.reloads.applied();
        Ok(())
    }

    /// Passes on what has been sampled, and lets go of the state directory.
    pub async fn stop(mut self) -> Result<()> {
        let stopped = self.session.stop().await;
        self.server.abort();
        stopped.map(drop)
    }

    async fn prepare(&self, loaded: Result<(Settings, Credentials)>) -> Result<Change> {
        let (settings, credentials) = loaded?;
        let prepared = async {
            ensure!(
                settings.listen == self.settings.listen,
                "a new --listen needs a restart"
            );
            ensure!(
                settings.state_dir == self.settings.state_dir,
                "a new --state-dir needs a restart"
            );
            let access = credentials.access(&self.state)?;
            if settings.plan.is_like(&self.settings.plan) {
                return Ok((access, None));
            }
            let (plan, registry) = (settings.plan.clone(), self.registry.clone());
            let capture = spawn_blocking(move || Opened::new(&plan, &registry)).await??;
            Ok((access, Some(capture)))
        };
        let (access, capture) = prepared
            .await
            .map_err(|error| settings.file.locate(error))?;
        Ok(Change {
            settings,
            access,
            capture,
        })
    }
}
