//! Writes the perf.data that tracing a program with Intel PT would have given.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::{Parser, ValueEnum};
use tests::generator::layout::{self, Sampling, Spacing};
use tests::generator::{Log, pt};

#[derive(Clone, Copy, ValueEnum)]
enum Layout {
    /// The whole trace of the thread
    PerThread,
    /// The whole trace, in a queue for each of two CPUs
    PerCpu,
    /// AUX samples of the thread
    ThreadSamples,
    /// AUX samples of a CPU that two copies of the program share
    SharedCpuSamples,
    /// Bare packets instead of perf.data
    Raw,
}

/// Writes the perf.data that tracing COMMAND with Intel PT would have given
#[derive(Parser)]
struct Arguments {
    /// The file to write
    #[arg(short, long)]
    output: PathBuf,
    /// How the trace is laid out in the file
    #[arg(long, value_enum, default_value = "per-thread")]
    layout: Layout,
    /// Stop after about this many instructions
    #[arg(long)]
    limit: Option<u64>,
    /// Choose the encoder's options at random from this seed
    #[arg(long)]
    seed: Option<u64>,
    /// Bytes between PSBs [default: 2048]
    #[arg(long, value_parser = clap::value_parser!(u32).range(64..))]
    psb_period: Option<u32>,
    /// Leave out timestamps, in the layouts that can do without
    #[arg(long)]
    no_tsc: bool,
    /// Mean number of instructions between interrupts
    #[arg(long)]
    interrupt_period: Option<u32>,
    /// Mean number of instructions between overflows
    #[arg(long)]
    overflow_period: Option<u32>,
    /// Bytes of trace in an AUX sample
    #[arg(long, default_value_t = 4096, value_parser = clap::value_parser!(u16).range(256..=61440))]
    aux_sample_size: u16,
    /// How far apart AUX samples are
    #[arg(long, value_enum, default_value = "mixed")]
    spacing: Spacing,
    /// The program and its arguments
    #[arg(last = true, required = true)]
    command: Vec<String>,
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let sampling = Sampling {
        size: arguments.aux_sample_size.into(),
        spacing: arguments.spacing,
    };
    ensure!(
        sampling.size.is_multiple_of(8),
        "--aux-sample-size must be a multiple of 8"
    );
    let base = arguments.seed.map(pt::Options::seeded).unwrap_or_default();
    let options = pt::Options {
        psb_period: arguments
            .psb_period
            .map_or(base.psb_period, |bytes| bytes as usize),
        tsc: base.tsc && !arguments.no_tsc,
        interrupt_period: arguments
            .interrupt_period
            .map(u64::from)
            .or(base.interrupt_period),
        overflow_period: arguments.overflow_period.map(u64::from),
        ..base
    };
    let command: Vec<_> = arguments.command.iter().map(String::as_str).collect();
    let log = Log::record(&command, arguments.limit)?;
    let contents =
        |capture: layout::Capture| (capture.file, capture.instructions, capture.branches);
    let (file, instructions, branches) = match arguments.layout {
        Layout::PerThread => contents(layout::per_thread(&log, &options)),
        Layout::PerCpu => contents(layout::per_cpu(&log, &options)),
        Layout::ThreadSamples => contents(layout::thread_samples(&log, &options, sampling)),
        Layout::SharedCpuSamples => {
            contents(layout::shared_cpu_samples([&log, &log], &options, sampling))
        }
        Layout::Raw => {
            let trace = pt::encode(&log, &options);
            (trace.bytes, trace.instructions, trace.branches)
        }
    };
    let path = arguments.output.display();
    std::fs::write(&arguments.output, &file).with_context(|| format!("writing {path}"))?;
    println!(
        "{path}: {} bytes, {instructions} instructions, {} branches",
        file.len(),
        branches.len()
    );
    Ok(())
}
