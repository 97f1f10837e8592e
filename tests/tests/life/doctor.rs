//! `doctor --pid`.

use std::process::Command;

use anyhow::Result;
use tests::host::{Running, command, require_sampling, workload};
use tests::rig::{output, require_programs, workspace};

/// Requires that the process is of this `kind`, and fails just these checks. Whether the system's
/// libraries have symbols depends on the machine, so only the program's own count.
#[track_caller]
pub fn assert_lacks(process: &Running, kind: &str, expected: &[&str]) -> Result<()> {
    let report = output(&mut command(&format!("doctor --pid {}", process.pid())))?;
    let failed = report.lines().filter_map(|line| line.strip_prefix("no   "));
    let failed = failed.filter(|line| !line.starts_with("symbols") || line.contains(" stacks"));
    let failed: Vec<_> = failed.map(|line| line[..16].trim_end()).collect();
    assert!(report.contains(&format!(": {kind}\n")), "{report}");
    assert_eq!(failed, expected, "{report}");
    Ok(())
}

fn start(line: &str) -> Result<Running> {
    let mut shell = crate::shell(
        &workspace().join("tests/workloads"),
        &format!("exec {line}"),
    );
    Running::ready(&mut shell)
}

#[test]
fn native_programs() -> Result<()> {
    if !require_sampling() {
        return Ok(());
    }
    for (flag, lacks) in [
        ("-g", &[][..]),
        ("-s", &["symbols"]),
        ("-fno-asynchronous-unwind-tables", &["unwind rules"]),
    ] {
        let program = workload("stacks", &["-O2", "-pthread", flag])?;
        let process = Running::start(Command::new(program).args(["deep", "60000"]))?;
        tests::host::wait_until("it runs", || Ok(process.cpu_seconds()? > 0.0))?;
        assert_lacks(&process, "native code", lacks)?;
    }
    Ok(())
}

#[test]
fn runtimes() -> Result<()> {
    if !require_programs(&["node", "java"]) {
        return Ok(());
    }
    let node = start("node hot.js 60000")?;
    assert_lacks(&node, "Node.js", &["JIT names", "interpreter"])?;
    let flags = "--perf-basic-prof --interpreted-frames-native-stack";
    let node = start(&format!(
        "env NODE_OPTIONS='{flags}' node --logfile=/dev/null --no-logfile-per-isolate hot.js 60000"
    ))?;
    assert_lacks(&node, "Node.js", &[])?;
    std::fs::remove_file(format!("/tmp/perf-{}.map", node.pid()))?;
    drop(node);

    let java = start("java -XX:-UsePerfData -XX:+PreserveFramePointer Hot.java 60000")?;
    assert_lacks(&java, "the JVM", &["JIT names"])
}

#[test]
fn no_such_process() -> Result<()> {
    let error = output(&mut command("doctor --pid 99999999")).unwrap_err();
    assert!(error.to_string().contains("there is no process 99999999"));
    Ok(())
}
