//! Which tasks are kept.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use tests::folded::Folded;
use tests::host::{Running, Server, folded, require_sampling, snapshot, wait_until};
use tests::rig::require;

use crate::with_frame_pointers;

/// Samples a `family`, which proceeds once sampling has begun, beside a busy outsider.
fn sample_family(family_argument: Option<&str>, flags: &str) -> Result<Folded> {
    let _outsider = Running::start(&mut Command::new(with_frame_pointers("layers")?))?;
    let mut family =
        Running::ready(Command::new(with_frame_pointers("family")?).args(family_argument))?;
    let mut agent = snapshot(&format!("--duration 1s --pid {} {flags}", family.pid()));
    let agent = Running::start(agent.stdout(Stdio::piped()))?;
    agent.wait_for_sampling()?;
    family.proceed()?;
    agent.finish().map(Folded)
}

fn spinners(profile: &Folded) -> Vec<&str> {
    profile
        .comms()
        .into_iter()
        .filter(|comm| !["family", "exe"].contains(comm))
        .collect()
}

#[test]
fn pid_covers_old_and_new_threads_and_descendants_and_nothing_else() -> Result<()> {
    if require_sampling() {
        let profile = sample_family(None, "")?;
        assert_eq!(
            spinners(&profile),
            ["new_orphan", "new_thread", "old_child", "old_thread"],
            "{profile}"
        );
        for name in spinners(&profile) {
            assert!(profile.with(&format!(";{name};spin")) > 0, "{profile}");
        }
    }
    Ok(())
}

#[test]
fn a_process_stays_in_the_scope_when_a_second_thread_execs() -> Result<()> {
    if require_sampling() {
        let profile = sample_family(Some("exec"), "")?;
        assert!(profile.with(";main;after_exec;spin") > 0, "{profile}");
    }
    Ok(())
}

#[test]
fn comm_names_a_process_with_all_its_threads_or_one_thread() -> Result<()> {
    if require_sampling() {
        let profile = sample_family(None, "--comm family")?;
        assert_eq!(
            spinners(&profile),
            ["new_thread", "old_thread"],
            "{profile}"
        );
        let profile = sample_family(None, "--comm old_thread --comm new_orphan")?;
        assert_eq!(
            spinners(&profile),
            ["new_orphan", "old_thread"],
            "{profile}"
        );
    }
    Ok(())
}

#[test]
fn different_flags_must_all_match() -> Result<()> {
    if require_sampling() {
        let layers = with_frame_pointers("layers")?;
        let as_uid = |uid| folded(snapshot(&format!("--uid {uid} --")).arg(&layers).arg("100"));
        assert!(as_uid(0)?.with("heavy") > 0);
        assert_eq!(as_uid(54321)?.0, "");
    }
    Ok(())
}

/// Starts `brief` in `mode`, and lets it proceed under an agent with these `flags`.
fn watch_brief(mode: &str, flags: &str) -> Result<(Running, Server)> {
    let mut brief = Running::ready(Command::new(with_frame_pointers("brief")?).arg(mode))?;
    let agent = Server::agent(&format!("--pid {} --frequency 997 {flags}", brief.pid()))?;
    brief.proceed()?;
    Ok((brief, agent))
}

#[test]
fn what_a_process_becomes_outside_the_scope_is_not_exported() -> Result<()> {
    if require_sampling() {
        let (_brief, agent) = watch_brief("exec", "--comm brief")?;
        wait_until("there are samples", || {
            Ok(agent.scrape()?.sum("cpu_seconds_total", "") > 0.0)
        })?;
        let scrape = agent.scrape()?;
        assert!(
            scrape
                .values("cpu_seconds_total", "workload")
                .into_iter()
                .eq(["brief"]),
            "{scrape}"
        );
    }
    Ok(())
}

#[test]
fn brief_children_of_an_idle_process_are_named() -> Result<()> {
    if require_sampling() {
        let (_brief, agent) = watch_brief("fork", "")?;
        wait_until("there are samples", || {
            Ok(agent.scrape()?.sum("samples_kept_total", "") > 40.0)
        })?;
        let scrape = agent.scrape()?;
        let seconds = |function| scrape.sum("function_cpu_seconds_total", function);
        assert!(
            seconds("spin") > 0.0 && seconds("unknown") == 0.0,
            "{scrape}"
        );
    }
    Ok(())
}

#[test]
fn idle_connections_do_not_lock_a_scraper_out() -> Result<()> {
    if require_sampling() {
        let (_brief, agent) = watch_brief("fork", "")?;
        let idle = (0..200)
            .map(|_| std::net::TcpStream::connect(&agent.address))
            .collect::<Result<Vec<_>, _>>()?;
        assert!(agent.scrape()?.mentions("profiler_samples_seen_total"));
        let descriptors = fs::read_dir(format!("/proc/{}/fd", agent.process.pid()))?;
        let targets = descriptors.filter_map(|entry| fs::read_link(entry.ok()?.path()).ok());
        let sockets = targets.filter(|target| target.to_string_lossy().starts_with("socket:"));
        assert!(sockets.count() < idle.len() / 2);
    }
    Ok(())
}

/// A service's cgroup, with one below it.
struct Service(PathBuf);

impl Service {
    fn start(path: &Path) -> Result<(Running, Self)> {
        fs::create_dir_all(path.join("worker"))?;
        let service = Self(path.to_owned());
        let worker = Running::start(&mut Command::new(with_frame_pointers("layers")?))?;
        fs::write(path.join("worker/cgroup.procs"), worker.pid().to_string())?;
        Ok((worker, service))
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        let _ = fs::remove_dir(self.0.join("worker")).and_then(|()| fs::remove_dir(&self.0));
    }
}

#[test]
fn cgroup_covers_descendants_and_follows_a_restart() -> Result<()> {
    let mounts = fs::read_to_string("/proc/mounts")?;
    let mount = mounts
        .lines()
        .find(|line| line.contains(" cgroup2 rw"))
        .and_then(|line| line.split(' ').nth(1));
    if !require_sampling() || !require(mount.is_some(), "a writable cgroup v2 hierarchy") {
        return Ok(());
    }
    let name = format!("profiler-test-{}.service", std::process::id());
    let path = Path::new(mount.context("no mount")?).join(&name);
    let _outsider = Running::ready(&mut Command::new(with_frame_pointers("family")?))?;
    let first = Service::start(&path)?;
    let agent = Server::agent(&format!("--cgroup {name} --frequency 997"))?;
    let seconds = || Ok::<_, anyhow::Error>(agent.scrape()?.sum("cpu_seconds_total", &name));
    wait_until("the service is sampled", || Ok(seconds()? > 0.0))?;

    let used = first.0.cpu_seconds()?;
    drop(first);
    let _second = Service::start(&path)?;
    wait_until("the restarted service is sampled", || {
        Ok(seconds()? > used + 0.3)
    })?;
    let scrape = agent.scrape()?;
    assert!(
        scrape
            .values("cpu_seconds_total", "workload")
            .into_iter()
            .eq([name.as_str()]),
        "{scrape}"
    );
    assert!(
        scrape.sum("samples_filtered_total", "cgroup") > 0.0,
        "{scrape}"
    );
    Ok(())
}
