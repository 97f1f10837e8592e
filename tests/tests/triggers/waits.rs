//! `--off-cpu`.

use anyhow::{Context, Result};
use tests::folded::Folded;
use tests::host::{Running, command, folded, require_sampling, snapshot};

use crate::{json, server};

#[test]
fn time_on_and_off_the_cpu_adds_up_to_wall_time() -> Result<()> {
    if !require_sampling() {
        return Ok(());
    }
    let mut run = command("snapshot --trace off --off-cpu --frequency 997 --format summary --");
    let output = run.arg(server()?).arg("mix").output()?;
    let (said, summary) = (
        String::from_utf8(output.stderr)?,
        serde_json::from_slice::<serde_json::Value>(&output.stdout)?,
    );
    let wall: f64 = said
        .lines()
        .find_map(|line| line.strip_prefix("wall "))
        .context(said.clone())?
        .parse()?;
    let times = summary["nanoseconds_by_state"]
        .as_object()
        .context("no times")?;
    let total: f64 = times.values().filter_map(|time| time.as_f64()).sum();
    assert!((total / wall - 1.0).abs() < 0.05, "{wall} ns: {summary}");
    assert!(
        times["blocked"].as_f64() > Some(6e8) && times["running"].as_f64() > Some(1e8),
        "{summary}"
    );
    Ok(())
}

#[test]
fn long_waits_have_their_own_stacks_amid_a_storm_of_short_ones() -> Result<()> {
    if require_sampling() {
        let stacks: Folded = folded(snapshot("--off-cpu --").arg(server()?).arg("storm"))?;
        // Two waits of 300 ms, in units of a sample. Each may stand for 10 ms of short ones too.
        let long = stacks.count(|stack| {
            stack.contains(";main;long_nap;") && stack.ends_with("[blocked: clock_nanosleep]")
        });
        assert!((590..=630).contains(&long), "{}", stacks.0);
        let short = stacks.count(|stack| stack.contains(";main;short_nap"));
        assert!(short > 1200, "{}", stacks.0);
    }
    Ok(())
}

#[test]
fn a_wait_that_outlasts_the_snapshot_counts_until_its_end() -> Result<()> {
    if require_sampling() {
        let summary = json(&mut command(
            "snapshot --trace off --off-cpu --format summary --duration 1s -- sleep 60",
        ))?;
        let blocked = summary["nanoseconds_by_state"]["blocked"]
            .as_f64()
            .unwrap_or(0.0);
        assert!((5e8..2e9).contains(&blocked), "{summary}");
    }
    Ok(())
}

#[test]
fn the_waits_of_other_processes_are_left_out() -> Result<()> {
    if require_sampling() {
        let _other = crate::start(&server()?, "compute")?;
        let mut shell = std::process::Command::new("sh");
        let shell = Running::start(shell.args(["-c", "while :; do sleep 0.05; done"]))?;
        let stacks = folded(&mut snapshot(&format!(
            "--off-cpu --duration 1s --pid {}",
            shell.pid()
        )))?;
        assert!(
            stacks.comms().into_iter().eq(["sh", "sleep"]),
            "{}",
            stacks.0
        );
        assert!(stacks.with("[blocked: wait4]") > 0, "{}", stacks.0);
    }
    Ok(())
}
