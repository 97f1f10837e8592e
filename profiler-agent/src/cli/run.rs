//! `run`: the fleet agent.

mod agent;
mod consumers;
mod exporters;
mod file;
mod flags;
mod neighbours;
mod reloads;
mod session;
mod settings;
mod source;

use std::io::IsTerminal;
use std::process::ExitCode;

use anyhow::Result;
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::spawn_blocking;

pub use flags::Flags as Run;
pub use settings::configure_labels;

use crate::logging;
use agent::Agent;
use settings::Settings;

impl Run {
    pub async fn execute(self) -> Result<ExitCode> {
        let mut hangup = signal(SignalKind::hangup())?;
        let mut interrupt = signal(SignalKind::interrupt())?;
        let mut terminate = signal(SignalKind::terminate())?;
        let had_terminal = std::io::stderr().is_terminal();

        // The flags are parsed again, over those that the file stands for.
        let arguments: Vec<_> = std::env::args_os().skip(2).collect();
        let config = self.config;
        let load = move || Settings::load(config.as_deref(), &arguments);
        let (settings, credentials) = load()?;
        crate::labels::configure(settings.labels.clone());
        (settings.plan.check()).map_err(|error| settings.file.locate(error))?;
        if self.check {
            log::info!("the settings are valid");
            return Ok(ExitCode::SUCCESS);
        }

        logging::set_structured(true);
        let started = Agent::start(settings, credentials).await;
        // A failure to start is a mistake like any other, and gets one plain line.
        let mut agent = started.inspect_err(|_| logging::set_structured(false))?;
        loop {
            tokio::select! {
                () = agent.session.fails() => break,
                _ = interrupt.recv() => break,
                _ = terminate.recv() => break,
                _ = hangup.recv() => {
                    // A terminal that closes sends the same signal.
                    if had_terminal && !std::io::stderr().is_terminal() {
                        break;
                    }
                    agent.reload(spawn_blocking(load.clone()).await?).await?;
                }
            }
        }
        agent.stop().await.map(|()| ExitCode::SUCCESS)
    }
}
