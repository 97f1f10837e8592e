//! Triggers and waits in a running agent.

use anyhow::Result;
use tests::host::{Server, command, require_sampling, wait_until};

use crate::{server, start};

#[test]
fn an_agent_counts_calls_and_keeps_the_slow_ones() -> Result<()> {
    if !require_sampling() {
        return Ok(());
    }
    let (locker, hot) = (start(&server()?, "lock")?, start(&server()?, "hot")?);
    let mut run = command("run --trace off --off-cpu --probe-budget 1 --when request_begins>100s");
    run.args([
        "--when",
        "rebuild_index..take_lock > 1s",
        "--when",
        "syscall:futex > 2ms",
    ]);
    let agent = Server::start(run.arg(format!("--pid={},{}", locker.pid(), hot.pid())))?;
    let captures = agent.state_dir.join("captures/v1");
    wait_until("a call is kept, and a trigger is disarmed", || {
        let scrape = agent.scrape()?;
        let files = std::fs::read_dir(&captures).into_iter().flatten().flatten();
        Ok(files
            .filter(|file| file.path().extension().is_some_and(|it| it == "pftrace"))
            .count()
            > 0
            && scrape.sum("trigger_disarmed_total", "request_begins") == 1.0
            && scrape.sum("off_cpu_seconds_total", "reason=\"futex\"") > 0.0)
    })?;
    let scrape = agent.scrape()?;
    let of_futex = |name, part: &str| scrape.sum(name, &format!("trigger=\"syscall:futex\"{part}"));
    let histogram = |series: &str| {
        let series = format!("profiler_trigger_duration_seconds_{series} ");
        let value = scrape.0.lines().find_map(|line| line.strip_prefix(&series));
        value.map_or(f64::NAN, |value| value.parse().unwrap_or(f64::NAN))
    };
    let calls = histogram(r#"count{trigger="syscall:futex"}"#);
    let slow = calls - histogram(r#"bucket{trigger="syscall:futex",le="0.002"}"#);
    let captured = of_futex("trigger_captures_total", "");
    assert!(
        0.0 < captured && captured <= slow && slow < calls,
        "{scrape}"
    );
    assert_eq!(
        scrape.sum("trigger_armed", "request_begins"),
        0.0,
        "{scrape}"
    );
    assert_eq!(of_futex("trigger_armed", ""), 1.0, "{scrape}");
    assert!(
        !scrape
            .values("function_cpu_seconds_total", "function")
            .iter()
            .any(|name| name.starts_with("[blocked")),
        "{scrape}"
    );
    assert!(agent.log()?.contains("is disarmed"));
    Ok(())
}
