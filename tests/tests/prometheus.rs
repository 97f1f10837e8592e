//! `run` on a Debian program, scraped by a real Prometheus.
//!
//! It is a test program of its own so that no other test competes for the CPUs.

use std::fs::{self, File};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::Result;
use rustix::process::Signal;
use tests::host::{Prometheus, Running, Server, require_sampling, wait_until};
use tests::rig::{output, require_programs};

fn busy(program: &str) -> Result<Running> {
    Running::start(
        Command::new(program)
            .args(["-c", "-9"])
            .stdin(File::open("/dev/urandom")?)
            .stdout(Stdio::null()),
    )
}

#[test]
fn cpu_seconds_agree_with_the_kernel_and_an_outsider_appears_nowhere() -> Result<()> {
    if !require_sampling() || !require_programs(&["prometheus", "promtool", "xz", "gzip"]) {
        return Ok(());
    }
    let (target, _outsider) = (busy("xz")?, busy("gzip")?);
    target.signal(Signal::STOP)?;
    let agent = Server::agent(&format!(
        "--pid {} --frequency 997 --watch read --watch absent",
        target.pid()
    ))?;
    let folder = tempfile::tempdir()?;
    let prometheus = Prometheus::scraping(&agent.address, "")?;
    let before = target.cpu_seconds()?;
    target.signal(Signal::CONT)?;
    wait_until("xz has run", || Ok(target.cpu_seconds()? > before + 6.0))?;
    target.signal(Signal::STOP)?;
    std::thread::sleep(Duration::from_millis(1500));

    let scrape = agent.scrape()?;
    let (sampled, accounted) = (
        scrape.sum("cpu_seconds_total", "xz"),
        target.cpu_seconds()? - before,
    );
    println!("sampled {sampled} s, accounted {accounted} s");
    assert!(
        (sampled / accounted - 1.0).abs() < 0.05,
        "sampled {sampled} s of {accounted} s"
    );
    assert!(
        (scrape.sum("function_cpu_seconds_total", "") - sampled).abs() < 1e-6,
        "{scrape}"
    );
    assert!(
        scrape.sum("function_cpu_seconds_total", "lzma") > sampled / 2.0,
        "{scrape}"
    );
    assert!(
        scrape.sum("watched_function_cpu_seconds_total", "read") > 0.0
            && scrape.mentions("\"absent\"} 0"),
        "{scrape}"
    );
    assert!(
        scrape.sum("samples_filtered_total", "pid") > 0.0 && !scrape.mentions("gzip"),
        "{scrape}"
    );

    wait_until("Prometheus has the same total", || {
        Ok(prometheus
            .value("sum(profiler_cpu_seconds_total)")
            .is_some_and(|total| total == sampled))
    })?;
    assert_eq!(prometheus.value("min_over_time(up[1h])"), Some(1.0));
    let saved = folder.path().join("metrics");
    fs::write(&saved, &scrape.0)?;
    output(
        Command::new("promtool")
            .args(["check", "metrics"])
            .stdin(File::open(saved)?),
    )?;

    agent.process.signal(Signal::TERM)?;
    agent.process.finish().map(drop)
}
