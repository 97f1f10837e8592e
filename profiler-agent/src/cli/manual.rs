//! `completions` and `manual`: the command line, described for shells and for `man`.

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{Args, CommandFactory};
use clap_complete::Shell;

use super::Cli;

#[derive(Args)]
pub struct Completions {
    /// The shell
    shell: Shell,
}

#[derive(Args)]
pub struct Manual {
    /// Where the pages go
    folder: PathBuf,
}

impl Completions {
    pub fn execute(self) -> Result<ExitCode> {
        // The generator panics if a write fails.
        let (mut command, mut script) = (Cli::command(), Vec::new());
        let name = command.get_name().to_owned();
        clap_complete::generate(self.shell, &mut command, name, &mut script);
        std::io::stdout().write_all(&script)?;
        Ok(ExitCode::SUCCESS)
    }
}

impl Manual {
    pub fn execute(self) -> Result<ExitCode> {
        clap_mangen::generate_to(Cli::command(), &self.folder)
            .with_context(|| format!("cannot write in {}", self.folder.display()))?;
        Ok(ExitCode::SUCCESS)
    }
}
