//! `snapshot` of busy programs without frame pointers, beside `perf record --call-graph dwarf` and
//! `perf script`. Both attach to a running process, start-up and names included.

use std::fmt::Write;
use std::fs::{self, File};
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::Settings;
use super::perf_data::cost;
use crate::host::{Running, command};
use crate::rig::output;

const SECONDS: u32 = 10;
const PYTHON: &str = "import json, zlib\nwhile True: zlib.compress(json.dumps([str(n) for n in range(9999)]).encode())";
const NODE: &str =
    "for (;;) JSON.parse(JSON.stringify(Array.from({length: 9999}, (_, n) => `${n}`))).sort()";

pub(super) fn run(_: &Settings) -> Result<()> {
    let folder = tempfile::tempdir()?;
    fs::write(folder.path().join("large.rs"), large_program()?)?;
    println!(
        "| Program | Samples | Whole | Ended in the kernel | perf, s | Ours, s | Ratio | perf, MiB | Ours, MiB |"
    );
    println!("|---|--:|--:|--:|--:|--:|--:|--:|--:|");
    for program in [
        &["/usr/bin/python3", "-c", PYTHON][..],
        &["xz"],
        &["node", "-e", NODE],
        &["rustc", "-O", "-Ccodegen-units=1", "large.rs"],
    ] {
        let start = || {
            let mut target = Command::new(program[0]);
            target
                .args(&program[1..])
                .current_dir(&folder)
                .stdin(File::open("/dev/urandom")?);
            let target = Running::start(target.stdout(Stdio::null()))?;
            // perf misses the threads that start while it attaches.
            std::thread::sleep(std::time::Duration::from_millis(300));
            Ok(target)
        };
        let name = program[0].rsplit('/').next().unwrap_or_default();
        println!("| {name} | {} |", compare(start, folder.path())?);
    }
    Ok(())
}

fn compare(start: impl Fn() -> Result<Running>, folder: &Path) -> Result<String> {
    let (summary, data) = (folder.join("summary.json"), folder.join("perf.data"));
    let target = start()?;
    let flags = format!(
        "snapshot --trace off --pid {} --duration {SECONDS}s -o",
        target.pid()
    );
    let ours = cost(command(&flags).arg(&summary))?;
    let in_kernel_mib = ebpf_mib(command(&flags).arg("/dev/null"))?;
    drop(target);

    let target = start()?;
    let flags = format!(
        "record -N --no-bpf-event -e cpu-clock -F 97 --call-graph dwarf -p {} -o",
        target.pid()
    );
    let record = cost(
        Command::new("perf")
            .args(flags.split(' '))
            .arg(&data)
            .args(["sleep", &SECONDS.to_string()]),
    )?;
    drop(target);
    let script = cost(
        Command::new("perf")
            .args(["script", "--no-inline", "-F", "comm,ip,sym", "-i"])
            .arg(&data),
    )?;

    let by_perf = output(
        Command::new("perf")
            .args(["script", "-F", "tid", "-i"])
            .arg(&data),
    )?
    .split_whitespace()
    .count();
    ensure!(
        by_perf as u32 > 80 * SECONDS,
        "perf has only {by_perf} samples"
    );

    let summary: Value = serde_json::from_slice(&fs::read(summary)?)?;
    let count = |field: &str| {
        summary[field]
            .as_f64()
            .with_context(|| format!("no {field}"))
    };
    let truncated: f64 = summary["truncated_by_cause"]
        .as_object()
        .context("no causes")?
        .values()
        .filter_map(Value::as_f64)
        .sum();
    let (samples, theirs) = (count("samples")?, record.seconds + script.seconds);
    Ok(format!(
        "{samples} | {:.1}% | {:.1}% | {theirs:.2} | {:.2} | {:.1}× | {:.0} | {:.0} + {in_kernel_mib:.0}",
        100.0 * (1.0 - truncated / samples),
        100.0 * (1.0 - count("unwound_by_agent")? / samples),
        ours.seconds,
        theirs / ours.seconds,
        record.peak_mib.max(script.peak_mib),
        ours.peak_mib,
    ))
}

/// The memory of an agent's eBPF maps and programs, whose sizes are fixed when it starts.
fn ebpf_mib(snapshot: &mut Command) -> Result<f64> {
    let agent = Running::start(snapshot)?;
    agent.wait_for_sampling()?;
    let mut bytes = 0.0;
    for descriptor in fs::read_dir(format!("/proc/{}/fdinfo", agent.pid()))? {
        let facts = fs::read_to_string(descriptor?.path()).unwrap_or_default();
        bytes += facts
            .lines()
            .find_map(|line| line.strip_prefix("memlock:")?.trim().parse().ok())
            .unwrap_or(0.0);
    }
    Ok(bytes / f64::from(1 << 20))
}

/// Source that keeps rustc's front end and LLVM busy for longer than a measurement.
pub fn large_program() -> Result<String> {
    let (mut types, mut calls) = (String::new(), String::new());
    for n in 0..400 {
        writeln!(
            types,
            "#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)] struct T{n}(String, [u8; {n}]);"
        )?;
        writeln!(
            types,
            "fn f{n}() {{ println!(\"{{:?}}\", std::env::args().map(|a| T{n}(a, [0; {n}])).collect::<std::collections::BTreeSet<_>>()); }}"
        )?;
        write!(calls, "f{n}();")?;
    }
    Ok(format!("{types}fn main() {{ {calls} }}"))
}
