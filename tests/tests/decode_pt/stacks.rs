//! The call stacks of a trace, against the true ones.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use profiler_agent::image::Source;
use profiler_agent::perf_data::PerfData;
use profiler_agent::profile::{Builder, Listeners};
use profiler_agent::unwind::Store;
use tests::folded::Folded;
use tests::generator::layout::{self, Capture, Sampling};
use tests::generator::programs::check_each;
use tests::generator::pt::Options;
use tests::generator::{Calls, Log};
use tests::reference::same;
use tests::{host, rig};

use crate::{decode, decoder};

/// Instructions by their return addresses, outermost first.
type Paths = BTreeMap<Vec<u64>, u64>;

/// The whole paths, and the truncated ones.
fn decoded_paths(log: &Log, capture: &Capture) -> Result<[Paths; 2]> {
    let source = Source::Recording {
        symfs: None,
        kcore: None,
        build_ids: Default::default(),
    };
    let listeners = Listeners {
        traced_stacks: true,
        ..Listeners::default()
    };
    let mut builder = Builder::new(source, Store::new(None)?, listeners);
    PerfData::open(File::open(capture.save()?)?)?.read(|record| builder.add(record))?;
    let (profile, mut paths) = (builder.take(), [Paths::new(), Paths::new()]);
    for (stack, weight) in &profile.traced_stacks {
        let return_address = |&frame: &u32| {
            let frame = profile.frames[frame as usize];
            let path = &*profile.function(frame.function).1.path;
            let mapping = log.mappings.iter().find(|mapping| mapping.path == *path);
            mapping.map_or(0, |mapping| {
                mapping.start + frame.offset - mapping.offset + 1
            })
        };
        let path = stack.frames[1..].iter().rev().map(return_address).collect();
        *paths[usize::from(stack.truncated)].entry(path).or_default() += weight.samples;
    }
    Ok(paths)
}

fn true_paths(log: &Log, instructions: impl IntoIterator<Item = u64>) -> Paths {
    let (mut calls, mut paths) = (Calls::new(log), Paths::new());
    for instruction in instructions {
        let path = calls.at(instruction);
        match paths.get_mut(path) {
            Some(count) => *count += 1,
            None => _ = paths.insert(path.to_vec(), 1),
        }
    }
    paths
}

/// Checks that no path is wrong, and returns the instructions whose path is truncated.
fn check_paths(log: &Log, capture: &Capture, truth: &Paths) -> Result<u64> {
    let [whole, truncated] = decoded_paths(log, capture)?;
    let cut: u64 = truncated.values().sum();
    ensure!(whole.values().sum::<u64>() + cut == capture.instructions);
    let wrong = whole
        .iter()
        .find(|(path, count)| truth.get(*path) < Some(count));
    ensure!(wrong.is_none(), "{wrong:x?}");
    let ends = truth
        .keys()
        .flat_map(|path| (0..=path.len()).map(|cut| &path[cut..]));
    let ends = BTreeSet::from_iter(ends);
    ensure!(truncated.keys().all(|path| ends.contains(&path[..])));
    Ok(cut)
}

fn truncated_instructions(log: &Log, capture: &Capture) -> Result<u64> {
    check_paths(
        log,
        capture,
        &true_paths(log, capture.traced.iter().cloned().flatten()),
    )
}

#[test]
fn a_trace_from_the_start_has_whole_stacks() -> Result<()> {
    check_each(|log, options| {
        same(
            &[truncated_instructions(
                log,
                &layout::per_thread(log, &options),
            )?],
            &[0],
        )
    })
}

#[test]
fn a_sample_gives_its_trace_the_callers_from_before() -> Result<()> {
    check_each(|log, options| {
        let sampling = Sampling::seeded(options.seed);
        let capture = layout::thread_samples_with_stacks(log, &options, sampling);
        // An indirect jump to a part of a function that has no name may have been a `longjmp`.
        let (cut, all) = (truncated_instructions(log, &capture)?, capture.instructions);
        println!("{}: {cut} of {all} instructions are truncated", log.comm());
        ensure!(cut < all / 10, "{cut} of {all}");
        Ok(())
    })
}

