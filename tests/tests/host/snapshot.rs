//! `snapshot` as people use it.

use std::fs;
use std::io::Read;
use std::process::{Command, Stdio};

use anyhow::Result;
use rustix::process::Signal;
use serde_json::Value;
use tests::folded::Folded;
use tests::host::{Running, command, folded, require_sampling, snapshot, wait_until};
use tests::rig::{agent, output, require_programs};

use crate::with_frame_pointers;

#[test]
fn a_command_gives_named_user_and_kernel_stacks() -> Result<()> {
    if require_sampling() {
        let profile = folded(
            snapshot("--")
                .arg(with_frame_pointers("layers")?)
                .arg("800"),
        )?;
        let heavy = profile.with(";main;outer;middle;heavy") as f64 / profile.with("") as f64;
        assert!((0.6..0.9).contains(&heavy), "{profile}");
        let reading =
            |stack: &str| stack.contains(";main;outer;middle;") && stack.contains(";vfs_read_[k]");
        assert!(profile.count(reading) > 0, "{profile}");
        assert!(profile.comms().into_iter().eq(["layers"]), "{profile}");
    }
    Ok(())
}

#[test]
fn the_file_s_extension_picks_the_format() -> Result<()> {
    if !require_sampling() {
        return Ok(());
    }
    let (folder, layers) = (tempfile::tempdir()?, with_frame_pointers("layers")?);
    let written = |name: &str| -> Result<Vec<u8>> {
        let file = folder.path().join(name);
        assert_eq!(
            output(
                command("snapshot -F 997 -o")
                    .arg(&file)
                    .arg("--")
                    .arg(&layers)
                    .arg("100")
            )?,
            ""
        );
        Ok(fs::read(file)?)
    };
    let text = |name| Ok::<_, anyhow::Error>(String::from_utf8(written(name)?)?);
    assert!(
        text("a.txt")?
            .lines()
            .nth(3)
            .is_some_and(|line| line.contains('%'))
    );
    assert!(Folded(text("a.folded")?).with("middle;heavy") > 0);
    assert!(text("a.svg")?.contains("<title>heavy ("));
    let mut pprof = Vec::new();
    flate2::read::GzDecoder::new(&written("a.pb.gz")?[..]).read_to_end(&mut pprof)?;
    assert!(memchr::memmem::find(&pprof, b"heavy").is_some());

    let summary: Value = serde_json::from_str(&text("a.json")?)?;
    let sum = |field: &str| {
        summary[field]
            .as_object()
            .into_iter()
            .flatten()
            .filter_map(|(_, count)| count.as_u64())
            .sum::<u64>()
    };
    let kept = summary["samples"].as_u64().unwrap_or(0);
    assert!(
        kept > 0 && summary["seen"] == kept + sum("filtered_by_cause") + sum("lost_by_cause"),
        "{summary}"
    );
    assert_eq!(
        fs::read_dir(&folder)?.count(),
        5,
        "no temporary file is left"
    );
    Ok(())
}

#[test]
fn ctrl_c_keeps_what_was_gathered() -> Result<()> {
    if require_sampling() {
        let busy = Running::start(&mut Command::new(with_frame_pointers("layers")?))?;
        let agent = Running::start(
            snapshot(&format!("--duration 1h --pid {}", busy.pid())).stdout(Stdio::piped()),
        )?;
        agent.wait_for_sampling()?;
        let before = busy.cpu_seconds()?;
        wait_until("the workload has run", || {
            Ok(busy.cpu_seconds()? > before + 0.1)
        })?;
        agent.signal(Signal::INT)?;
        assert!(Folded(agent.finish()?).with("heavy") > 0);
    }
    Ok(())
}

#[test]
fn progress_shows_on_a_terminal_only() -> Result<()> {
    if require_sampling() && require_programs(&["script"]) {
        let busy = Running::start(&mut Command::new(with_frame_pointers("layers")?))?;
        let arguments = format!("snapshot --trace off --duration 700ms --pid {}", busy.pid());
        let line = format!("'{}' {arguments}", agent().display());
        let screen = output(
            Command::new("script")
                .args(["-qec", &line, "/dev/null"])
                .env("TERM", "xterm"),
        )?;
        assert!(
            screen.contains("of 700ms") && screen.contains("heavy"),
            "{screen}"
        );
        assert_eq!(String::from_utf8(command(&arguments).output()?.stderr)?, "");
    }
    Ok(())
}

#[test]
fn a_command_keeps_its_status_and_limits_and_stays_out_of_the_profile() -> Result<()> {
    if require_sampling() {
        let line = format!(
            "ulimit -Sn 99; '{}' snapshot -f summary --trace off -- sh -c 'ulimit -Sn; exit 3'",
            agent().display()
        );
        let ended = Command::new("sh").args(["-c", &line]).output()?;
        assert_eq!(
            (ended.status.code(), &ended.stderr[..]),
            (Some(3), &b"99\n"[..])
        );
        assert!(serde_json::from_slice::<Value>(&ended.stdout)?.is_object());
    }
    Ok(())
}

#[test]
fn a_command_that_outlasts_the_snapshot_ends_with_its_children() -> Result<()> {
    if require_sampling() {
        // Reading goes on for as long as any of them has the pipe.
        let mut snapshot = snapshot("--duration 200ms --");
        let ended = snapshot
            .args(["sh", "-c", "(sleep 20; echo outlived); true"])
            .output()?;
        assert!(ended.status.success() && !String::from_utf8(ended.stderr)?.contains("outlived"));
    }
    Ok(())
}

#[test]
fn inline_frames_never_come_from_a_file_that_was_overwritten() -> Result<()> {
    if require_sampling() {
        let folder = tempfile::tempdir()?;
        let [old, new] = ["layers", "stacks"]
            .map(|name| tests::host::workload(name, &["-O2", "-g", "-pthread"]));
        let script = "cp $0 program; sleep 0.1; ./program 200; sleep 0.3; cp $1 program";
        let mut snapshot = snapshot("--inline --comm program -- sh -c");
        let profile = folded(
            snapshot
                .arg(script)
                .arg(old?)
                .arg(new?)
                .current_dir(&folder),
        )?;
        let own = ["_start", "main", "outer", "middle", "heavy", "cpu_ms"];
        let is_foreign = |stack: &str| {
            stack.contains(";heavy")
                && stack
                    .split(';')
                    .skip_while(|frame| *frame != "main")
                    .take_while(|frame| *frame != "heavy")
                    .any(|frame| !own.contains(&frame))
        };
        assert!(
            profile.with(";heavy") > 0 && profile.count(is_foreign) == 0,
            "{profile}"
        );
    }
    Ok(())
}

#[test]
fn doctor_reports_what_works() -> Result<()> {
    if require_sampling() {
        let report = output(&mut command("doctor"))?;
        assert!(
            report.contains("yes  sampling") && report.contains(" hardware trace"),
            "{report}"
        );
    }
    Ok(())
}
