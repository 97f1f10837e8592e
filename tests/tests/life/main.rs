//! Processes that are brief, replace their code, lose their files or share their IDs. Any sample may
//! be truncated, and none may have a wrong frame.

mod churn;
mod containers;
mod doctor;
mod files;
mod narrow;
mod recordings;

use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::Result;
use tests::folded::Folded;
use tests::host::{Running, folded, require_sampling, snapshot};
use tests::twins;

/// Runs `test` with a folder that has the twins.
fn with_twins(test: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    if !require_sampling() {
        return Ok(());
    }
    // Not in /tmp, which is often a tmpfs, and that never reuses an inode.
    let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?;
    twins::install(folder.path())?;
    test(folder.path())
}

/// Profiles a `command` with each unwinder. At least `percent` of the samples must be whole and named.
fn check(command: &str, percent: u64) -> Result<()> {
    with_twins(|folder| {
        ["auto", "agent"].into_iter().try_for_each(|unwinder| {
            let mut snapshot = snapshot(&format!("--unwind {unwinder} -- {command}"));
            twins::check(&folded(snapshot.current_dir(folder))?, percent)
        })
    })
}

fn shell(folder: &Path, script: &str) -> Command {
    let mut shell = Command::new("sh");
    shell.args(["-ec", script]).current_dir(folder);
    shell
}

/// Profiles a workload that is ready, from when it is told to proceed until it ends.
fn attach(mut workload: Running) -> Result<Folded> {
    let mut snapshot = snapshot(&format!("--duration 2m --pid {}", workload.pid()));
    let agent = Running::start(snapshot.stdout(Stdio::piped()))?;
    agent.wait_for_sampling()?;
    workload.proceed()?;
    workload.finish()?;
    agent.finish().map(Folded)
}
