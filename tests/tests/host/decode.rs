//! `decode` on other people's recordings, and on perf's of our own workload.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use serde_json::Value;
use tests::folded::Folded;
use tests::host::{Running, command, folded, require_sampling, wait_until};
use tests::rig::{corpus, output, require_programs};

use crate::with_frame_pointers;

fn record(flags: &str, data: &Path) -> Command {
    let mut perf = Command::new("perf");
    perf.args(["record", "--no-buildid-cache", "--no-bpf-event"]);
    perf.args(flags.split(' ')).arg("-o").arg(data);
    perf
}

fn summary(file: &Path) -> Result<Value> {
    Ok(serde_json::from_str(&output(
        command("decode -f summary").arg(file),
    )?)?)
}

#[test]
fn a_cut_file_yields_what_came_before_the_cut() -> Result<()> {
    let Some(whole) = corpus("intel-pt/quipper-intel_pt-4.14/perf.data.intel_pt-4.14") else {
        return Ok(());
    };
    let (bytes, cut) = (fs::read(&whole)?, tempfile::NamedTempFile::new()?);
    let (mut random, mut trace_bytes) = (fastrand::Rng::with_seed(5), 0);
    for step in 0..40 {
        fs::write(&cut, &bytes[..step * 4000 + random.usize(..4000)])?;
        let ended = command("decode -f summary").arg(cut.path()).output()?;
        let errors = String::from_utf8(ended.stderr)?;
        assert!(
            errors.contains("cut short") && ended.status.code() <= Some(1),
            "{errors}"
        );
        let found = serde_json::from_slice::<Value>(&ended.stdout)
            .ok()
            .and_then(|summary| summary["trace_bytes"].as_u64());
        assert!(found.unwrap_or(0) >= trace_bytes);
        trace_bytes = found.unwrap_or(0);
    }
    assert!(trace_bytes > 100_000);
    Ok(())
}

#[test]
fn a_damaged_record_costs_only_itself() -> Result<()> {
    let Some(whole) = corpus("perf-data/quipper-callgraph-3.8/perf.data.callgraph-3.8") else {
        return Ok(());
    };
    let (mut bytes, damaged) = (fs::read(&whole)?, tempfile::NamedTempFile::new()?);
    let word =
        |bytes: &[u8], at: usize| bytemuck::pod_read_unaligned::<u64>(&bytes[at..at + 8]) as usize;
    let mut record = word(&bytes, 40);
    while bytes[record] != 9 {
        record += word(&bytes, record) >> 48;
    }
    // Every field of the first sample, the length of its callchain among them.
    let size = word(&bytes, record) >> 48;
    bytes[record + 8..record + size].fill(0x7f);
    fs::write(&damaged, bytes)?;
    assert_eq!(summary(damaged.path())?["samples"], 1768 - 1);
    Ok(())
}

#[test]
fn a_recording_is_named_by_the_right_build_only() -> Result<()> {
    if !require_sampling() || !require_programs(&["perf"]) {
        return Ok(());
    }
    let folder = tempfile::tempdir()?;
    let (program, data) = (
        folder.path().join("layers"),
        folder.path().join("perf.data"),
    );
    output(
        Command::new("cp")
            .arg(with_frame_pointers("layers")?)
            .arg(&program),
    )?;
    output(record("-g -e cpu-clock", &data).arg(&program).arg("300"))?;

    let profile = folded(command("decode -f folded -").stdin(File::open(&data)?))?;
    let script = output(
        Command::new("perf")
            .args(["script", "-F", "comm,ip,sym", "-i"])
            .arg(&data),
    )?;
    assert_eq!(
        profile.with(";heavy") as usize,
        script.matches(" heavy\n").count(),
        "{profile}"
    );
    assert_eq!(
        profile.with(";vfs_read_[k]") as usize,
        script.matches(" vfs_read\n").count(),
        "{profile}"
    );
    assert!(profile.with(";main;outer;middle;heavy") > 0, "{profile}");

    let moved = folder.path().join("root").join(program.strip_prefix("/")?);
    fs::create_dir_all(moved.parent().context("no folder")?)?;
    fs::rename(&program, moved)?;
    fs::copy(with_frame_pointers("family")?, &program)?;
    let replaced = command("decode -f folded").arg(&data).output()?;
    assert!(String::from_utf8(replaced.stderr)?.contains("another build"));
    assert!(!String::from_utf8(replaced.stdout)?.contains(";main;"));
    let found = folded(
        command("decode -f folded --symfs")
            .arg(folder.path().join("root"))
            .arg(&data),
    )?;
    assert_eq!(found.with("heavy"), profile.with("heavy"));
    Ok(())
}

