//! perf and libipt both decode the generator's output to the instruction log.

use anyhow::{Context, Result, ensure};
use tests::generator::Log;
use tests::generator::layout::{self, Capture, Sampling, Spacing};
use tests::generator::programs::{GZIP, PYTHON, SORT};
use tests::generator::pt::{self, Options};
use tests::reference::{libipt, perf, same};
use tests::rig;

const INSTRUCTIONS: u64 = 400_000;
const SEEDS: u64 = 4;

fn tools() -> bool {
    rig::require_programs(&["qemu-x86_64", "perf", "busybox", PYTHON[0]])
        && rig::require(libipt::available(), "libipt")
}

/// Runs `check` on each program, with other seeded options each time.
fn for_programs_and_seeds(check: impl Fn(&Log, Options) -> Result<()>) -> Result<()> {
    if !tools() {
        return Ok(());
    }
    let mut seeds = 0..;
    for command in [GZIP, PYTHON, SORT] {
        let log = Log::record(command, Some(INSTRUCTIONS))?;
        for options in seeds.by_ref().take(SEEDS as usize).map(Options::seeded) {
            check(&log, options.clone())
                .with_context(|| format!("{command:?} with {options:?}"))?;
        }
    }
    Ok(())
}

fn perf_agrees(capture: &Capture) -> Result<()> {
    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(&file, &capture.file)?;
    let decoded = perf::decode(file.path())?;
    let overflows = decoded
        .errors
        .iter()
        .filter(|error| error.contains("Overflow"));
    ensure!(
        decoded.errors.len() == capture.overflows && overflows.count() == capture.overflows,
        "perf reported {} errors for {} overflows, first {:?}",
        decoded.errors.len(),
        capture.overflows,
        decoded.errors.first()
    );
    ensure!(!capture.branches.is_empty(), "the capture is empty");
    same(&decoded.branches, &capture.branches)
}

fn libipt_agrees(log: &Log, options: &Options) -> Result<()> {
    let trace = pt::encode(log, options);
    let mut expected: Vec<_> = log.addresses().collect();
    for lost in trace.lost.iter().rev() {
        expected.drain(lost.start as usize..lost.end as usize);
    }
    let mut image = libipt::Image::new(&log.mappings)?;
    same(&image.addresses(&trace.bytes)?, &expected)?;
    same(
        &[image.count_instructions(&trace.bytes)?, trace.instructions],
        &[expected.len() as u64; 2],
    )
}

#[test]
fn libipt_decodes_every_instruction() -> Result<()> {
    for_programs_and_seeds(|log, options| {
        libipt_agrees(
            log,
            &Options {
                compress_after_psb: options.seed % 2 == 0,
                ..options
            },
        )
    })
}

#[test]
fn perf_decodes_a_whole_thread() -> Result<()> {
    for_programs_and_seeds(|log, options| {
        let capture = layout::per_thread(log, &options);
        if options.interrupt_period.is_none() {
            same(&capture.branches, &log.branches().collect::<Vec<_>>())?;
        }
        perf_agrees(&capture)
    })
}

#[test]
fn perf_decodes_a_thread_that_migrates() -> Result<()> {
    for_programs_and_seeds(|log, options| {
        let capture = layout::per_cpu(log, &options);
        ensure!(capture.instructions == log.instructions());
        perf_agrees(&capture)
    })
}

#[test]
fn perf_decodes_samples() -> Result<()> {
    for_programs_and_seeds(|log, options| {
        let spacings = [
            Spacing::Overlapping,
            Spacing::Adjacent,
            Spacing::Gaps,
            Spacing::Mixed,
        ];
        let sampling = Sampling {
            size: 4096,
            spacing: spacings[options.seed as usize % 4],
        };
        perf_agrees(&layout::thread_samples(log, &options, sampling))
    })
}

#[test]
fn both_lose_only_what_an_overflow_lost() -> Result<()> {
    for_programs_and_seeds(|log, options| {
        let options = Options {
            overflow_period: Some(20_000),
            ..options
        };
        let capture = layout::per_thread(log, &options);
        ensure!(capture.overflows > 0);
        libipt_agrees(log, &options).context("libipt")?;
        perf_agrees(&capture).context("perf")
    })
}
