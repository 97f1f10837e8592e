//! `snapshot` of a busy Python beside `py-spy record`, at the same rate. Both attach to a running
//! process, start-up and names included.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::perf_data::cost;
use super::{Settings, median};
use crate::folded::Folded;
use crate::host::{Running, command, wait_until};
use crate::python::is_python;
use crate::rig::workspace;

const SECONDS: u32 = 30;
const HERTZ: u32 = 97;
/// At this rate, the time that eBPF takes from the target is well above the noise.
const FAST_HERTZ: u32 = 4999;

struct Target {
    process: Running,
    /// It grows by a byte with each round.
    rounds: File,
}

pub(super) fn run(settings: &Settings) -> Result<()> {
    let (folder, py_spy) = (tempfile::tempdir()?, xtask::python::py_spy()?);
    let (target, out) = (Target::start()?, folder.path().join("out"));
    let pid = target.process.pid();
    let ours = |flags: String| {
        let mut snapshot = command(&format!(
            "snapshot --trace off -f folded --pid {pid} {flags}"
        ));
        snapshot.arg("-o").arg(&out);
        snapshot
    };
    let theirs = |flags: &str| {
        let flags = format!("record -f raw -p {pid} -r {HERTZ} -d {SECONDS} {flags} -o");
        let mut record = Command::new(&py_spy);
        record.args(flags.split_whitespace()).arg(&out);
        record
    };

    let shares = (0..settings.rounds.get()).map(|_| {
        let alone = target.speed()?;
        let agent = Running::start(&mut ours(format!(
            "--frequency {FAST_HERTZ} --duration 60s"
        )))?;
        agent.wait_for_sampling()?;
        Ok(1.0 - target.speed()? / alone)
    });
    let per_sample =
        median(shares.collect::<Result<Vec<_>>>()?.into_iter()).max(0.0) / f64::from(FAST_HERTZ);

    println!(
        "| Profiler | Samples | Its process, s | In the target, s | Against ours | Pauses | MiB |"
    );
    println!("|---|--:|--:|--:|--:|--:|--:|");
    let mut our_seconds = None;
    for (name, profiler) in [
        (
            "Ours",
            ours(format!("--frequency {HERTZ} --duration {SECONDS}s")),
        ),
        ("py-spy", theirs("")),
        ("py-spy `--nonblocking`", theirs("--nonblocking")),
        ("py-spy `--native`", theirs("--native")),
    ] {
        let before = target.pauses()?;
        let cost = cost(&profiler)?;
        let (pauses, samples) = (target.pauses()? - before, named_samples(&out)?);
        let in_target = our_seconds.map_or(per_sample * samples as f64, |_| 0.0);
        let ratio =
            (cost.seconds + in_target) / *our_seconds.get_or_insert(cost.seconds + in_target);
        println!(
            "| {name} | {samples} | {:.2} | {in_target:.2} | {ratio:.1}× | {pauses} | {:.0} |",
            cost.seconds, cost.peak_mib
        );
    }
    Ok(())
}

fn named_samples(profile: &Path) -> Result<u64> {
    let samples =
        Folded(fs::read_to_string(profile)?).count(|stack| stack.split(';').any(is_python));
    ensure!(samples != 0, "no sample has Python's frames");
    Ok(samples)
}

impl Target {
    fn start() -> Result<Self> {
        let rounds = tempfile::tempfile()?;
        let mut python = Command::new("/usr/bin/python3");
        python.arg(workspace().join("tests/workloads/unparse.py"));
        let process = Running::start(python.stdout(rounds.try_clone()?))?;
        wait_until("Python runs", || Ok(rounds.metadata()?.len() > 10))?;
        Ok(Self { process, rounds })
    }

    /// Rounds a second, over the next two.
    fn speed(&self) -> Result<f64> {
        let (start, before) = (Instant::now(), self.rounds.metadata()?.len());
        std::thread::sleep(Duration::from_secs(2));
        Ok((self.rounds.metadata()?.len() - before) as f64 / start.elapsed().as_secs_f64())
    }

    /// It never sleeps, so it leaves its CPU of its own accord only when it is stopped.
    fn pauses(&self) -> Result<u64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.process.pid()))?;
        let count = status
            .lines()
            .find_map(|line| line.strip_prefix("voluntary_ctxt_switches:"));
        Ok(count.context("no count of switches")?.trim().parse()?)
    }
}
