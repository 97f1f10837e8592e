//! `cargo xtask vm`: a guest on this terminal.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::Parser;
use clap::builder::PossibleValuesParser;
use tests::guest::{ALL_KERNELS, Arch, Guest};

/// Boots a guest with profiler-agent and the workloads `alpha` and `beta`. On x86-64 it has perf,
/// and from 6.1 on the test PMU.
#[derive(Parser)]
#[command(bin_name = "cargo xtask vm")]
struct Options {
    /// The kernel series
    #[arg(long, default_value = "6.12")]
    #[arg(value_parser = PossibleValuesParser::new(ALL_KERNELS.map(|kernel| kernel.series)))]
    kernel: String,
    /// Another program to put in /bin, built for the guest's architecture
    #[arg(long)]
    program: Vec<PathBuf>,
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
    let kernel = ALL_KERNELS.iter().find(|it| it.series == options.kernel);
    let kernel = *kernel.context("no such kernel")?;
    let guest = Guest::new(kernel)?;
    guest.root().program(kernel.arch.agent())?;
    if kernel.arch == Arch::X86_64 {
        guest.root().program("perf")?;
    }
    for program in options.program {
        guest.root().program(program)?;
    }
    Ok(guest.attach(&script)?.into())
}
