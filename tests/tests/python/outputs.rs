//! Where Python's frames show, and what is said where there are none.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;
use tests::host::{Running, Server, command, folded, snapshot, wait_until};
use tests::rig::{cache, output, require_programs};

const BUSY: &str = "
class Worker:
    def spin(self, seconds):
        import time
        while time.process_time() < seconds: sum(range(999))
print(flush=True)
Worker().spin(float(__import__('sys').argv[1]))";

fn busy(python: &Path) -> Result<Running> {
    Running::ready(Command::new(python).args(["-c", BUSY, "120"]))
}

/// The samples in an interpreter by their outcome, and the log.
fn outcomes(flags: &str, python: &Path) -> Result<(Value, String)> {
    let mut snapshot = command(&format!(
        "snapshot --trace off --frequency 997 -f summary {flags} --"
    ));
    let ran = snapshot.arg(python).args(["-c", BUSY, "0.3"]).output()?;
    let summary: Value = serde_json::from_slice(&ran.stdout)?;
    Ok((
        summary["interpreted_by_outcome"].clone(),
        String::from_utf8(ran.stderr)?,
    ))
}

fn doctor(process: &Running) -> Result<String> {
    output(&mut command(&format!("doctor --pid {}", process.pid())))
}

#[test]
fn metrics_and_watched_functions() -> Result<()> {
    let Some(python) = crate::debian() else {
        return Ok(());
    };
    let target = busy(&python)?;
    let agent = Server::agent(&format!(
        "--trace off --pid {} --watch Worker.spin",
        target.pid()
    ))?;
    wait_until("Worker.spin has time", || {
        let scrape = agent.scrape()?;
        Ok(
            scrape.sum("watched_function_cpu_seconds_total", "Worker.spin") > 0.1
                && scrape.sum("stacks_interpreted_total", "\"named\"") > 10.0,
        )
    })?;
    let report = doctor(&target)?;
    assert!(
        report.contains("yes  interpreter     the frames of Python 3."),
        "{report}"
    );
    assert!(report.contains("yes  kernel"), "{report}");
    Ok(())
}

#[test]
fn pprof_has_files_and_lines() -> Result<()> {
    let Some(python) = crate::debian().filter(|_| require_programs(&["go"])) else {
        return Ok(());
    };
    let folder = tempfile::tempdir()?;
    let (script, profile) = (
        folder.path().join("busy.py"),
        folder.path().join("out.pb.gz"),
    );
    fs::write(&script, BUSY)?;
    let mut snapshot = command("snapshot --trace off --frequency 997 --inline -o");
    output(
        snapshot
            .arg(&profile)
            .arg("--")
            .arg(python)
            .arg(&script)
            .arg("0.3"),
    )?;
    let mut pprof = Command::new("go");
    pprof
        .env("GOCACHE", cache("go")?)
        .args(["tool", "pprof", "-traces", "-lines"]);
    let traces = output(pprof.arg(profile))?;
    assert!(
        traces.contains(&format!("Worker.spin {}:5\n", script.display())),
        "{traces}"
    );
    Ok(())
}

/// The agent may read its records only after the process has gone.
#[test]
fn scripts_that_live_100_ms() -> Result<()> {
    let Some(python) = crate::debian() else {
        return Ok(());
    };
    let line = r#"for n in 1 2 3 4 5 6 7 8; do "$0" -c "$1" 0.1; done"#;
    let profile = folded(snapshot("-- sh -c").arg(line).arg(python).arg(BUSY))?;
    let named = profile.with(";<module> (<string>:7);Worker.spin (<string>:5)");
    assert!(named * 2 > profile.with("python3;"), "{profile}");
    Ok(())
}

#[test]
fn unwinding_in_the_agent_says_that_it_has_no_python() -> Result<()> {
    let Some(python) = crate::debian() else {
        return Ok(());
    };
    let (outcomes, log) = outcomes("--unwind agent", &python)?;
    assert!(
        outcomes["unwound_by_agent"].as_u64() > Some(50),
        "{outcomes}"
    );
    assert_eq!(outcomes["named"], 0);
    assert!(log.contains("shows only native frames"), "{log}");
    Ok(())
}

/// The newest interpreter runs as well with other words in what it publishes.
#[test]
fn other_versions_and_builds_are_refused_by_name() -> Result<()> {
    let Some(python) = crate::newest() else {
        return Ok(());
    };
    let original = fs::read(&python)?;
    let mut cookies = memchr::memmem::find_iter(&original, b"xdebugpy");
    let published = cookies
        .find(|at| original[at + 11] == 3)
        .context("no offsets")?;
    for (offset, byte, reason) in [
        (
            10,
            99,
            "Python 3.99 shows only native frames: this version is not",
        ),
        (16, 1, "it is a free-threaded build"),
    ] {
        // Beside the original, where it finds its libraries.
        let copy = tempfile::NamedTempFile::new_in(python.parent().context("no folder")?)?;
        let copy = copy.into_temp_path();
        // Through another process, so that no child of this one inherits it open for writing.
        let patch = format!(
            r#"cp -p "$0" "$1" && printf '\{byte:o}' | dd status=none conv=notrunc bs=1 of="$1" seek=$2"#
        );
        output(
            Command::new("sh")
                .args(["-c", &patch])
                .arg(&python)
                .arg(&copy)
                .arg((published + offset).to_string()),
        )?;

        let (outcomes, log) = outcomes("", &copy)?;
        assert!(outcomes["unsupported"].as_u64() > Some(50), "{outcomes}");
        assert_eq!(outcomes["named"], 0);
        let report = doctor(&busy(&copy)?)?;
        assert!(
            log.contains(reason) && report.contains(reason),
            "{log}{report}"
        );
    }
    Ok(())
}

#[test]
fn waits_and_captures() -> Result<()> {
    let Some(python) = crate::debian() else {
        return Ok(());
    };
    const NAPS: &str =
        "import time\ndef nap(): time.sleep(0.02)\nprint(flush=True)\nwhile True: nap()";
    let target = Running::ready(Command::new(python).args(["-c", NAPS]))?;
    for flags in [
        "--off-cpu --duration 1s",
        "--when syscall:clock_nanosleep>1ms --count 25",
    ] {
        // A busy machine may take all of one attempt to see the process.
        wait_until("a wait has Python's frames", || {
            let profile = folded(&mut snapshot(&format!("--pid {} {flags}", target.pid())))?;
            let is_nap = |stack: &str| {
                stack.contains(";<module> (<string>:4);nap (<string>:2);")
                    && stack.contains("[blocked")
            };
            Ok(profile.count(is_nap) > 0)
        })?;
    }
    Ok(())
}
