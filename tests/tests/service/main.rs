//! `run` as a service: its file, its state directory, who may ask it what, and what `deploy/` ships.

mod access;
mod config;
mod deploy;
mod probes;
mod reload;
mod state;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use rustix::process::Signal;
use tests::host::{Running, Server, wait_until, workload};
use tests::rig::output;

/// A process that spins in `a_inner` or `b_inner`.
fn twin(which: char) -> Result<Running> {
    let program = workload("twin", &["-O1", &format!("-DTWIN={which}")])?;
    Running::start(Command::new(program).arg("600000000"))
}

/// A process to give an agent as its scope, where samples do not matter.
fn sleeper() -> Result<Running> {
    Running::start(Command::new("sleep").arg("600"))
}

/// The one line of a command that must fail.
fn refusal(command: &mut Command) -> Result<String> {
    let ended = command.output()?;
    let errors = String::from_utf8(ended.stderr)?;
    ensure!(
        !ended.status.success() && errors.lines().count() == 1 && errors.starts_with("error: "),
        "{command:?}: {}: {errors}",
        ended.status
    );
    Ok(errors.trim_end().to_owned())
}

fn write(path: &Path, contents: impl AsRef<[u8]>, mode: u32) -> Result<PathBuf> {
    fs::write(path, contents)?;
    fs::set_permissions(path, fs::Permissions::from_mode(mode))?;
    Ok(path.to_owned())
}

/// Sends SIGHUP, and returns the log line that answers it.
fn reload(agent: &Server) -> Result<String> {
    let answers = || -> Result<Vec<String>> {
        let log = agent.log()?;
        let lines = log.lines().filter(|line| line.contains(" settings\""));
        Ok(lines.map(str::to_owned).collect())
    };
    let before = answers()?.len();
    agent.process.signal(Signal::HUP)?;
    wait_until("the agent reloads", || Ok(answers()?.len() > before))?;
    Ok(answers()?.swap_remove(before))
}

/// Makes `NAME.crt` and `NAME.key` for 127.0.0.1 in `folder`.
fn certificate(folder: &Path, name: &str) -> Result<()> {
    let request = format!(
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN={name} \
         -addext subjectAltName=IP:127.0.0.1 -keyout {name}.key -out {name}.crt"
    );
    let mut openssl = Command::new("openssl");
    output(openssl.args(request.split_whitespace()).current_dir(folder)).map(drop)
}
