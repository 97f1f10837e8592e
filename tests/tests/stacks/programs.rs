//! Programs that nobody built for this, counted from their very first sample.

use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use serde_json::Value;
use tests::host::{Running, command, go_workload, require_sampling, wait_until};
use tests::rig::{output, require_programs, workspace};

/// `snapshot` of `program`, with its summary on standard output.
fn snapshot(flags: &str, program: &str) -> Command {
    let mut snapshot = command(&format!(
        "snapshot --format summary --trace off --frequency 1999 {flags} -- {program}"
    ));
    snapshot.current_dir(workspace().join("tests/workloads"));
    snapshot
}

#[track_caller]
fn assert_whole(summary: &str, least_percent: f64) -> Result<()> {
    let summary: Value = serde_json::from_str(summary)?;
    let causes = summary["truncated_by_cause"]
        .as_object()
        .context("no causes")?;
    let (truncated, samples) = (
        causes.values().filter_map(Value::as_f64).sum::<f64>(),
        summary["samples"].as_f64().context("no samples")?,
    );
    let whole = 100.0 * (1.0 - truncated / samples);
    let test = std::thread::current();
    println!(
        "{}: {whole:.2}% of {samples} are whole; the agent unwound {}",
        test.name().unwrap_or_default(),
        summary["unwound_by_agent"]
    );
    assert!(
        samples >= 300.0 && whole >= least_percent,
        "{whole:.2}% of {samples}: {causes:?}"
    );
    Ok(())
}

fn check(needs: &str, snapshot: &mut Command, least_percent: f64) -> Result<()> {
    if require_sampling() && require_programs(&[needs]) {
        assert_whole(&output(snapshot)?, least_percent)
    } else {
        Ok(())
    }
}

#[test]
fn python() -> Result<()> {
    check(
        "/usr/bin/python3",
        &mut snapshot("", "/usr/bin/python3 busy.py"),
        99.5,
    )
}

#[test]
fn node() -> Result<()> {
    check("node", &mut snapshot("", "node busy.js"), 99.0)
}

#[test]
fn xz_with_threads() -> Result<()> {
    let script = "head -c 4M /dev/urandom | base64 | xz --threads 2 --block-size 1M | xz --test";
    check("xz", snapshot("--comm xz", "sh -c").arg(script), 99.5)
}

#[test]
fn git() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let script = "git init -q . && for n in $(seq 12); do seq $n 7 600000 > file$n; git add .; \
        git -c user.name=a -c user.email=a@example.org commit -qm $n; done; git gc -q --aggressive; git log -p > /dev/null";
    check(
        "git",
        snapshot("", "sh -c").arg(script).current_dir(&folder),
        99.5,
    )
}

#[test]
fn redis() -> Result<()> {
    if !require_sampling() || !require_programs(&["/usr/bin/redis-check-rdb", "redis-benchmark"]) {
        return Ok(());
    }
    let folder = tempfile::tempdir()?;
    // That is all that Debian's redis-server is, and its package would start a service.
    std::os::unix::fs::symlink(
        "/usr/bin/redis-check-rdb",
        folder.path().join("redis-server"),
    )?;
    let mut server = snapshot(
        "",
        "./redis-server --port 0 --unixsocket socket --loglevel warning --logfile log",
    );
    let server = Running::start(server.current_dir(&folder).stdout(Stdio::piped()))?;
    let socket = folder.path().join("socket");
    wait_until("redis listens", || Ok(UnixStream::connect(&socket).is_ok()))?;
    output(
        Command::new("redis-benchmark")
            .args(["-q", "-n", "30000", "-P", "8", "-r", "9999", "-s"])
            .arg(&socket),
    )?;
    output(
        Command::new("redis-cli")
            .arg("-s")
            .arg(&socket)
            .args(["shutdown", "save"]),
    )?;
    assert_whole(&server.finish()?, 99.5)
}

#[test]
fn stripped_go() -> Result<()> {
    if !require_programs(&["go"]) {
        return Ok(());
    }
    check(
        "go",
        snapshot("", "").arg(go_workload("busy", &["-ldflags=-s -w"])?),
        99.5,
    )
}

#[test]
fn rust() -> Result<()> {
    check("rustfmt", snapshot("", "sh -c").arg("for n in 1 2 3; do rustfmt --edition 2024 --emit stdout ../../profiler-agent/src/lib.rs; done > /dev/null"), 99.5)
}

#[test]
fn processes_that_live_20_ms() -> Result<()> {
    let script = "for n in $(seq 60); do /usr/bin/python3 -c 'sum(range(400000))'; done";
    check("/usr/bin/python3", snapshot("", "sh -c").arg(script), 95.0)
}

#[test]
fn in_steady_state_nearly_all_stacks_end_in_the_kernel() -> Result<()> {
    if !require_sampling() || !require_programs(&["xz"]) {
        return Ok(());
    }
    let mut xz = Command::new("xz");
    let xz = Running::start(
        xz.stdin(std::fs::File::open("/dev/urandom")?)
            .stdout(Stdio::null()),
    )?;
    let agent =
        tests::host::Server::agent(&format!("--pid {} --frequency 997 --trace off", xz.pid()))?;
    let after = |samples: f64| {
        wait_until("there are samples", || {
            Ok(agent.scrape()?.sum("stacks_unwound_total", "") > samples)
        })?;
        let scrape = agent.scrape()?;
        anyhow::Ok(["kernel", ""].map(|by| scrape.sum("stacks_unwound_total", by)))
    };
    let warm = after(500.0)?;
    let end = after(warm[1] + 1000.0)?;
    assert!(
        (end[0] - warm[0]) / (end[1] - warm[1]) >= 0.98,
        "from {warm:?} to {end:?}"
    );
    Ok(())
}

/// It has a frame that is larger than what eBPF hands over at first, and so much code that many
/// samples are handed over.
#[test]
fn rustc() -> Result<()> {
    let folder = tempfile::tempdir()?;
    std::fs::write(
        folder.path().join("large.rs"),
        tests::bench::sampling::large_program()?,
    )?;
    // At the default rate, since a loaded machine could not take its stacks any faster.
    let mut snapshot =
        command("snapshot -f summary --trace off --duration 5s -- rustc -O large.rs");
    check("rustc", snapshot.current_dir(&folder), 85.0)
}
