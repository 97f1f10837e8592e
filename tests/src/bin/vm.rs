//! `cargo xtask vm`: a guest on this terminal.

use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Parser;
use clap::builder::PossibleValuesParser;
use tests::guest::{Guest, KERNELS};

/// Boots a guest with profiler-agent, perf, the test PMU, and its workloads `alpha` and `beta`.
#[derive(Parser)]
#[command(bin_name = "cargo xtask vm")]
struct Options {
    /// The kernel series
    #[arg(long, default_value = "6.12")]
    #[arg(value_parser = PossibleValuesParser::new(KERNELS.map(|kernel| kernel.series)))]
    kernel: String,
    /// What to run instead of a shell. A single argument is taken as a shell script
    #[arg(last = true)]
    command: Vec<String>,
}

fn main() -> Result<ExitCode> {
    let options = Options::parse();
    let script = match options.command.as_slice() {
        [] => "sh".to_owned(),
        [script] => script.clone(),
        words => words
            .iter()
            .map(|word| format!("'{}' ", word.replace('\'', r"'\''")))
            .collect(),
    };
    let kernel = KERNELS.iter().find(|it| it.series == options.kernel);
    let guest = Guest::new(*kernel.context("no such kernel")?)?;
    guest.root().program(tests::rig::agent())?;
    guest.root().program("perf")?;
    Ok(guest.attach(&script)?.into())
}
