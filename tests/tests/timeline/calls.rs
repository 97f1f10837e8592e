//! Traced calls against those of the instruction log.

use std::collections::BTreeMap;
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use object::{Object, ObjectSymbol};
use profiler_agent::capture::{self, Status};
use profiler_agent::metrics::Metrics;
use profiler_agent::perf_data::PerfData;
use profiler_agent::profile::{Listeners, Profile, TracedCall};
use profiler_agent::record::Record;
use tests::generator::layout::{self, Capture, Sampling, Spacing};
use tests::generator::programs::check_each;
use tests::generator::pt::{MTC_PERIOD, Options, TSC_PER_CTC};
use tests::generator::{Exit, Log, nanoseconds};
use tests::reference::same;
use tests::scrape::Scrape;
use tests::{host, rig};

use crate::{builder, decode, timeline};

/// The generator's CPU takes so many ticks for an instruction, and for a stay in the kernel.
const TICKS: [u64; 2] = [3, 1000];

/// A call in the log.
#[derive(Debug)]
pub struct True {
    pub name: String,
    pub depth: u32,
    /// The numbers of its first instruction, and of the one after its last.
    span: [u64; 2],
    /// The system calls made before each of those.
    traps: [u64; 2],
}

impl True {
    fn nanoseconds(&self) -> u64 {
        let length = |[start, end]: [u64; 2]| end - start;
        ticks_to_ns(length(self.span) * TICKS[0] + length(self.traps) * TICKS[1])
    }
}

fn ticks_to_ns(ticks: u64) -> u64 {
    nanoseconds(ticks) - nanoseconds(0)
}

/// The log of `nested.c`, and its calls in the order in which they began.
pub fn nested() -> Result<Option<(Log, Vec<True>)>> {
    if !rig::require_programs(&["qemu-x86_64", "gcc"]) {
        return Ok(None);
    }
    let program = host::workload("nested", &["-O1", "-static", "-nostdlib", "-fno-pie"])?;
    let log = Log::record(&[program.to_str().context("the path is not UTF-8")?], None)?;
    let bytes = std::fs::read(program)?;
    let elf = object::File::parse(&*bytes)?;
    let names = elf
        .symbols()
        .map(|it| (it.address(), it.name().unwrap_or("")));
    let names = BTreeMap::from_iter(names);

    let (mut calls, mut open) = (Vec::<True>::new(), Vec::new());
    let all = log.instructions();
    let (mut executed, mut traps, mut entered) = (0, 0, Some(elf.entry()));
    for (block, next) in log.steps() {
        if let Some(address) = entered.take() {
            calls.push(True {
                name: names[&address].to_owned(),
                depth: open.len() as u32,
                span: [executed, all],
                traps: [traps; 2],
            });
            open.push(calls.len() - 1);
        }
        executed += block.addresses.len() as u64;
        match block.exit {
            Exit::Call(_) | Exit::IndirectCall => entered = Some(next),
            Exit::Syscall => traps += 1,
            Exit::Return => {
                let call = &mut calls[open.pop().context("a return has no call")?];
                (call.span[1], call.traps[1]) = (executed, traps);
            }
            _ => {}
        }
    }
    Ok(Some((log, calls)))
}

fn name<'a>(profile: &'a Profile, call: &TracedCall) -> &'a str {
    profile.function(call.function).0
}

/// Checks that each call lies within its caller, and after all that ended before it.
fn check_nesting(profile: &Profile) -> Result<()> {
    let mut threads = BTreeMap::<u32, Vec<&TracedCall>>::new();
    for call in &profile.timeline.calls {
        let open = threads.entry(call.tid).or_default();
        ensure!(call.start <= call.end && call.depth as usize <= open.len());
        for ended in open.drain(call.depth as usize..) {
            ensure!(ended.end <= call.start, "{ended:?} overlaps {call:?}");
        }
        if let Some(caller) = open.last() {
            let is_within = caller.start <= call.start && call.end <= caller.end;
            let are_cut_alike = caller.is_cut_at_start >= call.is_cut_at_start
                && caller.is_cut_at_end >= call.is_cut_at_end;
            ensure!(is_within && are_cut_alike, "{call:?} in {caller:?}");
        }
        open.push(call);
    }
    ensure!(!threads.is_empty(), "there are no calls");
    Ok(())
}

