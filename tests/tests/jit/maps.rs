//! Which perf maps are read, and when. Each is in the `/tmp` of a container, where the process is 1.

use std::process::{Command, Stdio};

use anyhow::Result;
use tests::folded::Folded;
use tests::host::{Running, Server, require_sampling, snapshot, wait_until, workload};

fn emitter(how: &str) -> Result<Running> {
    // The program may be under the /tmp that is about to be covered.
    let script = r#"exec 3< "$0"; mount -t tmpfs none /tmp; exec /proc/self/fd/3 "$1""#;
    let mut unshare = Command::new("unshare");
    unshare.args(["--pid", "--fork", "--mount-proc", "sh", "-ec", script]);
    Running::ready(unshare.arg(workload("emitter", &["-O2", "-w"])?).arg(how))
}

fn profile(how: &str) -> Result<Folded> {
    let mut emitter = emitter(how)?;
    let mut snapshot = snapshot(&format!("--duration 2m --pid {}", emitter.pid()));
    let agent = Running::start(snapshot.stdout(Stdio::piped()))?;
    agent.wait_for_sampling()?;
    emitter.proceed()?;
    emitter.proceed()?;
    emitter.finish()?;
    agent.finish().map(Folded)
}

fn assert_leaf(how: &str, leaf: &str, never: &str) -> Result<()> {
    if require_sampling() {
        let profile = profile(how)?;
        let right = profile.with(&format!(";main;spin;{leaf}"));
        assert!(right > 20 && profile.with(never) == 0, "{how}: {profile}");
    }
    Ok(())
}

#[test]
fn a_map_of_root_or_of_the_process_s_user_is_read() -> Result<()> {
    assert_leaf("plain", "first", "[anon]")?;
    assert_leaf("user", "first", "[anon]")
}

#[test]
fn a_name_may_come_after_its_samples() -> Result<()> {
    assert_leaf("late", "first", "[anon]")
}

#[test]
fn a_map_that_is_not_the_process_s_own_is_not_read() -> Result<()> {
    ["stale", "link", "fifo", "foreign"]
        .into_iter()
        .try_for_each(|how| assert_leaf(how, "[anon]", ";first"))
}

#[test]
fn run_follows_a_map_as_it_grows() -> Result<()> {
    if !require_sampling() {
        return Ok(());
    }
    let mut emitter = emitter("grow")?;
    let agent = Server::agent(&format!("--frequency 997 --pid {}", emitter.pid()))?;
    for name in [r#"function="first""#, r#"function="second""#] {
        emitter.proceed()?;
        wait_until(name, || Ok(agent.scrape()?.mentions(name)))?;
    }
    Ok(())
}

#[test]
#[cfg(target_arch = "x86_64")]
fn stacks_go_on_through_trampolines_without_frame_pointers() -> Result<()> {
    if !require_sampling() {
        return Ok(());
    }
    let mut emitter = emitter("python")?;
    let flags = format!(
        "--frequency 997 --watch through_trampolines --pid {}",
        emitter.pid()
    );
    let agent = Server::agent(&flags)?;
    emitter.proceed()?;
    wait_until(
        "most of its 150 ms are below the trampoline's caller",
        || {
            let scrape = agent.scrape()?;
            Ok(scrape.sum("watched_function_cpu_seconds_total", "through") > 0.05)
        },
    )
}
