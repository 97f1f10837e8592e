//! The unit, the dashboard and the alerts, judged by the programs that read them.

use std::fs;
use std::net::TcpListener;
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;
use tests::host::{Prometheus, Running, Server, command, require_sampling, wait_until, workload};
use tests::rig::{agent, output, require_programs, workspace};

use crate::{certificate, twin, write};

fn shipped(name: &str) -> Result<String> {
    Ok(fs::read_to_string(workspace().join("deploy").join(name))?)
}

#[test]
fn systemd_accepts_the_unit() -> Result<()> {
    if !require_programs(&["systemd-analyze"]) {
        return Ok(());
    }
    // It looks for the programs that the unit runs.
    let unit = shipped("profiler-agent.service")?
        .replace("/usr/bin/profiler-agent", &agent().to_string_lossy());
    let folder = tempfile::tempdir()?;
    let unit = write(&folder.path().join("profiler-agent.service"), unit, 0o644)?;
    let verified = Command::new("systemd-analyze")
        .args(["verify", "--man=no"])
        .arg(&unit)
        .output()?;
    // A misspelt key is only a warning.
    let errors = String::from_utf8(verified.stderr)?;
    assert!(
        verified.status.success() && !errors.contains("profiler-agent"),
        "{errors}"
    );
    let mut rate = Command::new("systemd-analyze");
    output(
        rate.args(["security", "--offline=true", "--threshold=40"])
            .arg(unit),
    )
    .map(drop)
}

#[test]
fn each_alert_fires_when_it_should() -> Result<()> {
    if !require_programs(&["promtool"]) {
        return Ok(());
    }
    let cases = workspace().join("tests/tests/service/alerts.yml");
    let tested = Command::new("promtool")
        .args(["test", "rules"])
        .arg(&cases)
        .output()?;
    let report = [tested.stdout, tested.stderr].concat();
    assert!(
        tested.status.success(),
        "{}",
        String::from_utf8_lossy(&report)
    );
    let (rules, cases) = (shipped("alerts.yml")?, fs::read_to_string(cases)?);
    for name in rules
        .lines()
        .filter_map(|line| line.trim().strip_prefix("- alert: "))
    {
        assert!(
            cases.contains(&format!("alertname=\"{name}\"")),
            "{name} has no test"
        );
    }
    Ok(())
}

/// The queries of the panels, with the variables filled in as Grafana would.
fn panel_queries() -> Result<Vec<String>> {
    let dashboard: Value = serde_json::from_str(&shipped("grafana-dashboard.json")?)?;
    let panels = dashboard["panels"].as_array().context("no panels")?;
    let targets = panels
        .iter()
        .filter_map(|panel| panel["targets"].as_array());
    let mut queries: Vec<_> = targets
        .flatten()
        .map(|target| target["expr"].as_str())
        .collect();
    let variables = dashboard["templating"]["list"]
        .as_array()
        .context("no variables")?;
    queries.extend(variables.iter().filter_map(|variable| {
        let arguments = variable["query"].as_str()?.strip_prefix("label_values(")?;
        Some(arguments.rsplit_once(',').map(|(selector, _)| selector))
    }));
    let fill = |query: Option<&str>| {
        let query = query.context("a panel has no query")?;
        let query = query
            .replace("$__rate_interval", "1m")
            .replace("$__range", "1h");
        Ok(query.replace("$instance", ".*").replace("$workload", ".*"))
    };
    queries.into_iter().map(fill).collect()
}

fn metric_names(query: &str) -> impl Iterator<Item = &str> {
    let words = query.split(|letter: char| !letter.is_alphanumeric() && letter != '_');
    words.filter_map(|word| word.strip_prefix("profiler_"))
}

#[test]
fn prometheus_scrapes_over_tls_with_the_token_and_answers_every_query() -> Result<()> {
    if !require_sampling() || !require_programs(&["prometheus", "openssl"]) {
        return Ok(());
    }
    let (folder, target) = (tempfile::tempdir()?, twin('a')?);
    let ticker = Running::start(&mut Command::new(workload("ticker", &["-O1"])?))?;
    certificate(folder.path(), "agent")?;
    let flags =
        "--tls-cert agent.crt --tls-key agent.key --protect-metrics --watch a_outer -c a.toml";
    let receiver = TcpListener::bind("127.0.0.1:0")?;
    let config = format!(
        "push.otlp.url = 'http://{}'\nsampling.off_cpu = true\n[[trigger]]\nwhen = 'tick > 5ms'",
        receiver.local_addr()?
    );
    write(&folder.path().join("a.toml"), config, 0o600)?;
    let agent = Server::start(
        command(&format!(
            "run --pid {},{} {flags}",
            target.pid(),
            ticker.pid()
        ))
        .current_dir(&folder),
    )?;
    let options = format!(
        "scheme: https, tls_config: {{ca_file: {:?}}}, authorization: {{credentials_file: {:?}}},",
        folder.path().join("agent.crt"),
        agent.state_dir.join("token")
    );
    let prometheus = Prometheus::scraping(&agent.address, &options)?;
    wait_until("Prometheus has rates", || {
        let rate = prometheus
            .value("sum(rate(profiler_function_cpu_seconds_total{function='a_inner'}[1m]))");
        Ok(rate.is_some_and(|rate| rate > 0.0))
    })?;

    // Only trace hardware gives these, so here their names are held against the manual.
    let manual = fs::read_to_string(workspace().join("docs/metrics.md"))?;
    let needs_hardware =
        |name: &str| name.starts_with("trace_") && manual.contains(&format!("`{name}`"));
    for query in panel_queries()? {
        let has_data = || Ok(!prometheus.query(&query)?.is_empty());
        if !has_data()? && !metric_names(&query).any(needs_hardware) {
            wait_until(&query, has_data)?;
        }
    }
    let rules = shipped("alerts.yml")?;
    let conditions = rules
        .lines()
        .filter_map(|line| line.trim().strip_prefix("expr: "));
    assert_eq!(
        conditions.clone().count(),
        rules.matches("- alert: ").count()
    );
    for condition in conditions {
        prometheus.query(condition)?;
        for name in metric_names(condition).filter(|name| !needs_hardware(name)) {
            assert!(
                prometheus.value(&format!("profiler_{name}")).is_some(),
                "no {name}"
            );
        }
    }
    Ok(())
}
