//! Triggers in the file, their audit lines, and `probes = false`.

use std::process::Command;

use anyhow::Result;
use tests::host::{Running, Server, command, require_sampling, wait_until, workload};
use tests::rig::{agent, output, require_programs, workspace};

use crate::{refusal, reload, write};

const TRIGGER: &str = "[[trigger]]\nwhen = 'tick > 5ms'\n";

#[test]
fn triggers_are_reloaded_and_audited_and_one_setting_forbids_them() -> Result<()> {
    if !require_sampling() {
        return Ok(());
    }
    let target = Running::start(&mut Command::new(workload("ticker", &["-O1"])?))?;
    let (folder, pid) = (tempfile::tempdir()?, target.pid());
    let file = write(&folder.path().join("a.toml"), TRIGGER, 0o600)?;
    let agent = Server::start(command(&format!("run --pid {pid} --config")).arg(&file))?;
    let captured = format!("action=capture trigger=tick pid={pid} comm=ticker");
    wait_until("it captures", || Ok(agent.log()?.contains(&captured)))?;
    wait_until("it stores", || {
        Ok(agent.get("/api/captures")?.contains("tick"))
    })?;
    assert!(
        agent
            .log()?
            .contains("action=probe peer=settings when=\"tick > 5ms\" allowed=true")
    );

    let calls = || Ok::<_, anyhow::Error>(agent.scrape()?.0);
    let count = |text: &str| -> Option<f64> {
        let prefix = "profiler_trigger_duration_seconds_count{trigger=\"tick\"} ";
        text.lines()
            .find_map(|line| line.strip_prefix(prefix)?.parse().ok())
    };
    wait_until("calls are timed", || Ok(count(&calls()?) > Some(50.0)))?;
    let before = count(&calls()?);
    write(&file, format!("{TRIGGER}[sampling]\nfrequency = 11"), 0o600)?;
    assert!(reload(&agent)?.contains("reloaded"));
    assert!(count(&calls()?) >= before);

    let mut snapshot = command(&format!("snapshot --pid {pid} --state-dir"));
    snapshot
        .arg(&agent.state_dir)
        .args(["--when", "tick > 6ms"]);
    assert!(output(&mut snapshot)?.contains("tick"));
    assert!(agent.log()?.contains("when=\"tick > 6ms\" allowed=true"));

    write(&file, format!("probes = false\n{TRIGGER}"), 0o600)?;
    let line = reload(&agent)?;
    assert!(
        line.contains("a.toml:3: ") && line.contains("probes = false"),
        "{line}"
    );
    write(&file, "probes = false", 0o600)?;
    assert!(reload(&agent)?.contains("reloaded"));
    assert!(refusal(&mut snapshot)?.contains("probes = false"));
    assert!(agent.log()?.contains("when=\"tick > 6ms\" allowed=false"));
    Ok(())
}

#[test]
fn a_user_with_the_capabilities_of_the_unit_probes_the_function_of_another() -> Result<()> {
    if !require_sampling() || !require_programs(&["setpriv"]) {
        return Ok(());
    }
    let unit = std::fs::read_to_string(workspace().join("deploy/profiler-agent.service"))?;
    let granted = unit
        .lines()
        .filter_map(|line| line.strip_prefix("AmbientCapabilities="));
    let held = granted.collect::<Vec<_>>().join(" ");
    let held = held.replace("CAP_", "+").replace(' ', ",").to_lowercase();
    let target = Running::start(&mut Command::new(workload("ticker", &["-O1"])?))?;
    let flags = format!(
        "--reuid 4321 --regid 4321 --clear-groups --no-new-privs --bounding-set -all,{held} \
         --inh-caps {held} --ambient-caps {held}"
    );
    let (folder, mut user) = (tempfile::tempdir()?, Command::new("setpriv"));
    user.args(flags.split(' ')).arg(agent());
    user.args([
        "snapshot",
        "--when",
        "tick > 5ms",
        "--pid",
        &target.pid().to_string(),
    ]);
    let report = output(user.arg("--state-dir").arg(folder.path()))?;
    assert!(report.contains("tick < main"), "{report}");
    Ok(())
}