#[test]
fn each_form_that_perf_records_gives_the_samples_that_perf_finds() -> Result<()> {
    if !require_sampling() || !require_programs(&["perf"]) {
        return Ok(());
    }
    let (folder, program) = (tempfile::tempdir()?, with_frame_pointers("layers")?);
    for (index, (flags, event)) in [
        ("-g -e cpu-clock -z", "cpu-clock"),
        ("-g -e cpu-clock --threads", "cpu-clock"),
        ("-g -e cpu-clock --threads -z", "cpu-clock"),
        ("--call-graph dwarf -e cpu-clock -F 1000 -z", "cpu-clock"),
        (
            "-g -d -W -I --phys-data --sample-cpu -e cpu-clock,page-faults",
            "cpu-clock",
        ),
        ("-g --no-inherit -e {cpu-clock,task-clock}:S", "task-clock"),
    ]
    .into_iter()
    .enumerate()
    {
        let data = folder.path().join(index.to_string());
        output(record(flags, &data).arg(&program).arg("100"))?;
        let profile = folded(command("decode -f folded --event").arg(event).arg(&data))?;
        let mut perf = Command::new("perf");
        let script = output(
            perf.args(["script", "-G", "-F", "event,ip,sym", "-i"])
                .arg(&data),
        )?;
        let by_perf = |leaf| {
            script
                .lines()
                .filter(|line| line.contains(event) && line.ends_with(leaf))
                .count() as u64
        };
        let in_heavy = profile.count(|stack| stack.ends_with(";main;outer;middle;heavy"));
        assert!(
            in_heavy > 0 && in_heavy * 10 >= by_perf(" heavy") * 9,
            "{flags}: {profile}"
        );
        let ours = [
            profile.with(""),
            profile.count(|stack| stack.ends_with(";heavy")),
        ];
        assert_eq!(ours, [by_perf(""), by_perf(" heavy")], "{flags}: {profile}");
    }
    Ok(())
}

#[test]
fn a_killed_recorder_leaves_its_samples() -> Result<()> {
    if !require_sampling() || !require_programs(&["perf"]) {
        return Ok(());
    }
    let folder = tempfile::tempdir()?;
    let data = folder.path().join("perf.data");
    let recorder =
        Running::start(record("-g -m 8 -e cpu-clock", &data).arg(with_frame_pointers("layers")?))?;
    wait_until("perf has written samples", || {
        Ok(data.metadata().is_ok_and(|file| file.len() > 100_000))
    })?;
    drop(recorder);
    let ended = command("decode -f folded").arg(&data).output()?;
    let errors = String::from_utf8(ended.stderr)?;
    assert!(
        errors.contains("stopped at byte") && errors.contains("killed"),
        "{errors}"
    );
    assert!(Folded(String::from_utf8(ended.stdout)?).with(";middle;heavy") > 100);
    Ok(())
}

#[test]
fn decoding_stops_when_nothing_reads_the_output() -> Result<()> {
    let mut decode = command("decode -f branches -");
    let mut decode = Running::start(decode.stdin(Stdio::piped()).stdout(Stdio::piped()))?;
    // The header of a pipe and the end of a round, after which the input stays open.
    let input = decode.0.stdin.as_mut().context("it has no input")?;
    input.write_all(b"PERFILE2\x10\0\0\0\0\0\0\0\x44\0\0\0\0\0\x08\0")?;
    drop(decode.0.stdout.take());
    wait_until("it ends", || Ok(decode.0.try_wait()?.is_some()))?;
    decode.finish().map(drop)
}

#[test]
fn a_pipe_s_build_ids_are_heeded() -> Result<()> {
    if !require_sampling() || !require_programs(&["perf"]) {
        return Ok(());
    }
    let folder = tempfile::tempdir()?;
    let [program, plain, injected, mapped] =
        ["layers", "plain", "injected", "mapped"].map(|name| folder.path().join(name));
    output(
        Command::new("cp")
            .arg(with_frame_pointers("layers")?)
            .arg(&program),
    )?;
    for (flags, data) in [
        ("-g -e cpu-clock", &plain),
        ("-g -e cpu-clock --buildid-mmap", &mapped),
    ] {
        output(
            record(flags, "-".as_ref())
                .arg(&program)
                .arg("200")
                .stdout(File::create(data)?),
        )?;
    }
    let mut inject = Command::new("perf");
    inject.args(["inject", "-b"]).env("HOME", folder.path());
    output(
        inject
            .stdin(File::open(plain)?)
            .stdout(File::create(&injected)?),
    )?;

    let decode = |data| folded(command("decode -f folded -").stdin(File::open(data)?));
    assert!(decode(&injected)?.with(";main;") > 0);
    // `perf inject` 6.1 gives no ID for the kernel.
    assert!(decode(&mapped)?.with(";vfs_read_[k]") > 0);
    fs::copy(with_frame_pointers("family")?, &program)?;
    for data in [&injected, &mapped] {
        let ended = command("decode")
            .arg(data)
            .env("HOME", "/dev/null")
            .output()?;
        assert!(String::from_utf8(ended.stderr)?.contains("another build"));
    }
    Ok(())
}
