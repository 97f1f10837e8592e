//! SIGHUP.

use std::collections::BTreeMap;
use std::io::Read;
use std::net::TcpListener;

use anyhow::Result;
use rustix::process::Signal;
use tests::host::{Server, command, require_sampling, wait_until};
use tests::scrape::Scrape;

use crate::{reload, twin, write};

fn counters(scrape: &Scrape) -> BTreeMap<&str, f64> {
    let series = scrape.0.lines().filter(|line| !line.starts_with('#'));
    let series = series.filter_map(|line| line.rsplit_once(' '));
    series
        .filter(|(name, _)| name.contains("_total"))
        .map(|(name, value)| (name, value.parse().expect("a number")))
        .collect()
}

fn grows(agent: &Server, name: &str, part: &str) -> Result<()> {
    let before = agent.scrape()?.sum(name, part);
    wait_until(part, || Ok(agent.scrape()?.sum(name, part) > before))
}

#[test]
fn new_settings_keep_the_counters_and_bad_ones_change_nothing() -> Result<()> {
    if !require_sampling() {
        return Ok(());
    }
    let (folder, a, b) = (tempfile::tempdir()?, twin('a')?, twin('b')?);
    let file = folder.path().join("a.toml");
    write(&file, format!("[scope]\npid = {}", a.pid()), 0o600)?;
    let agent = Server::start(command("run --config").arg(&file))?;
    grows(&agent, "function_cpu_seconds_total", "a_inner")?;

    let before = agent.scrape()?;
    let second = format!("watch = 'b_outer'\n[scope]\npid = {}\n", b.pid());
    write(&file, &second, 0o600)?;
    assert!(reload(&agent)?.contains("reloaded"));
    let after = agent.scrape()?;
    let reached = counters(&after);
    for (name, value) in counters(&before) {
        assert!(
            reached.get(name) >= Some(&value),
            "{name}: {before}\n{after}"
        );
    }

    for (addition, cause) in [
        ("pids = 1", "a.toml:4: unknown key"),
        ("cgroup = 'no/such'", "a.toml:4: "),
        ("[http]\ntoken_file = 'absent'", "a.toml:5: "),
    ] {
        write(&file, format!("{second}{addition}"), 0o600)?;
        let line = reload(&agent)?;
        assert!(
            line.contains("level=error") && line.contains(cause),
            "{line}"
        );
    }
    grows(&agent, "watched_function_cpu_seconds_total", "b_outer")?;
    let last = agent.scrape()?;
    let of_a = |scrape: &Scrape| scrape.sum("function_cpu_seconds_total", "a_inner");
    assert_eq!(of_a(&last), of_a(&after));
    assert_eq!(last.sum("config_reloads_total", "refused"), 3.0);
    assert_eq!(last.sum("config_last_reload_successful", ""), 0.0);

    write(&file, second, 0o600)?;
    reload(&agent)?;
    assert_eq!(
        agent.scrape()?.sum("config_last_reload_successful", ""),
        1.0
    );
    let log = agent.log()?;
    assert!(log.lines().all(|line| line.starts_with("time=")), "{log}");
    agent.process.signal(Signal::TERM)?;
    agent.process.finish().map(drop)
}

#[test]
fn no_sample_is_lost_or_counted_twice() -> Result<()> {
    if !require_sampling() {
        return Ok(());
    }
    let (folder, target) = (tempfile::tempdir()?, twin('a')?);
    target.signal(Signal::STOP)?;
    let file = write(&folder.path().join("a.toml"), "", 0o600)?;
    let agent = Server::start(command(&format!("run --pid {} --config", target.pid())).arg(&file))?;
    let mut frequencies = 997..;
    let mut change = || {
        let frequency = frequencies.next().unwrap_or_default();
        write(&file, format!("sampling.frequency = {frequency}"), 0o600)?;
        reload(&agent).map(|line| assert!(line.contains("reloaded"), "{line}"))
    };
    change()?;
    let before = target.cpu_seconds()?;
    target.signal(Signal::CONT)?;
    for step in 1..=6 {
        let due = before + 0.3 * f64::from(step);
        wait_until("it has run", || Ok(target.cpu_seconds()? > due))?;
        change()?;
    }
    target.signal(Signal::STOP)?;
    change()?;
    let sampled = agent.scrape()?.sum("cpu_seconds_total", "");
    let accounted = target.cpu_seconds()? - before;
    assert!(
        (sampled / accounted - 1.0).abs() < 0.1,
        "sampled {sampled} s of {accounted} s"
    );
    Ok(())
}

#[test]
fn an_exclusion_holds_while_its_rule_is_renamed() -> Result<()> {
    if !require_sampling() {
        return Ok(());
    }
    let (folder, target) = (tempfile::tempdir()?, twin('a')?);
    let file = folder.path().join("a.toml");
    let configure = |key: &str, cgroup: &str, more: &str| {
        let settings = format!(
            "[sampling]\nfrequency = 997\n[scope]\npid = {}\nexclude = '{key}=yes'\n{more}\n\
             [[labels.rules]]\nmatch = 'cgroup={cgroup}'\nset.{key} = 'yes'",
            target.pid()
        );
        write(&file, settings, 0o600)
    };
    let agent = Server::start(command("run --config").arg(configure("secret", "/", "")?))?;
    for (key, more, answer) in [
        ("private", "", "reloaded"),
        ("hidden", "cgroup = 'no/such'", "level=error"),
        ("secret", "", "reloaded"),
    ] {
        configure(key, "/", more)?;
        let line = reload(&agent)?;
        assert!(line.contains(answer), "{line}");
        grows(&agent, "samples_filtered_total", "exclude")?;
    }
    assert_eq!(agent.scrape()?.sum("samples_kept_total", ""), 0.0);

    // A change of the rules alone reaches the filter too.
    configure("secret", "/no/such", "")?;
    reload(&agent)?;
    grows(&agent, "function_cpu_seconds_total", "a_inner")
}

#[test]
fn label_rules_and_exporters_are_reloaded() -> Result<()> {
    if !require_sampling() {
        return Ok(());
    }
    let (folder, target) = (tempfile::tempdir()?, twin('a')?);
    let file = write(&folder.path().join("a.toml"), "", 0o600)?;
    let agent = Server::start(command(&format!("run --pid {} --config", target.pid())).arg(&file))?;
    let receiver = TcpListener::bind("127.0.0.1:0")?;
    receiver.set_nonblocking(true)?;
    write(&folder.path().join("headers"), "X-Tenant: seven", 0o600)?;
    let settings = format!(
        "[[labels.rules]]\nset = {{ team = 'data' }}\n[push]\ninterval = '1s'\n\
         [push.otlp]\nurl = 'http://{}'\nheaders_file = 'headers'",
        receiver.local_addr()?
    );
    write(&file, settings, 0o600)?;
    assert!(reload(&agent)?.contains("reloaded"));
    grows(&agent, "cpu_seconds_total", "team=\"data\"")?;

    let mut connection = None;
    wait_until("it pushes", || {
        connection = receiver.accept().ok();
        Ok(connection.is_some())
    })?;
    let mut head = [0; 1024];
    let length = connection.expect("it came").0.read(&mut head)?;
    let head = String::from_utf8_lossy(&head[..length]);
    assert!(
        head.starts_with("POST ") && head.contains("x-tenant: seven"),
        "{head}"
    );
    Ok(())
}