/// The calls that `capture` has instructions of, each with whether its start and its end are cut.
fn expected<'a>(capture: &Capture, truth: &'a [True]) -> Vec<(&'a True, [bool; 2])> {
    let mut windows: Vec<std::ops::Range<u64>> = Vec::new();
    for traced in &capture.traced {
        match windows.last_mut() {
            Some(last) if last.end == traced.start => last.end = traced.end,
            _ => windows.push(traced.clone()),
        }
    }
    let seen = windows.into_iter().flat_map(|window| {
        let within = move |call: &&True| call.span[0] <= window.end && window.start < call.span[1];
        truth.iter().filter(within).map(move |call| {
            let is_cut_at_start = call.span[0] <= window.start && window.start > 0;
            (
                call,
                [
                    is_cut_at_start,
                    window.end < call.span[1] || call.depth == 0,
                ],
            )
        })
    });
    seen.collect()
}

/// Checks every call, and returns the errors in the durations of the whole ones, in order of size.
fn check(capture: &Capture, truth: &[True]) -> Result<Vec<u64>> {
    let (profile, expected) = (timeline(capture)?, expected(capture, truth));
    check_nesting(&profile)?;
    let calls = &profile.timeline.calls;
    let last_root = calls.iter().rfind(|call| call.depth == 0);
    let found = calls.iter().map(|call| {
        let cuts = [call.is_cut_at_start, call.is_cut_at_end];
        // A sample in the outermost function has one frame, like a sample without a stack.
        let is_last =
            last_root.is_some_and(|root| root.is_cut_at_start && root.start <= call.start);
        (
            name(&profile, call),
            call.depth,
            cuts,
            call.is_anchored || is_last,
        )
    });
    let wanted = expected.iter();
    let wanted = wanted.map(|(call, cuts)| (&*call.name, call.depth, *cuts, true));
    same(&Vec::from_iter(found), &Vec::from_iter(wanted))?;
    let whole = std::iter::zip(calls, expected).filter(|(_, (_, cuts))| *cuts == [false; 2]);
    let errors =
        whole.map(|(call, (real, _))| (call.end - call.start).abs_diff(real.nanoseconds()));
    let mut errors = Vec::from_iter(errors);
    errors.sort_unstable();
    ensure!(errors.len() > 1000);
    Ok(errors)
}

fn timing(mtc: bool, cyc: bool) -> Options {
    Options {
        mtc,
        cyc,
        psb_period: 512,
        ..Options::default()
    }
}

#[test]
fn a_whole_trace_has_each_call_with_its_duration() -> Result<()> {
    let Some((log, truth)) = nested()? else {
        return Ok(());
    };
    let mtc_ns = ticks_to_ns(TSC_PER_CTC << MTC_PERIOD);
    // The median error and the worst. Without finer packets, a stay in the kernel can be misplaced.
    for (options, most) in [
        (timing(true, true), [30, 100]),
        (timing(true, false), [10, 2 * mtc_ns]),
        (timing(false, false), [10, 10 * mtc_ns]),
    ] {
        let errors = check(&layout::per_thread(&log, &options), &truth)?;
        let errors = [errors[errors.len() / 2], errors[errors.len() - 1]];
        println!("{errors:?} ns with {options:?}");
        ensure!(errors[0] <= most[0] && errors[1] <= most[1], "{errors:?}");
    }
    (0..8).try_for_each(|seed| {
        let options = Options::seeded(seed);
        check(&layout::per_thread(&log, &options), &truth)?;
        // Its CPUs number their instructions apart.
        let mut migrating = layout::per_cpu(&log, &options);
        migrating.traced = std::iter::once(0..migrating.instructions).collect();
        check(&migrating, &truth).map(drop)
    })
}

