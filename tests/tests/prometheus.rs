//! `run` on a Debian program, scraped by a real Prometheus.
//!
//! It is a test program of its own so that no other test competes for the CPUs.

use std::fs::{self, File};
use std::net::TcpListener;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::Result;
use rustix::process::Signal;
use serde_json::Value;
use tests::host::{Running, Server, require_sampling, wait_until};
use tests::rig::{output, require_programs};

fn busy(program: &str) -> Result<Running> {
    Running::start(
        Command::new(program)
            .args(["-c", "-9"])
            .stdin(File::open("/dev/urandom")?)
            .stdout(Stdio::null()),
    )
}

fn prometheus(folder: &std::path::Path, target: &str) -> Result<Server> {
    let config = format!(
        "scrape_configs: [{{job_name: agent, scrape_interval: 1s, static_configs: [{{targets: ['{target}']}}]}}]"
    );
    fs::write(folder.join("prometheus.yml"), config)?;
    let address = TcpListener::bind("127.0.0.1:0")?.local_addr()?.to_string();
    let mut server = Command::new("prometheus");
    server.args([
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
        "--web.listen-address",
        &address,
    ]);
    Ok(Server {
        process: Running::start(server.current_dir(folder).stderr(Stdio::null()))?,
        address,
    })
}

fn query(prometheus: &Server, query: &str) -> Option<f64> {
    let answer: Value = serde_json::from_str(
        &prometheus
            .get(&format!("/api/v1/query?query={query}"))
            .ok()?,
    )
    .ok()?;
    answer["data"]["result"][0]["value"][1]
        .as_str()?
        .parse()
        .ok()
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
    let prometheus = prometheus(folder.path(), &agent.address)?;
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
        Ok(query(&prometheus, "sum(profiler_cpu_seconds_total)")
            .is_some_and(|total| total == sampled))
    })?;
    assert_eq!(query(&prometheus, "min_over_time(up[1h])"), Some(1.0));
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
