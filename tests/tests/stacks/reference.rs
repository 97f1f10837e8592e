//! Our frames against those of perf's unwinder, on the same captured stacks.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use profiler_agent::image::Source;
use profiler_agent::perf_data::PerfData;
use profiler_agent::profile::Builder;
use profiler_agent::unwind::Store;
use tests::host::{require_sampling, workload};
use tests::rig::{output, require_programs, workspace};

/// How often each stack of user frames was sampled. A frame is a file and an offset, leaf first.
type Stacks = BTreeMap<Vec<(String, u64)>, u64>;

fn ours(file: &Path) -> Result<Stacks> {
    let data = PerfData::open(File::open(file)?)?;
    let source = Source::Recording {
        symfs: None,
        kcore: None,
        build_ids: data.origin().build_ids.clone(),
    };
    let mut builder = Builder::new(source, Store::new(None)?, Default::default());
    data.read(|record| builder.add(record))?;
    let (profile, mut stacks) = (builder.take(), Stacks::new());
    for (stack, weight) in &profile.stacks {
        let frames = stack
            .frames
            .iter()
            .map(|&frame| profile.frames[frame as usize]);
        let frames = frames.map(|frame| {
            (
                profile.function(frame.function).1.path.to_string(),
                frame.offset,
            )
        });
        *stacks.entry(frames.collect()).or_default() += weight.samples;
    }
    Ok(stacks)
}

fn perfs(file: &Path) -> Result<Stacks> {
    let script = output(
        Command::new("perf")
            .args([
                "script",
                "--no-inline",
                "--max-stack=1024",
                "-F",
                "ip,dso",
                "-i",
            ])
            .arg(file),
    )?;
    let mut stacks = Stacks::new();
    for sample in script
        .split("\n\n")
        .filter(|sample| !sample.trim().is_empty())
    {
        let frames = sample.trim().lines().filter_map(|line| {
            let (offset, path) = line.trim().split_once(" (")?;
            Some((
                path.strip_suffix(')')?.to_owned(),
                u64::from_str_radix(offset, 16).ok()?,
            ))
        });
        *stacks.entry(frames.collect()).or_default() += 1;
    }
    Ok(stacks)
}

fn compare(command: &[&str]) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let file = folder.path().join("perf.data");
    let mut record = Command::new("perf");
    record.args("record --no-buildid-cache --no-bpf-event -F 300 -e cpu-clock:u --call-graph dwarf,65528 -o".split(' '));
    output(
        record
            .arg(&file)
            .args(command)
            .current_dir(workspace().join("tests/workloads")),
    )?;

    // perf gives up where there are no rules, as in the dynamic linker's start, so it can only confirm
    // the frames that it has. No stack that it has may be missing or differ.
    let (ours, perfs) = (ours(&file)?, perfs(&file)?);
    for (stack, count) in &perfs {
        let found: u64 = ours
            .iter()
            .filter(|(own, _)| own.starts_with(stack))
            .map(|(_, count)| count)
            .sum();
        assert!(
            found >= *count,
            "perf has {count} of {stack:x?}, and we have {:x?}",
            ours.keys().find(|own| own.first() == stack.first())
        );
    }
    let equal: u64 = ours
        .iter()
        .map(|(stack, count)| perfs.get(stack).map_or(0, |other| *count.min(other)))
        .sum();
    let samples: u64 = ours.values().sum();
    println!("{command:?}: {equal} of {samples} stacks are equal");
    assert!(samples == perfs.values().sum::<u64>() && samples > 30 && equal * 100 >= samples * 97);
    Ok(())
}

#[test]
fn frames_equal_those_of_perf() -> Result<()> {
    if require_sampling() && require_programs(&["perf", "/usr/bin/python3", "xz"]) {
        compare(&["/usr/bin/python3", "busy.py"])?;
        compare(&["xz", "--keep", "--stdout", "/usr/bin/perf"])?;
        let stacks = workload("stacks", &["-O2", "-fomit-frame-pointer", "-pthread"])?;
        for mode in ["deep", "signals", "realigned"] {
            compare(&[&stacks.to_string_lossy(), mode, "300"])?;
        }
    }
    Ok(())
}
