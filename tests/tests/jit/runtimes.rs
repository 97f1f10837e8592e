//! Real runtimes, with the flags of `docs/languages.md`. Inlining is off, so that the stack is known.

use std::path::Path;
use std::process::Command;

use anyhow::Result;
use tests::folded::Folded;
use tests::host::{command, folded, require_sampling, snapshot};
use tests::rig::{output, require_programs, workspace};

const NODE: &str = "node --interpreted-frames-native-stack --no-turbo-inlining";
const JAVA: &str = "java -XX:+PreserveFramePointer -XX:+UnlockDiagnosticVMOptions -XX:+DumpPerfMapAtExit \
    -XX:-Inline -XX:-UsePerfData";

/// Profiles a shell script in a container with its own `/tmp`, which has the workloads.
fn in_container(script: &str) -> Result<Folded> {
    let mut snapshot = snapshot("-- unshare --pid --fork --mount-proc sh -ec");
    let script = format!("mount -t tmpfs none /tmp; cp hot.js Hot.java /tmp; cd /tmp; {script}");
    folded(snapshot.arg(script).current_dir(workloads()))
}

fn workloads() -> std::path::PathBuf {
    workspace().join("tests/workloads")
}

/// Requires that nearly all samples in `inner` are whole stacks with `outer` and `native` above it.
#[track_caller]
fn assert_named(profile: &Folded, native: &str, outer: &str, inner: &str) {
    let whole = profile.count(|stack| {
        let frames: Vec<_> = stack.split(';').collect();
        let mut calls = frames.windows(2);
        calls.any(|call| call[0].contains(outer) && call[1].contains(inner))
            && stack.contains(native)
            && !stack.contains("[truncated]")
    });
    let all = profile.with(inner);
    println!("{inner}: {whole} of {all} are whole and named");
    assert!(
        whole >= 200 && whole * 100 >= all * 95,
        "{whole} of {all}: {profile}"
    );
}

fn node(flag: &str) -> Result<()> {
    if require_sampling() && require_programs(&["node"]) {
        let profile = in_container(&format!("exec {NODE} {flag} hot.js 500"))?;
        assert_named(&profile, ";_start;", "hotOuter", "hotInner");
    }
    Ok(())
}

#[test]
fn node_with_a_perf_map() -> Result<()> {
    node("--perf-basic-prof")
}

#[test]
fn node_with_a_jitdump() -> Result<()> {
    node("--perf-prof")
}

#[test]
fn java_with_a_map_that_is_written_at_exit() -> Result<()> {
    if require_sampling() && require_programs(&["java"]) {
        // An interpreted method has no name of its own, so these two are compiled at once.
        let flags =
            "-XX:CompileCommand=quiet -XX:CompileCommand=CompileThresholdScaling,Hot::*,0.001";
        let profile = in_container(&format!("exec {JAVA} {flags} Hot.java 1000"))?;
        assert_named(&profile, ";JavaMain;", "Hot.outer", "Hot.inner");
    }
    Ok(())
}

#[test]
fn java_that_outlasts_the_snapshot_is_named_too() -> Result<()> {
    if require_sampling() && require_programs(&["java"]) {
        let mut snapshot = snapshot("--duration 4s -- unshare --mount sh -ec");
        let script = format!("mount -t tmpfs none /tmp; exec {JAVA} Hot.java 600000");
        let profile = folded(snapshot.arg(script).current_dir(workloads()))?;
        assert!(profile.with("java.lang.") > 0, "{profile}");
    }
    Ok(())
}

#[test]
fn decode_reads_both_kinds_of_file() -> Result<()> {
    if !require_sampling() || !require_programs(&["node", "perf"]) {
        return Ok(());
    }
    for flag in ["--perf-basic-prof", "--perf-prof"] {
        let folder = tempfile::tempdir()?;
        let record = format!(
            r#"exec perf record -q -o perf.data -N -B -g -e cpu-clock:u --no-bpf-event \
                sh -c 'echo $$ > pid; exec {NODE} {flag} "$0" 300' "$0""#
        );
        let mut shell = Command::new("sh");
        shell.args(["-c", &record]).arg(workloads().join("hot.js"));
        output(shell.current_dir(&folder))?;
        let profile = folded(command("decode -f folded perf.data").current_dir(&folder));
        remove_map(folder.path())?;
        assert_named(&profile?, "", "hotOuter", "hotInner");
    }
    Ok(())
}

fn remove_map(folder: &Path) -> Result<()> {
    let pid = std::fs::read_to_string(folder.join("pid"))?;
    let _ = std::fs::remove_file(format!("/tmp/perf-{}.map", pid.trim()));
    Ok(())
}
