//! Programs whose files only their own mount namespace has.

use std::os::unix::fs::MetadataExt;

use anyhow::Result;
use rustix::process::Signal;
use tests::host::{Running, Server, wait_until};

use crate::{shell, with_twins};

#[test]
fn a_container_is_named_after_its_end_and_then_let_go() -> Result<()> {
    with_twins(|folder| {
        let script = r#"mkdir own; exec unshare --mount --pid --fork sh -ec '
            mount -t tmpfs none own; cp a b own; sleep 0.1
            echo ready; read line; own/a 100000; read line; own/b 30000'"#;
        let mut container = Running::ready(&mut shell(folder, script))?;
        let inside = format!("/proc/{}/cwd/own", container.pid());
        let device = std::fs::metadata(inside)?.dev();
        let agent = Server::agent(&format!("--frequency 997 --pid {}", container.pid()))?;
        let shows = |name| wait_until(name, || Ok(agent.scrape()?.mentions(name)));
        container.proceed()?;
        shows("a_inner")?;

        agent.process.signal(Signal::STOP)?;
        container.proceed()?;
        container.finish()?;
        agent.process.signal(Signal::CONT)?;
        shows("b_inner")?;

        wait_until("the agent holds nothing of the container", || {
            let open = std::fs::read_dir(format!("/proc/{}/fd", agent.process.pid()))?;
            Ok(!open.flatten().any(|fd| {
                let target = fd.path().read_link().unwrap_or_default();
                target.to_string_lossy().starts_with("mnt:")
                    || fd.path().metadata().is_ok_and(|file| file.dev() == device)
            }))
        })
    })
}