#[test]
fn snapshots_have_whole_paths_and_cut_only_what_crosses_an_edge() -> Result<()> {
    let Some((log, truth)) = nested()? else {
        return Ok(());
    };
    for spacing in [Spacing::Overlapping, Spacing::Gaps] {
        for seed in 0..4 {
            let options = Options {
                seed,
                ..timing(seed > 0, seed > 1)
            };
            let sampling = Sampling {
                size: 4096,
                spacing,
            };
            let capture = layout::thread_samples_with_stacks(&log, &options, sampling);
            let errors = check(&capture, &truth).context(format!("{spacing:?} {seed}"))?;
            ensure!(errors[errors.len() / 2] <= 30, "{errors:?}");
        }
    }
    Ok(())
}

#[test]
fn calls_stay_in_order_when_profiles_are_taken_between_snapshots() -> Result<()> {
    let Some((log, truth)) = nested()? else {
        return Ok(());
    };
    let sampling = Sampling {
        size: 4096,
        spacing: Spacing::Overlapping,
    };
    let file = layout::thread_samples_with_stacks(&log, &timing(false, false), sampling).save()?;
    let listeners = Listeners {
        timeline: true,
        ..Listeners::default()
    };
    let (mut builder, mut all) = (builder(listeners)?, Profile::default());
    PerfData::open_path(&file)?.read(|record| {
        let is_sample = matches!(record, Record::Sample(_));
        builder.add(record);
        if is_sample {
            all.absorb(&builder.take(), true, |_| true);
        }
    })?;
    check_nesting(&all)?;
    let begun = all
        .timeline
        .calls
        .iter()
        .filter(|call| !call.is_cut_at_start);
    assert_eq!(begun.count(), truth.len());
    Ok(())
}

#[test]
fn without_a_stack_or_times_calls_say_so() -> Result<()> {
    let Some((log, _)) = nested()? else {
        return Ok(());
    };
    let options = Options {
        tsc: false,
        ..timing(false, false)
    };
    let sampling = Sampling {
        size: 2048,
        spacing: Spacing::Gaps,
    };
    let profile = timeline(&layout::thread_samples(&log, &options, sampling))?;
    check_nesting(&profile)?;
    let (samples, calls) = (&profile.timeline.spans, &profile.timeline.calls);
    // The first snapshot holds the start of the program.
    let later = calls.iter().filter(|call| call.start > samples[0].start);
    ensure!(later.clone().count() > 100);
    for call in later {
        ensure!(!call.is_anchored && !call.is_timed, "{call:?}");
        let ends_at_sample = samples.iter().any(|sample| sample.start == call.end);
        ensure!(ends_at_sample || !call.is_cut_at_end, "{call:?}");
    }
    Ok(())
}

#[test]
fn calls_of_real_programs_nest_through_overflows_and_switches() -> Result<()> {
    check_each(|log, options| {
        let sampling = Sampling::seeded(options.seed);
        let lossy = Options {
            overflow_period: Some(20_000),
            ..options.clone()
        };
        let capture = match options.seed % 4 {
            0 => layout::per_cpu(log, &options),
            1 => layout::thread_samples_with_stacks(log, &lossy, sampling),
            2 => layout::shared_cpu_samples([log, log], &options, sampling),
            _ => layout::per_thread(log, &lossy),
        };
        let profile = timeline(&capture)?;
        check_nesting(&profile)?;
        if options.seed % 4 != 0 {
            return Ok(());
        }
        // Each call instruction begins a call, and so may a jump.
        let is_call = |exit| matches!(exit, Exit::Call(_) | Exit::IndirectCall);
        let made = log.steps().filter(|(block, _)| is_call(block.exit)).count();
        let counted: u64 = profile.traced.values().map(|traced| traced.calls).sum();
        let found = profile.timeline.calls.len();
        ensure!(
            (made..=counted as usize + 1).contains(&found),
            "{found} {made} {counted}"
        );
        Ok(())
    })
}

