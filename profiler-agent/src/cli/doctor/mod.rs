//! `doctor`: what can be done here, and how to enable the rest.

mod check;
mod machine;
mod process;
mod self_test;

use std::process::ExitCode;

use anyhow::Result;
use clap::Args;

#[derive(Args)]
pub struct Doctor {
    /// Say what this process lacks for whole, named stacks
    #[arg(long, short, value_name = "N")]
    pid: Option<u32>,
    /// Trace a known function with the trace hardware, and check the decoded path
    #[arg(long, conflicts_with = "pid")]
    self_test: bool,
}

impl Doctor {
    pub fn execute(self) -> Result<ExitCode> {
        match self.pid {
            Some(pid) => process::execute(pid),
            None if self.self_test => self_test::execute(),
            None => machine::execute(),
        }
    }
}
