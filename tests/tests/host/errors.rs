//! Each mistake gets one line that names it, and a failing exit status.

use std::fs;
use std::net::TcpListener;
use std::process::Command;

use anyhow::Result;
use tests::host::{command, require_sampling};
use tests::rig::{agent, require_programs};

#[track_caller]
fn assert_refused(command: &mut Command, cause: &str) {
    let ended = command.output().expect("the agent starts");
    let errors = String::from_utf8_lossy(&ended.stderr);
    assert!(
        matches!(ended.status.code(), Some(1 | 2)),
        "{command:?}: {}",
        ended.status
    );
    assert!(
        errors.lines().count() == 1 && errors.starts_with("error: ") && errors.contains(cause),
        "{command:?}: {errors}"
    );
    assert!(ended.stdout.is_empty());
}

#[test]
fn bad_flags() {
    for (arguments, cause) in [
        (
            "snapshot --aux-sample-size 61441 -- true",
            "at most 61440 bytes",
        ),
        (
            "run --listen 127.0.0.1:0 --pid 0 --aux-sample-size 1M",
            "--aux-sample-size 1048576 is too large",
        ),
        ("snapshot --frequency 0 -- true", "--frequency 0"),
        ("snapshot --duration soon -- true", "such as 500ms"),
        ("snapshot --pid abc", "--pid"),
        ("snapshot --trace maybe", "auto, on, off"),
        ("snapshot --durtion 1", "--duration"),
        ("snapshot --cgroup no/such/group", "no/such/group"),
        ("snapshot --cgroup /proc", "not a cgroup"),
        (
            "snapshot -o /no/such/folder/a.svg -- true",
            "cannot write /no/such/folder/a.svg",
        ),
        ("snapshot -o a.png -- true", "extension .png"),
        ("run --pid 0 --max-series 10", "--max-series 10"),
        ("run --pid 0 --listen nonsense", "cannot listen on nonsense"),
    ] {
        assert_refused(&mut command(arguments), cause);
    }
}

#[test]
fn a_dead_pid() -> Result<()> {
    let mut child = Command::new("true").spawn()?;
    let (pid, id) = (
        child.id(),
        rustix::process::WaitId::Pid(rustix::process::Pid::from_child(&child)),
    );
    // A zombie keeps its ID from being reused.
    rustix::process::waitid(
        id,
        rustix::process::WaitIdOptions::EXITED | rustix::process::WaitIdOptions::NOWAIT,
    )?;
    assert_refused(
        &mut command(&format!("snapshot --pid {pid}")),
        &format!("--pid {pid}: no such process"),
    );
    child.wait()?;
    assert_refused(
        &mut command("run --listen 127.0.0.1:0 --pid 4194305"),
        "no such process",
    );
    Ok(())
}

#[test]
fn a_port_in_use() -> Result<()> {
    let taken = TcpListener::bind("127.0.0.1:0")?;
    let address = taken.local_addr()?;
    let mut run = command(&format!(
        "run --pid {} --listen {address}",
        std::process::id()
    ));
    assert_refused(
        &mut run,
        &format!("cannot listen on {address}: Address already in use"),
    );
    Ok(())
}

#[test]
fn missing_privileges() {
    if require_sampling() && require_programs(&["setpriv"]) {
        let mut unprivileged = Command::new("setpriv");
        unprivileged
            .args(["--bounding-set=-all", "--inh-caps=-all"])
            .arg(agent())
            .args(["snapshot", "--", "true"]);
        assert_refused(&mut unprivileged, "needs root, or CAP_BPF and CAP_PERFMON");
    }
}

#[test]
fn a_command_that_does_not_exist() {
    if require_sampling() {
        assert_refused(
            &mut command("snapshot --trace off -- no-such-program"),
            "cannot run no-such-program",
        );
    }
}

#[test]
fn a_file_that_is_not_perf_data_leaves_the_output_alone() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let (input, result) = (
        folder.path().join("input"),
        folder.path().join("result.txt"),
    );
    fs::write(&result, "kept")?;
    let header = [&b"PERFILE2"[..], &104u64.to_le_bytes()].concat();
    for (contents, cause) in [
        (&b"some text\n"[..], "not a perf.data file"),
        (b"", "it is empty"),
        (&header, "cut short"),
    ] {
        fs::write(&input, contents)?;
        assert_refused(command("decode").arg(&input).arg("-o").arg(&result), cause);
    }
    assert_refused(command("decode").arg(folder.path()), "it is a folder");
    assert_refused(
        command("decode").arg(folder.path().join("missing")),
        "No such file",
    );
    // The header of an empty recording in pipe mode.
    fs::write(&input, [&b"PERFILE2"[..], &16u64.to_le_bytes()].concat())?;
    assert_refused(
        command("decode").arg(&input).arg("-o").arg(&input),
        "would overwrite",
    );
    assert_eq!(fs::read_to_string(result)?, "kept");
    Ok(())
}
