//! Slow calls and waits of processes that the tests start.

mod agent;
mod calls;
mod mistakes;
mod waits;

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use serde_json::Value;
use tests::folded::Folded;
use tests::host::{Running, command, workload};
use tests::rig::output;

fn server() -> Result<PathBuf> {
    workload("server", &["-O2", "-pthread"])
}

fn start(program: &Path, mode: &str) -> Result<Running> {
    Running::start(Command::new(program).arg(mode))
}

/// `snapshot --when RULE` with more arguments.
fn when(rule: &str, arguments: &str) -> Command {
    let mut snapshot = command("snapshot --trace off --probe-budget 1000 --when");
    snapshot.arg(rule).args(arguments.split_whitespace());
    snapshot
}

/// What was caught in a running program.
struct Caught {
    report: String,
    stacks: Folded,
}

/// A busy machine makes other calls slow too, so several are caught. The program must survive.
fn catch(rule: &str, arguments: &str, program: &Path, mode: &str) -> Result<Caught> {
    let (mut target, folder) = (start(program, mode)?, tempfile::tempdir()?);
    let (pid, file) = (target.pid(), folder.path().join("slow.folded"));
    let report = output(when(rule, &format!("--pid {pid} --count 10 {arguments} -o")).arg(&file))?;
    ensure!(target.0.try_wait()?.is_none(), "the program ended");
    let stacks = Folded(std::fs::read_to_string(file)?);
    let durations: Vec<_> = report
        .lines()
        .filter_map(|line| line.split(" took ").nth(1))
        .collect();
    let is_slow = |rest: &&str| {
        rest.split_once("ms at")
            .is_none_or(|(time, _)| time.parse::<f64>().is_ok_and(|time| time >= 2.0))
    };
    ensure!(
        durations.len() == 10 && durations.iter().all(is_slow),
        "{report}"
    );
    ensure!(
        !durations.iter().any(|rest| rest.contains("µs at")),
        "{report}"
    );
    Ok(Caught { report, stacks })
}

impl Caught {
    /// Asserts that `function` is in the first row of `state`, and that stacks are whole.
    fn blames(&self, state: &str, function: &str) {
        let Self { report, stacks } = self;
        let row = report
            .lines()
            .find(|row| row.contains(&format!("%  {state} ")));
        assert!(row.is_some_and(|row| row.contains(function)), "{report}");
        assert!(
            stacks.with("[truncated]") * 10 <= stacks.with(""),
            "{}",
            stacks.0
        );
    }
}

fn json(snapshot: &mut Command) -> Result<Value> {
    Ok(serde_json::from_str(&output(snapshot)?)?)
}
