//! What Go's pprof makes of our profiles.

use std::path::Path;
use std::process::Command;

use anyhow::Result;
use tests::host::{command, require_sampling};
use tests::rig::{cache, output, require_programs};

use crate::shell;

fn record(folder: &Path, flags: &str) -> Result<String> {
    let arguments = format!("snapshot --trace off --frequency 997 {flags} -o out.pb.gz -- ./named");
    output(command(&arguments).current_dir(folder))
}

/// The stacks as pprof prints them, on one line.
fn traces(folder: &Path, arguments: &[&str]) -> Result<String> {
    let mut pprof = Command::new("go");
    pprof.env("GOCACHE", cache("go")?).current_dir(folder);
    let traces = output(
        pprof
            .args(["tool", "pprof", "-traces"])
            .args(arguments)
            .arg("out.pb.gz"),
    )?;
    Ok(traces.split_whitespace().collect::<Vec<_>>().join(" "))
}

#[test]
fn a_stripped_program_is_named_later() -> Result<()> {
    if !require_sampling() || !require_programs(&["go"]) {
        return Ok(());
    }
    // Go's pprof misses `main` if gcc moves it to a section of its own.
    for flags in ["-pie", "-no-pie", "-no-pie -Wl,-z,noseparate-code"] {
        let folder = shell(&format!(
            "gcc -O2 -g -fno-reorder-functions {flags} $WORKLOADS/named.c -o full; strip full -o named"
        ))?;
        record(folder.path(), "")?;
        let unnamed = traces(folder.path(), &["-symbolize=none"])?;
        assert!(
            unnamed.contains("named+0x") && !unnamed.contains("outer"),
            "{unnamed}"
        );
        let named = traces(folder.path(), &["full"])?;
        assert!(named.contains(" outer main "), "{flags}: {named}");
    }
    Ok(())
}

#[test]
fn inlined_functions_are_lines_of_one_location() -> Result<()> {
    if !require_sampling() || !require_programs(&["go"]) {
        return Ok(());
    }
    let folder = shell("gcc -O2 -g $WORKLOADS/named.c -o named")?;
    record(folder.path(), "--inline")?;
    let stacks = traces(folder.path(), &["-symbolize=none"])?;
    assert!(
        stacks.contains("inner (inline) middle (inline) outer main"),
        "{stacks}"
    );
    let lines = traces(folder.path(), &["-symbolize=none", "-lines"])?;
    assert!(lines.contains("named.c:8 (inline) middle "), "{lines}");
    Ok(())
}