#[test]
fn what_overflows_cut_off_is_truncated_and_never_wrong() -> Result<()> {
    check_each(|log, options| {
        let options = Options {
            overflow_period: Some(20_000),
            ..options
        };
        let sampling = Sampling::seeded(options.seed);
        let capture = layout::thread_samples_with_stacks(log, &options, sampling);
        let cut = check_paths(log, &capture, &true_paths(log, 0..log.instructions()))?;
        ensure!((1..capture.instructions).contains(&cut));
        Ok(())
    })
}

/// The functions of `detours.cpp` on the way to each of its marks.
const DETOURS: [&str; 11] = [
    "_start;main;tail_callee;mark_tail",
    "_start;main;jumper;jumper;mark_jumped",
    "_start;main;catcher;guarded;mark_cleanup",
    "_start;main;catcher;mark_caught",
    "_start;main;signaller;handler;mark_handler",
    "_start;main;signaller;mark_signalled",
    "_start;main;signaller;mark_escaped",
    "[truncated];coroutine;mark_started",
    "[truncated];coroutine;yielder;mark_resumed",
    "_start;main;scheduler;mark_scheduled",
    "_start;main;mark_end",
];

#[test]
fn stacks_follow_tail_calls_longjmp_exceptions_signals_and_switches() -> Result<()> {
    if !rig::require_programs(&["qemu-x86_64", "g++"]) {
        return Ok(());
    }
    let is_own = |name: &&str| {
        let mut names = DETOURS.iter().flat_map(|path| path.split(';'));
        names.any(|own| own == *name) || ["tail_caller", "thrower"].contains(name)
    };
    for linking in ["-pie", "-static"] {
        let program = host::compile("detours.cpp", |source, program| {
            let mut compiler = Command::new("g++");
            compiler
                .args(["-O2", linking, "-o"])
                .args([program, source]);
            compiler
        })?;
        let log = Log::record(&[program.to_str().context("the path is not UTF-8")?], None)?;
        let file = layout::per_thread(&log, &Options::seeded(1)).save()?;
        let folded = Folded(decode(&file, "folded")?);
        ensure!(folded.count(|_| true) == log.instructions());

        let mut paths = BTreeSet::new();
        for (stack, _) in folded
            .stacks()
            .filter(|(stack, _)| stack.contains(";mark_"))
        {
            let frames =
                Vec::from_iter(stack.split(';').map(|name| name.trim_end_matches(".cold")));
            // No frame of the libraries is left over, but those that the signal interrupted.
            let from_main = frames.iter().skip(1).skip_while(|name| **name != "main");
            ensure!(
                stack.ends_with("mark_handler") || from_main.into_iter().all(is_own),
                "{stack}"
            );
            paths.insert(Vec::from_iter(frames.into_iter().filter(is_own)).join(";"));
        }
        ensure!(
            paths == BTreeSet::from(DETOURS.map(String::from)),
            "{linking}: {paths:#?}"
        );
    }
    Ok(())
}

#[test]
fn traced_shows_the_trace_in_place_of_the_samples() -> Result<()> {
    if !rig::require_programs(&["qemu-x86_64"]) {
        return Ok(());
    }
    let log = Log::record(tests::generator::programs::SORT, Some(1_000_000))?;
    let capture = layout::thread_samples(&log, &Options::default(), Sampling::seeded(0));
    let file = capture.save()?;
    let sampled = Folded(decode(&file, "folded")?);
    assert_eq!(sampled.count(|_| true), capture.samples.len() as u64);
    let traced = Folded(rig::output(decoder(&file, "folded").arg("--traced"))?);
    assert_eq!(traced.count(|_| true), capture.instructions);
    Ok(())
}
