//! `profiler-agent decode` agrees with perf, and with the instruction log, on generated Intel PT.

mod kernel;
mod machine;
mod stacks;

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tests::generator::layout::{self, Capture, Sampling};
use tests::generator::programs::{PYTHON, check_each};
use tests::generator::pt::Options;
use tests::generator::{Branch, Log};
use tests::host::workload;
use tests::reference::{perf, same};
use tests::rig;

fn decoder(file: &Path, format: &str) -> Command {
    let mut agent = Command::new(rig::agent());
    agent.arg("decode").arg(file).args(["--format", format]);
    agent
}

fn decode(file: &Path, format: &str) -> Result<String> {
    rig::output(&mut decoder(file, format))
}

fn timed_branches(file: &Path) -> Result<Vec<perf::Timed>> {
    let parse = |line: &str| {
        let columns: Vec<_> = line.split(' ').collect();
        ensure!(columns.len() == 5, "`{line}` is not a branch");
        Ok((
            perf::parse_branch(line)?,
            columns[3].parse()?,
            columns[4].parse()?,
        ))
    };
    decode(file, "branches")?.lines().map(parse).collect()
}

fn branches(file: &Path) -> Result<Vec<Branch>> {
    decode(file, "branches")?
        .lines()
        .map(perf::parse_branch)
        .collect()
}

fn agrees_with_the_log(capture: &Capture) -> Result<()> {
    let file = capture.save()?;
    ensure!(!capture.branches.is_empty(), "the capture is empty");
    same(&branches(&file)?, &capture.branches).context("against the log")?;
    let summary: Value = serde_json::from_str(&decode(&file, "summary")?)?;
    for (field, expected) in [
        ("instructions", capture.instructions),
        ("branches", capture.branches.len() as u64),
        ("aux_samples", capture.samples.len() as u64),
        ("trace_errors", capture.overflows as u64),
    ] {
        ensure!(
            summary[field] == expected,
            "`{field}` is not {expected} in {summary}"
        );
    }
    Ok(())
}

fn agrees_with_perf_and_the_log(capture: &Capture) -> Result<()> {
    let file = capture.save()?;
    same(&branches(&file)?, &perf::branches(&file)?).context("against perf")?;
    agrees_with_the_log(capture)
}

#[test]
fn a_whole_thread() -> Result<()> {
    check_each(|log, options| agrees_with_perf_and_the_log(&layout::per_thread(log, &options)))
}

#[test]
fn a_thread_that_migrates() -> Result<()> {
    check_each(|log, options| {
        let capture = layout::per_cpu(log, &options);
        // With TSC packets alone, perf guesses the time of each start from the instructions before.
        if options.mtc || options.cyc {
            let file = capture.save()?;
            same(&timed_branches(&file)?, &perf::timed_branches(&file)?).context("perf's times")?;
        }
        agrees_with_perf_and_the_log(&capture)
    })
}

#[test]
fn snapshots_of_a_thread_count_shared_trace_once() -> Result<()> {
    check_each(|log, options| {
        let sampling = Sampling::seeded(options.seed);
        agrees_with_perf_and_the_log(&layout::thread_snapshots(log, &options, sampling))
    })
}

#[test]
fn a_32_bit_program() -> Result<()> {
    if !rig::require_programs(&["qemu-i386", "perf", "gcc"]) {
        return Ok(());
    }
    let program = workload(
        "bare32",
        &["-m32", "-O1", "-static", "-nostdlib", "-fno-pie"],
    )?;
    let log = Log::record(&[program.to_str().context("the path is not UTF-8")?], None)?;
    ensure!(log.instructions() > 20_000);
    (0..4).try_for_each(|seed| {
        agrees_with_perf_and_the_log(&layout::per_thread(&log, &Options::seeded(seed)))
    })
}

#[test]
fn samples_of_a_thread() -> Result<()> {
    check_each(|log, options| {
        let sampling = Sampling::seeded(options.seed);
        agrees_with_perf_and_the_log(&layout::thread_samples(log, &options, sampling))
    })
}

#[test]
fn samples_of_a_shared_cpu_credit_none_of_the_other_task() -> Result<()> {
    check_each(|log, options| {
        let other = Log::record(PYTHON, Some(1_000_000))?;
        let sampling = Sampling::seeded(options.seed);
        agrees_with_the_log(&layout::shared_cpu_samples(
            [log, &other],
            &options,
            sampling,
        ))
    })
}

#[test]
fn overflows_lose_nothing_else() -> Result<()> {
    check_each(|log, options| {
        let options = Options {
            overflow_period: Some(20_000),
            ..options
        };
        agrees_with_perf_and_the_log(&layout::per_thread(log, &options))
    })
}

#[test]
fn what_perf_misreads() -> Result<()> {
    check_each(|log, options| {
        let options = Options {
            compress_after_psb: true,
            ..options
        };
        agrees_with_the_log(&layout::per_thread_split_packets(log, &options))
    })
}
