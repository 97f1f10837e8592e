//! Merging an hour of history, beside only unpacking the same windows.

use std::process::{Command, Stdio};
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use profiler_agent::history;

use super::{Settings, median};
use crate::fleet::Fleet;
use crate::host::command;
use crate::rig::output;

const WORKLOADS: usize = 1000;
const BUSY_CPUS: [u64; 2] = [2, 8];
/// Of five seconds each: an hour, and a quarter before it, so that it is not aligned with a sum.
const SLICES: usize = 900;

pub fn run(settings: &Settings) -> Result<()> {
    BUSY_CPUS
        .into_iter()
        .try_for_each(|cpus| node(cpus, settings))
}

fn node(busy_cpus: u64, settings: &Settings) -> Result<()> {
    let folder = tempfile::tempdir()?;
    let start = SystemTime::now() - Duration::from_secs(5 * SLICES as u64);
    let slices = Fleet::new(WORKLOADS, busy_cpus, start).take(SLICES);
    history::store(folder.path(), history::Settings::default(), slices)?;
    let files = |name: &str| -> Result<Vec<_>> {
        let entries = std::fs::read_dir(folder.path().join(name))?.flatten();
        let mut files = Vec::from_iter(entries.map(|at| at.path()).filter(|path| path.is_file()));
        files.sort();
        Ok(files)
    };
    let (windows, sums) = (files("history/v1")?, files("history/v1/sums")?);
    let bytes = (windows.iter().chain(&sums)).map(|path| Ok(path.metadata()?.len()));
    let per_hour = bytes.sum::<Result<u64>>()? as f64 * 720.0 / SLICES as f64;

    let seconds = |command: &mut Command| -> Result<f64> {
        let start = Instant::now();
        output(command.stdout(Stdio::null()))?;
        Ok(start.elapsed().as_secs_f64())
    };
    let since = history::millis(start) / 1000 + 750;
    println!(
        "{busy_cpus} busy CPUs, {:.0} MiB an hour.\n",
        per_hour / f64::from(1 << 20)
    );
    println!("| Output | Ours, ms | `gzip -t` of the windows, ms | Ratio |");
    println!("|---|--:|--:|--:|");
    for flags in [
        "--format top",
        "--format folded",
        "--format pprof",
        "--format pprof --label namespace=team0",
    ] {
        let mut ours = command(&format!(
            "snapshot --since {since} --until {} {flags}",
            since + 3600
        ));
        ours.arg("--state-dir").arg(folder.path());
        let mut gzip = Command::new("gzip");
        gzip.arg("-t").args(&windows[50..290]);
        let rounds =
            (0..settings.rounds.get()).map(|_| Ok((seconds(&mut ours)?, seconds(&mut gzip)?)));
        let times = rounds.collect::<Result<Vec<_>>>()?;
        println!(
            "| `{flags}` | {:.0} | {:.0} | {:.2}× |",
            median(times.iter().map(|(ours, _)| ours * 1e3)),
            median(times.iter().map(|(_, gzip)| gzip * 1e3)),
            median(times.iter().map(|(ours, gzip)| ours / gzip)),
        );
    }
    println!();
    Ok(())
}
