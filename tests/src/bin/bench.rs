//! Runs benchmarks: `cargo xtask bench [NAME]...`.

use anyhow::Result;
use clap::Parser;
use clap::builder::{PossibleValue, PossibleValuesParser};
use tests::bench::{BENCHMARKS, Settings};

/// Measures the agent beside its peers. Only ratios from one run mean anything.
#[derive(Parser)]
#[command(name = "cargo xtask bench")]
struct Arguments {
    /// The benchmarks to run; all of them if none is named.
    #[arg(value_parser = PossibleValuesParser::new(
        BENCHMARKS.iter().map(|benchmark| PossibleValue::new(benchmark.name).help(benchmark.about))
    ))]
    names: Vec<String>,
    #[command(flatten)]
    settings: Settings,
}

fn main() -> Result<()> {
    let Arguments { names, settings } = Arguments::parse();
    for benchmark in BENCHMARKS {
        if names.is_empty() || names.iter().any(|name| name == benchmark.name) {
            println!("## {}: {}\n", benchmark.name, benchmark.about);
            (benchmark.run)(&settings)?;
        }
    }
    Ok(())
}
