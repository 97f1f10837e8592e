//! Rules that cannot work, and what is said of them.

use std::path::Path;
use std::process::Command;

use anyhow::Result;
use tests::host::{Running, command, require_sampling};
use tests::rig::require_programs;

use crate::{server, start, when};

fn error(snapshot: &mut Command) -> Result<String> {
    let output = snapshot.output()?;
    assert!(
        !output.status.success() && output.stdout.is_empty(),
        "{output:?}"
    );
    Ok(String::from_utf8(output.stderr)?)
}

#[test]
fn an_unknown_name_gets_near_ones() -> Result<()> {
    if require_sampling() {
        let target = start(&server()?, "compute")?;
        let text = error(&mut when(
            "handle_requets > 2ms",
            &format!("--pid {}", target.pid()),
        ))?;
        assert!(
            text.contains("handle_request") && text.lines().count() == 1,
            "{text}"
        );
    }
    Ok(())
}

#[test]
fn a_python_function_is_refused() -> Result<()> {
    if require_sampling() && require_programs(&["/usr/bin/python3"]) {
        let python =
            Running::ready(Command::new("/usr/bin/python3").args(["-uc", "print(); input()"]))?;
        let text = error(&mut when(
            "app.views.index > 2ms",
            &format!("--pid {}", python.pid()),
        ))?;
        assert!(text.contains("Python"), "{text}");
    }
    Ok(())
}

#[test]
fn without_a_slow_call_the_longest_is_given_and_no_file_is_written() -> Result<()> {
    if require_sampling() {
        let folder = tempfile::tempdir()?;
        let file = folder.path().join("slow.pftrace");
        let text = error(
            when("handle_request > 100s", "-o")
                .arg(&file)
                .arg("--")
                .arg(server()?)
                .arg("once"),
        )?;
        assert!(
            text.contains("the longest of 1 calls of `handle_request` took"),
            "{text}"
        );
        assert!(!Path::new(&file).exists());
    }
    Ok(())
}

#[test]
fn a_function_that_is_called_too_often_is_disarmed() -> Result<()> {
    for rule in ["request_begins > 100s", "syscall:getppid > 100s"]
        .into_iter()
        .filter(|_| require_sampling())
    {
        let mut snapshot = command("snapshot --trace off --probe-budget 1 --when");
        let text = error(snapshot.args([rule, "--"]).arg(server()?).arg("hot"))?;
        assert!(
            text.contains("is disarmed") && text.contains("--probe-budget"),
            "{text}"
        );
    }
    Ok(())
}

#[test]
fn flags_that_do_not_fit_are_named() -> Result<()> {
    for (arguments, cause) in [
        ("--event page-faults", "another --event"),
        ("--when f>3ms", "two triggers for `f`"),
        ("--count 0", "--count"),
        ("--format perf -o /dev/null", "needs hardware trace"),
    ] {
        let text = error(&mut when("f > 2ms", &format!("{arguments} -- true")))?;
        assert!(text.contains(cause), "{text}");
    }
    Ok(())
}

#[test]
fn waits_between_requests_cost_nothing() -> Result<()> {
    if require_sampling() {
        let mut snapshot =
            command("snapshot --trace off --probe-budget 1 --duration 1500ms --when");
        let text = error(
            snapshot
                .args(["request_begins@1..request_ends@2 > 1s", "--"])
                .arg(server()?)
                .arg("idle"),
        )?;
        assert!(
            text.contains("the longest of") && !text.contains("disarmed"),
            "{text}"
        );
    }
    Ok(())
}
