//! Workloads and agents on the machine that runs the tests. Only processes that a test started are
//! ever profiled here.

mod process;
mod prometheus;
mod server;
mod workload;

use std::process::Command;

use anyhow::Result;

pub use process::{Running, wait_until};
pub use prometheus::Prometheus;
pub use server::{Response, Server, http_get};
pub use workload::{compile, go_workload, workload};

use crate::folded::Folded;
use crate::rig::{agent, output, require, require_programs};

/// [`require`] for building workloads and sampling them.
#[must_use]
pub fn require_sampling() -> bool {
    require(rustix::process::geteuid().is_root(), "root, to load eBPF")
        && require_programs(&["gcc"])
}

/// The agent with these space-separated arguments.
pub fn command(arguments: &str) -> Command {
    let mut command = Command::new(agent());
    command.args(arguments.split_whitespace());
    command
}

/// `snapshot` to `folded`, at a rate that makes short runs meaningful.
pub fn snapshot(arguments: &str) -> Command {
    command(&format!(
        "snapshot --format folded --trace off --frequency 997 {arguments}"
    ))
}

/// Runs a [`snapshot`].
pub fn folded(snapshot: &mut Command) -> Result<Folded> {
    output(snapshot).map(Folded)
}
