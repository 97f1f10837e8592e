//! The command line.

mod args;
mod beside;
mod catch;
mod decode;
mod doctor;
mod manual;
mod report;
mod run;
mod since;
mod snapshot;
mod spe;
mod stop;

use std::process::ExitCode;

use anyhow::Result;
use clap::error::ErrorKind;
use clap::{Parser, Subcommand};

/// A Linux profiler: eBPF-filtered samples and hardware trace, as Prometheus metrics and profiles
#[derive(Parser)]
#[command(name = "profiler-agent", version, max_term_width = 100)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Sample all the time, and serve Prometheus metrics
    Run(run::Run),
    /// Profile for a while, or profile one command
    Snapshot(snapshot::Snapshot),
    /// Read a perf.data file; needs no privilege
    Decode(decode::Decode),
    /// List what this machine can do, and how to enable the rest
    Doctor(doctor::Doctor),
    /// Print a shell's completions
    Completions(manual::Completions),
    /// Write the man pages
    #[command(hide = true)]
    Manual(manual::Manual),
}

/// Runs the command that the arguments name.
pub fn main() -> ExitCode {
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error)
            if error.use_stderr()
                && error.kind() != ErrorKind::DisplayHelpOnMissingArgumentOrSubcommand =>
        {
            eprintln!("error: {}", one_line(&error));
            return ExitCode::from(2);
        }
        Err(error) => error.exit(),
    };
    crate::logging::start();
    let outcome = match cli.command {
        Command::Run(run) => on_runtime(run.execute()),
        Command::Snapshot(snapshot) => on_runtime(snapshot.execute()),
        Command::Decode(decode) => decode.execute(),
        Command::Doctor(doctor) => doctor.execute(),
        Command::Completions(completions) => completions.execute(),
        Command::Manual(manual) => manual.execute(),
    };
    outcome.unwrap_or_else(|error| {
        // The reader has what it wanted, as with `| head`.
        if error
            .downcast_ref::<std::io::Error>()
            .is_some_and(|error| error.kind() == std::io::ErrorKind::BrokenPipe)
        {
            return ExitCode::SUCCESS;
        }
        log::error!("{error:#}");
        ExitCode::FAILURE
    })
}

fn on_runtime(command: impl Future<Output = Result<ExitCode>>) -> Result<ExitCode> {
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()?
        .block_on(command)
}

/// The cause and any tip, without the usage.
fn one_line(error: &clap::Error) -> String {
    let text = error.to_string();
    let parts = text
        .trim_start_matches("error: ")
        .split("\n\n")
        .filter(|part| !part.starts_with("Usage:") && !part.starts_with("For more"));
    let parts: Vec<_> = parts
        .map(|part| part.split_whitespace().collect::<Vec<_>>().join(" "))
        .collect();
    parts.join("; ")
}
