//! `--since` on stored files, with no agent.

use std::path::PathBuf;

use anyhow::Result;
use tests::folded::Folded;
use tests::rig::{require_programs, workspace};

use crate::{pprof, snapshot};

/// A state directory as the first version wrote it. It must open for good, so it is never made anew.
/// From 03:00 on it has six busy minutes, an idle one, a gap of one, and half a busy one.
pub fn first_version() -> PathBuf {
    workspace().join("tests/tests/history/first-version")
}

const ALL: &str = "--since 2027-01-04T03:00:00Z --until 2027-01-04T03:08:30Z";
/// One CPU at 97 Hz.
const SAMPLES: u64 = 390 * 97;

#[test]
fn the_first_layout_still_opens() -> Result<()> {
    let printed = snapshot(&first_version(), &format!("{ALL} --format folded"))?;
    assert_eq!(
        printed.log,
        "covered 2027-01-04 03:00:00 to 03:08:30 UTC: 7m 30s, of which nothing was sampled for 1m\n\
         warning: gap of 1m: no record from 2027-01-04 03:07:00 to 03:08:00 UTC\n"
    );
    assert_eq!(Folded(printed.text()).with(""), SAMPLES);
    for (flags, stacks) in [
        ("--label namespace=shop", "web;main;serve 26190\n"),
        (
            "--exclude namespace=shop",
            "worker;main;sys_read_[k] 11640\n",
        ),
        (
            "--comm batch --uid 7 --pid 4000002",
            "worker;main;sys_read_[k] 11640\n",
        ),
        ("--cgroup /shop --comm batch", ""),
    ] {
        let printed = snapshot(&first_version(), &format!("{ALL} --format folded {flags}"))?;
        assert_eq!(printed.text(), stacks, "{flags}");
    }
    let part = "--since 2027-01-04T03:01:05Z --until 2027-01-04T03:01:20Z";
    let printed = snapshot(&first_version(), part)?;
    assert!(
        printed
            .log
            .starts_with("covered 2027-01-04 03:01:00 to 03:01:30 UTC: 30s\n")
    );
    assert!(printed.text().starts_with("2910 samples of cpu-clock"));
    Ok(())
}

#[test]
fn pprof_reads_a_merged_range_and_the_windows_themselves() -> Result<()> {
    if !require_programs(&["go"]) {
        return Ok(());
    }
    let folder = tempfile::tempdir()?;
    let merged = snapshot(&first_version(), &format!("{ALL} --format pprof"))?;
    std::fs::write(folder.path().join("merged.pb.gz"), merged.out)?;
    let windows = std::fs::read_dir(first_version().join("history/v1"))?.flatten();
    let windows = Vec::from_iter(windows.map(|at| at.path().display().to_string()));
    let windows = windows.iter().filter(|path| path.ends_with(".pb.gz"));
    for files in [vec!["merged.pb.gz"], windows.map(String::as_str).collect()] {
        let flags = ["-top", "-sample_index=samples", "-tagfocus=namespace=shop"];
        let top = pprof(folder.path(), &[&flags, &files[..]].concat())?;
        assert!(
            top.contains(&format!("for 26190, 69.23% of {SAMPLES} total")),
            "{top}"
        );
        assert!(!top.contains("profiler-agent"), "{top}");
    }
    Ok(())
}

#[test]
fn a_mistake_gets_one_line() -> Result<()> {
    let empty = tempfile::tempdir()?;
    for (state_dir, flags, cause) in [
        (empty.path(), "--since 1h", "there is no history in"),
        (
            &first_version(),
            "--since 2020-01-01 --until 2020-01-02",
            "is from 2027-01-04 03:00:00 to 03:08:30",
        ),
        (empty.path(), "--since yesterday", "expected a duration"),
        (
            empty.path(),
            "--since 5m --until 15m",
            "ends before it starts",
        ),
        (empty.path(), "--since 5m --exclude namespce=a", "namespace"),
        (empty.path(), "--until 5m", "--since"),
        (
            empty.path(),
            "--since 5m --frequency 10",
            "cannot be used with",
        ),
        (empty.path(), "--since 5m --format perf", "no perf.data"),
        (
            empty.path(),
            "--since 5m --format perfetto",
            "only the last minute",
        ),
    ] {
        let printed = snapshot(state_dir, flags)?;
        let is_one_line = printed.log.lines().count() == 1 && printed.log.contains(cause);
        assert!(
            !printed.succeeded && is_one_line,
            "{flags}: {}",
            printed.log
        );
    }
    Ok(())
}
