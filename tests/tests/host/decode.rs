//! `decode` on other people's recordings, and on perf's of our own workload.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;
use tests::host::{command, folded, require_sampling};
use tests::rig::{corpus, output, require_programs};

use crate::with_frame_pointers;

fn summary(file: &Path) -> Result<Value> {
    Ok(serde_json::from_str(&output(
        command("decode -f summary").arg(file),
    )?)?)
}

#[test]
fn public_files_have_the_sample_counts_that_perf_gives() -> Result<()> {
    let Some(table) = corpus("sample-counts.tsv") else {
        return Ok(());
    };
    let rows = fs::read_to_string(&table)?;
    for row in rows
        .lines()
        .skip(1)
        .filter(|row| !row.contains("compressed"))
    {
        let (name, samples) = row.split_once('\t').context("a row has two columns")?;
        assert_eq!(
            summary(&table.with_file_name(name))?["samples"],
            samples.parse::<u64>()?,
            "{name}"
        );
    }
    Ok(())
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
    let mut record = Command::new("perf");
    record.args([
        "record",
        "--no-buildid-cache",
        "--no-bpf-event",
        "-g",
        "-e",
        "cpu-clock",
        "-o",
    ]);
    output(record.arg(&data).arg(&program).arg("300"))?;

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
