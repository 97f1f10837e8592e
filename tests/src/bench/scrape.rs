//! Scrapes of an agent whose workloads come and go, beside requests that do no work.

use std::fs::{self, File};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::{Settings, median};
use crate::host::{Running, Server, http_get, workload};

const WORKLOADS: usize = 1000;
const MAX_SERIES: usize = 500;
const SCRAPES: usize = 200;
const PAUSE: Duration = Duration::from_millis(100);
/// With this, the agent does all that it does for Prometheus.
const AS_PROMETHEUS: &str = "X-Prometheus-Scrape-Timeout-Seconds: 10\r\n";

pub(super) fn run(_: &Settings) -> Result<()> {
    let starts = tempfile::NamedTempFile::new()?;
    let mut crowd = Command::new(workload("crowd", &["-O1"])?);
    let crowd = Running::start(
        crowd
            .arg(WORKLOADS.to_string())
            .stdout(File::create(&starts)?),
    )?;
    let agent = Server::agent(&format!("--pid {} --frequency 997", crowd.pid()))?;
    let timed = |path| -> Result<(f64, String)> {
        let start = Instant::now();
        let body = http_get(&agent.address, path, AS_PROMETHEUS)?.success()?;
        Ok((
            start.elapsed().as_secs_f64() * 1e3,
            String::from_utf8(body)?,
        ))
    };
    let (mut scrapes, mut pings, mut most_series) = (Vec::new(), Vec::new(), 0);
    for _ in 0..SCRAPES {
        std::thread::sleep(PAUSE);
        let (time, text) = timed("/metrics")?;
        most_series = most_series.max(text.lines().filter(|line| !line.starts_with('#')).count());
        scrapes.push(time);
        pings.push(timed("/healthz")?.0);
    }
    ensure!(most_series <= MAX_SERIES, "there were {most_series} series");
    ensure!(
        agent.scrape()?.sum("cpu_seconds_total", "\"other\"") > 0.0,
        "the limit was never reached: in a service or a container, all processes are one workload"
    );

    let status = fs::read_to_string(format!("/proc/{}/status", agent.process.pid()))?;
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
    let peak_kib: f64 = peak
        .context("no VmHWM")?
        .trim_end_matches("kB")
        .trim()
        .parse()?;
    let slowest = scrapes.iter().copied().fold(0.0, f64::max);
    let (scrape, ping) = (median(scrapes.into_iter()), median(pings.into_iter()));
    println!(
        "| Workloads at once | In all | Most series, of {MAX_SERIES} | Scrape, ms | Slowest of {SCRAPES}, ms | /healthz, ms | Ratio | Peak, MiB |"
    );
    println!("|--:|--:|--:|--:|--:|--:|--:|--:|");
    println!(
        "| {WORKLOADS} | {} | {most_series} | {scrape:.2} | {slowest:.1} | {ping:.2} | {:.1} | {:.0} |",
        fs::metadata(&starts)?.len(),
        scrape / ping,
        peak_kib / 1024.0
    );
    Ok(())
}