#[test]
fn calls_end_at_tail_calls_longjmp_exceptions_and_signals() -> Result<()> {
    if !rig::require_programs(&["qemu-x86_64", "g++"]) {
        return Ok(());
    }
    let program = host::compile("detours.cpp", |source, program| {
        let mut compiler = Command::new("g++");
        compiler
            .args(["-O2", "-static", "-o"])
            .args([program, source]);
        compiler
    })?;
    let log = Log::record(&[program.to_str().context("the path is not UTF-8")?], None)?;
    let profile = timeline(&layout::per_thread(&log, &timing(true, true)))?;
    check_nesting(&profile)?;
    let (mut path, mut marks) = (Vec::new(), Vec::new());
    for call in &profile.timeline.calls {
        path.truncate(call.depth as usize);
        path.push(name(&profile, call));
        let from_main = path.iter().copied().skip_while(|name| *name != "main");
        marks.extend(
            name(&profile, call)
                .starts_with("mark_")
                .then(|| Vec::from_iter(from_main).join(";")),
        );
    }
    for mark in [
        "main;tail_callee;mark_tail",
        "main;jumper;jumper;mark_jumped",
        "main;catcher;guarded;mark_cleanup",
        "main;catcher;mark_caught",
        "main;signaller;mark_signalled",
        "main;signaller;mark_escaped",
        "main;mark_end",
    ] {
        ensure!(
            marks.iter().any(|found| found == mark),
            "{mark} in {marks:#?}"
        );
    }
    Ok(())
}

#[test]
fn a_watched_function_has_a_histogram_of_its_whole_calls() -> Result<()> {
    let Some((log, truth)) = nested()? else {
        return Ok(());
    };
    let sampling = Sampling {
        size: 2048,
        spacing: Spacing::Gaps,
    };
    let capture = layout::thread_samples_with_stacks(&log, &timing(true, true), sampling);
    let watched = ["request", "serve"].map(String::from);
    let listeners = Listeners {
        watched: &watched,
        ..Listeners::default()
    };
    let profile = decode(&capture, listeners)?;
    ensure!(profile.timeline.calls.is_empty() && profile.timeline.spans.is_empty());
    let scrape = |may_trace| {
        let mut metrics = Metrics::new(500, &watched, &capture::Sampling::default(), may_trace)?;
        metrics.update(&profile, &Status::default(), Instant::now());
        metrics.render(None, Instant::now()).map(Scrape)
    };
    ensure!(!scrape(false)?.mentions("duration"));
    let (scrape, expected) = (scrape(true)?, expected(&capture, &truth));
    let value = |series: &str| {
        let series = format!("profiler_watched_function_{series} ");
        let value = scrape.0.lines().find_map(|line| line.strip_prefix(&series));
        value
            .and_then(|value| value.parse::<f64>().ok())
            .context(series)
    };
    for function in &watched {
        let those = |cuts| {
            let matching = expected
                .iter()
                .filter(move |it| it.0.name == *function && it.1 == cuts);
            matching.map(|(call, _)| call.nanoseconds() as f64 / 1e9)
        };
        let label = format!("function=\"{function}\"");
        for (cause, cuts) in [
            ("start", [true, false]),
            ("end", [false, true]),
            ("both", [true; 2]),
        ] {
            let series = format!("cut_calls_total{{cause=\"{cause}\",{label}}}");
            assert_eq!(value(&series)?, those(cuts).count() as f64, "{series}");
        }
        let whole = those([false; 2]);
        let count = value(&format!("duration_seconds_count{{{label}}}"))?;
        let sum = value(&format!("duration_seconds_sum{{{label}}}"))?;
        assert_eq!(count, whole.clone().count() as f64);
        ensure!((count > 20.0) == (function == "request"), "{scrape}");
        ensure!((sum - whole.sum::<f64>()).abs() <= sum / 50.0, "{scrape}");
    }
    let many = Vec::from_iter((0..30).map(|number| format!("f{number}")));
    let too_few = Metrics::new(500, &many, &capture::Sampling::default(), true);
    ensure!(too_few.is_err_and(|error| error.to_string().contains("histogram")));
    Ok(())
}
