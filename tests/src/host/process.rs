//! Child processes that end with their test.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process, kill_process_group};

/// A child in a process group of its own, which is killed when this is dropped.
pub struct Running(pub Child);

impl Running {
    /// Starts `command`.
    pub fn start(command: &mut Command) -> Result<Self> {
        command
            .process_group(0)
            .spawn()
            .map(Self)
            .with_context(|| format!("starting {command:?}"))
    }

    /// Starts a workload, and waits for the line with which it says that it is ready.
    pub fn ready(command: &mut Command) -> Result<Self> {
        let mut running = Self::start(command.stdin(Stdio::piped()).stdout(Stdio::piped()))?;
        let lines = running.0.stdout.as_mut().context("it has no output")?;
        ensure!(
            BufReader::new(lines).read_line(&mut String::new())? != 0,
            "{command:?} ended early"
        );
        Ok(running)
    }

    /// Gives a workload the line that it waits for.
    pub fn proceed(&mut self) -> Result<()> {
        Ok(writeln!(self.0.stdin.as_mut().context("it has no input")?)?)
    }

    /// Its process ID.
    pub fn pid(&self) -> u32 {
        self.0.id()
    }

    /// Sends it `signal`.
    pub fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill_process(Pid::from_child(&self.0), signal)?)
    }

    /// The CPU time of its main thread, by the scheduler's accounting.
    pub fn cpu_seconds(&self) -> Result<f64> {
        let stat = std::fs::read_to_string(format!("/proc/{}/stat", self.pid()))?;
        let fields = stat
            .rsplit_once(')')
            .context("no name")?
            .1
            .split_whitespace();
        let ticks = fields
            .skip(11)
            .take(2)
            .map(str::parse::<f64>)
            .sum::<Result<f64, _>>()?;
        Ok(ticks / rustix::param::clock_ticks_per_second() as f64)
    }

    /// Waits until this agent is sampling, which is when its reader has started.
    pub fn wait_for_sampling(&self) -> Result<()> {
        wait_until("the agent samples", || {
            let threads = std::fs::read_dir(format!("/proc/{}/task", self.pid()))?;
            let mut names = threads
                .flatten()
                .filter_map(|thread| std::fs::read(thread.path().join("comm")).ok());
            Ok(names.any(|name| name == b"rings\n"))
        })
    }

    /// Waits for its end, and returns its standard output if it succeeded.
    pub fn finish(mut self) -> Result<String> {
        let text = self
            .0
            .stdout
            .take()
            .map(std::io::read_to_string)
            .transpose()?;
        let status = self.0.wait()?;
        ensure!(status.success(), "{status}");
        Ok(text.unwrap_or_default())
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        // Once it has been waited for, its ID may be another's.
        if let Ok(None) = self.0.try_wait() {
            let _ = kill_process_group(Pid::from_child(&self.0), Signal::KILL);
            let _ = self.0.wait();
        }
    }
}

/// Polls `condition` for up to a minute.
pub fn wait_until(what: &str, mut condition: impl FnMut() -> Result<bool>) -> Result<()> {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !condition()? {
        ensure!(Instant::now() < deadline, "timed out waiting until {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
    Ok(())
}
