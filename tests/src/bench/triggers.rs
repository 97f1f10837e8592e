//! What a probed call and a context switch cost their program, beside libbpf-tools.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::{Settings, median};
use crate::host::{Running, command, workload};

/// libbpf-tools do not say when they have attached.
const ATTACHING: Duration = Duration::from_millis(1500);

pub(super) fn run(settings: &Settings) -> Result<()> {
    let program = workload("costs", &["-O2", "-pthread"])?;
    println!("| Cost of one | Alone, ns | Peer | Peer adds, ns | We add, ns | Ratio |");
    println!("|---|--:|---|--:|--:|--:|");
    for (what, mode, peer, flags) in [
        (
            "call",
            None,
            ["funclatency", ":probed"],
            "--probe-budget 1000 --when probed>1s",
        ),
        (
            "context switch",
            Some("switch"),
            ["offcputime", "3600"],
            "--off-cpu",
        ),
    ] {
        let mut target = Running::ready(Command::new(&program).args(mode))?;
        let pid = target.pid().to_string();
        let mut rounds = Vec::new();
        for _ in 0..settings.rounds.get() {
            let mut theirs = Command::new(format!("/usr/sbin/{}", peer[0]));
            theirs.args(["-p", &pid, peer[1]]);
            let ours = command(&format!("snapshot --trace off -d 1h --pid {pid} {flags}"));
            let alone = measure(&mut target, None)?;
            let added = [theirs, ours].map(|tool| Ok(measure(&mut target, Some(tool))? - alone));
            let [theirs, ours]: [Result<f64>; 2] = added;
            rounds.push([alone, theirs?, ours?]);
        }
        let [alone, theirs, ours] =
            [0, 1, 2].map(|at| median(rounds.iter().map(|round| round[at])));
        println!(
            "| {what} | {alone:.0} | {} | {theirs:.0} | {ours:.0} | {:.1}× |",
            peer[0],
            theirs / ours
        );
    }
    Ok(())
}

/// The nanoseconds that the program reports while `tool` is attached.
fn measure(target: &mut Running, tool: Option<Command>) -> Result<f64> {
    let start = |mut tool: Command| Running::start(tool.stdout(Stdio::null()));
    let mut tool = tool.map(start).transpose()?;
    std::thread::sleep(ATTACHING);
    target.proceed()?;
    let mut line = String::new();
    BufReader::new(target.0.stdout.as_mut().context("it has no output")?).read_line(&mut line)?;
    if let Some(tool) = &mut tool {
        ensure!(tool.0.try_wait()?.is_none(), "the tool ended early");
    }
    Ok(line.trim().parse()?)
}
