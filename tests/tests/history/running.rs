//! What a real agent remembers.

use std::process::Command;

use anyhow::Result;
use rustix::process::Signal;
use serde_json::Value;
use tests::folded::Folded;
use tests::host::{Running, Server, http_get, require_sampling, wait_until, workload};
use tests::rig::require_programs;

use crate::{SHOWN_COMM, SHOWN_FUNCTION, markup_and_agent, pprof, snapshot};

fn windows(agent: &Server) -> usize {
    let entries = std::fs::read_dir(agent.state_dir.join("history/v1"));
    let names = entries
        .into_iter()
        .flatten()
        .flatten()
        .map(|at| at.file_name());
    names
        .filter(|name| name.as_encoded_bytes().ends_with(b".pb.gz"))
        .count()
}

#[test]
fn the_past_is_there_with_the_agent_and_after_it() -> Result<()> {
    if !require_sampling() || !require_programs(&["go"]) {
        return Ok(());
    }
    let folder = tempfile::tempdir()?;
    let (markup, mut agent) = markup_and_agent(folder.path(), "")?;
    let state_dir = agent.state_dir.clone();
    let folded = |flags: &str| -> Result<Folded> {
        Ok(Folded(
            snapshot(&state_dir, &format!("--format folded {flags}"))?.text(),
        ))
    };

    let token = agent.token()?;
    let url = format!(
        "http://x:{token}@{}/debug/pprof/profile?pid={}",
        agent.address,
        markup.pid()
    );
    let top = pprof(folder.path(), &["-top", "-seconds=2", &url])?;
    assert!(
        top.contains("Type: cpu") && top.contains(" main\n"),
        "{top}"
    );
    let other = agent.get("/debug/pprof/profile?seconds=1&format=folded&comm=other")?;
    assert_eq!(other, "");

    // Names stay one frame, one element and one label.
    let in_folded = |name: &str| name.replace(';', ":");
    let recent = folded("--since 30s")?;
    assert_eq!(Vec::from_iter(recent.comms()), [in_folded(SHOWN_COMM)]);
    assert!(
        recent.with(&format!(";main;{}", in_folded(SHOWN_FUNCTION))) > 0,
        "{recent}"
    );
    let svg = snapshot(&state_dir, "--since 30s --format svg")?.text();
    assert!(svg.contains("&lt;img src") && !svg.contains("<img") && !svg.contains("<b>"));
    let in_label = SHOWN_FUNCTION.replace('\\', r"\\").replace('"', "\\\"");
    let metrics = agent.scrape()?.0;
    assert!(metrics.contains(&format!("=\"{in_label}\"")), "{metrics}");

    let timeline = snapshot(&state_dir, "--since 1m --format perfetto")?;
    let has_function = memchr::memmem::find(&timeline.out, SHOWN_FUNCTION.as_bytes()).is_some();
    assert!(
        has_function && timeline.log.contains("covered "),
        "{}",
        timeline.log
    );

    // With the agent, every sample is there once, whether it is on disk yet or not.
    markup.signal(Signal::STOP)?;
    let kept = || -> Result<u64> {
        let metrics = agent.scrape()?.0;
        let line = metrics
            .lines()
            .find_map(|line| line.strip_prefix("profiler_samples_kept_total "));
        Ok(line.unwrap_or_default().parse()?)
    };
    wait_until("the last sample has come", || {
        Ok(folded("--since 2s")?.0.is_empty())
    })?;
    let kept = kept()?;
    assert_eq!(folded("--since 1h")?.with(""), kept);
    agent.process.signal(Signal::TERM)?;
    agent.process.0.wait()?;
    for (scope, expected) in [
        (String::new(), kept),
        (format!("--pid {} --uid 0", markup.pid()), kept),
        ("--uid 1".into(), 0),
        ("--label cgroup=/".into(), kept),
        ("--exclude cgroup=/".into(), 0),
    ] {
        assert_eq!(
            folded(&format!("--since 1h {scope}"))?.with(""),
            expected,
            "{scope}"
        );
    }
    let gone = snapshot(&state_dir, "--since 30s --format perfetto")?;
    assert!(
        !gone.succeeded && gone.log.contains("only a running agent"),
        "{}",
        gone.log
    );
    Ok(())
}

#[test]
fn requests_need_the_token_and_must_make_sense() -> Result<()> {
    if !require_sampling() {
        return Ok(());
    }
    let sleeper = Running::start(Command::new("sleep").arg("600"))?;
    let agent = Server::agent(&format!("--trace off --pid {}", sleeper.pid()))?;
    let token = format!("Authorization: Bearer {}\r\n", agent.token()?);
    for (path, status, cause) in [
        ("/debug/pprof/profile?seconds=301", 400, "from 1 to 300"),
        ("/debug/pprof/profile?pdi=1", 400, "no parameter pdi"),
        ("/api/profile", 400, "give since"),
        ("/api/profile?since=1m&format=perf", 400, "format must be"),
        ("/api/flame?since=1m&until=2m", 400, "ends before"),
        ("/api/flame?since=1m&pid=x", 400, "must be a number"),
        ("/api/cpu?since=soon", 400, "expected a duration"),
        ("/api/cpu?since=1970-01-02", 200, "chart"),
        ("/api/captures", 200, "[]"),
        ("/api/captures/..%2F..%2Ftoken", 404, "no such capture"),
    ] {
        assert_eq!(http_get(&agent.address, path, "")?.status, 401, "{path}");
        let answer = http_get(&agent.address, path, &token)?;
        let text = String::from_utf8(answer.body)?;
        assert!(
            answer.status == status && text.contains(cause),
            "{path}: {text}"
        );
    }
    Ok(())
}

/// One agent is stopped and then killed, and the other cannot write.
#[test]
fn a_crash_or_a_failing_disk_loses_only_the_open_window() -> Result<()> {
    if !require_sampling() {
        return Ok(());
    }
    let busy = Running::ready(&mut Command::new(workload("markup", &["-O1"])?))?;
    let flags = format!("--trace off --pid {}", busy.pid());
    let (mut killed, failing) = (Server::agent(&flags)?, Server::agent(&flags)?);
    // It can make no folder where a file is.
    std::fs::write(failing.state_dir.join("history"), "")?;
    wait_until("a window is closed", || {
        let failed = "profiler_history_dropped_total{cause=\"write_failed\"} 1";
        Ok(windows(&killed) != 0 && failing.scrape()?.0.contains(failed))
    })?;
    assert!(failing.log()?.contains("a window of history is lost"));
    assert!(
        failing
            .get("/api/profile?since=10s&format=folded")?
            .contains("renamed")
    );

    killed.process.signal(Signal::STOP)?;
    let frozen = snapshot(&killed.state_dir, "--since 1m --format folded")?;
    assert!(frozen.log.contains("only its files"), "{}", frozen.log);
    assert!(frozen.text().contains("renamed"));

    killed.process.signal(Signal::KILL)?;
    killed.process.0.wait()?;
    let summary = snapshot(&killed.state_dir, "--since 1h --format summary")?.text();
    let summary: Value = serde_json::from_str(&summary)?;
    let covered = &summary["coverage"]["covered"][0];
    let length = covered["end"].as_i64().zip(covered["start"].as_i64());
    assert!(
        length.is_some_and(|(end, start)| end - start > 5000),
        "{summary}"
    );
    assert!(summary["samples"].as_u64() > Some(0));
    Ok(())
}
