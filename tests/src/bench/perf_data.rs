//! `decode --format folded` beside `perf script`, on recordings that perf makes here.
//!
//! perf prints only what a flame graph needs, to nowhere, and is spared the folding.

use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use super::{Settings, median};
use crate::folded::Folded;
use crate::host::{command, workload};
use crate::rig::output;

/// Varied stacks in the interpreter, its extensions and the kernel, for some milliseconds.
const PYTHON: &str = "
import json, os, re, sys, time, zlib
while True:
    for folder, _, names in os.walk('/usr/lib'):
        text = json.dumps([(name, os.lstat(f'{folder}/{name}')) for name in names])
        zlib.compress(' '.join(re.findall('[a-z]+', text)).encode())
        if time.process_time() * 1000 > int(sys.argv[1]):
            sys.exit()
";

/// What a program took.
pub struct Cost {
    /// Its CPU time, in user space and in the kernel.
    pub seconds: f64,
    /// The most memory that it had resident.
    pub peak_mib: f64,
}

/// Runs `command` with its output discarded.
pub fn cost(command: &Command) -> Result<Cost> {
    // A child's peak starts at that of its parent, so a small program must be the parent.
    let mut timed = Command::new("/usr/bin/time");
    timed
        .arg("--format=%M")
        .arg(command.get_program())
        .args(command.get_args());
    let before = children_seconds();
    let ended = timed.stdout(Stdio::null()).output()?;
    let (seconds, errors) = (
        children_seconds() - before,
        String::from_utf8_lossy(&ended.stderr),
    );
    ensure!(ended.status.success(), "{command:?}: {errors}");
    let peak_kib: f64 = errors
        .lines()
        .last()
        .context("`time` printed nothing")?
        .parse()?;
    Ok(Cost {
        seconds,
        peak_mib: peak_kib / 1024.0,
    })
}

#[expect(unsafe_code, reason = "rustix has no `getrusage`")]
fn children_seconds() -> f64 {
    // SAFETY: zeros are a valid `rusage`, and the call writes only to it.
    let usage = unsafe {
        let mut usage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_CHILDREN, &raw mut usage);
        usage
    };
    let seconds = |time: libc::timeval| time.tv_sec as f64 + time.tv_usec as f64 / 1e6;
    seconds(usage.ru_utime) + seconds(usage.ru_stime)
}

pub(super) fn run(settings: &Settings) -> Result<()> {
    let deep = workload("stacks", &["-O2", "-fno-omit-frame-pointer", "-pthread"])?;
    let deep = deep.to_string_lossy();
    let (deep, python) = ([&*deep, "deep"], ["/usr/bin/python3", "-c", PYTHON]);
    let folder = tempfile::tempdir()?;
    let file = folder.path().join("perf.data");
    println!(
        "| Program | `perf record` | Samples | MiB | perf, s | Ours, s | Ratio | perf, MiB | Ours, MiB |"
    );
    println!("|---|---|--:|--:|--:|--:|--:|--:|--:|");
    for (name, program, flags) in [
        ("deep recursion", &deep[..], "-g -F 5000"),
        ("python3", &python, "-g -F 20000"),
        ("python3", &python, "-g -F 20000 -z"),
        ("python3", &python, "--call-graph dwarf -F 4000"),
    ] {
        for milliseconds in ["1000", "10000"] {
            let mut record = Command::new("perf");
            record.args("record --no-buildid-cache --no-bpf-event -e cpu-clock".split(' '));
            output(
                record
                    .args(flags.split(' '))
                    .arg("-o")
                    .arg(&file)
                    .args(program)
                    .arg(milliseconds),
            )?;
            println!(
                "| {name} | `{flags}` | {} |",
                compare(&file, &[], settings)?
            );
        }
    }
    Ok(())
}

/// A row of figures. `flags` are for `perf script`.
pub(super) fn compare(file: &Path, flags: &[&str], settings: &Settings) -> Result<String> {
    let script = |fields| {
        let mut perf = Command::new("perf");
        perf.args(["script", "--no-inline", "-F", fields, "-i"])
            .arg(file)
            .args(flags);
        perf
    };
    let (theirs, mut ours) = (script("comm,ip,sym"), command("decode --format folded"));
    let samples = Folded(output(ours.arg(file))?).with("");
    let by_perf = output(&mut script("tid"))?.split_whitespace().count() as u64;
    ensure!(
        samples == by_perf,
        "perf has {by_perf} samples, and we have {samples}"
    );

    let rounds = (0..settings.rounds.get()).map(|_| Ok([cost(&theirs)?, cost(&ours)?]));
    let rounds = rounds.collect::<Result<Vec<_>>>()?;
    let of = |figure: fn(&[Cost; 2]) -> f64| median(rounds.iter().map(figure));
    Ok(format!(
        "{samples} | {:.1} | {:.3} | {:.3} | {:.1}× | {:.0} | {:.0}",
        file.metadata()?.len() as f64 / f64::from(1 << 20),
        of(|[theirs, _]| theirs.seconds),
        of(|[_, ours]| ours.seconds),
        of(|[theirs, ours]| theirs.seconds / ours.seconds),
        of(|[theirs, _]| theirs.peak_mib),
        of(|[_, ours]| ours.peak_mib),
    ))
}
