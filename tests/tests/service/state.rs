//! The state directory.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown, symlink};
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use profiler_agent::state::Client;
use rustix::process::Signal;
use tests::host::{Running, Server, command, require_sampling};

use crate::{refusal, sleeper, write};

fn run(target: &Running, state: &Path) -> Command {
    let mut run = command(&format!("run --pid {} --state-dir", target.pid()));
    run.arg(state);
    run
}

#[test]
fn one_agent_holds_it_and_the_token_outlives_a_kill() -> Result<()> {
    if !require_sampling() {
        return Ok(());
    }
    let (folder, target) = (tempfile::tempdir()?, sleeper()?);
    // Longer than a socket's address, and open to all as a container runtime would make it.
    let state = folder.path().join("é ".repeat(60));
    fs::create_dir(&state)?;
    fs::set_permissions(&state, Permissions::from_mode(0o755))?;
    assert!(Client::connect(&state)?.is_none());

    let first = Server::start(&mut run(&target, &state))?;
    assert_eq!(fs::metadata(&state)?.mode() & 0o777, 0o700);
    let error = refusal(run(&target, &state).args(["--listen", "127.0.0.1:0"]))?;
    let holder = format!("another agent (pid {})", first.process.pid());
    assert!(error.contains(&holder), "{error}");
    let client = Client::connect(&state)?.expect("the first still listens");
    assert_eq!(client.get("/readyz")?, b"ok\n");

    let token = first.token()?;
    first.process.signal(Signal::KILL)?;
    assert!(first.process.finish().is_err() && Client::connect(&state)?.is_none());
    let second = Server::start(&mut run(&target, &state))?;
    assert!(token.len() == 64 && second.token()? == token);
    assert!(Client::connect(&state)?.is_some());
    Ok(())
}

#[test]
fn one_that_another_user_could_reach_is_refused_and_left_alone() -> Result<()> {
    if !require_sampling() {
        return Ok(());
    }
    let (folder, target) = (tempfile::tempdir()?, sleeper()?);
    let path = |name: &str| folder.path().join(name);
    for (name, mode) in [
        ("theirs", 0o700),
        ("open", 0o777),
        ("used", 0o755),
        ("tmp", 0o1777),
        ("ours", 0o700),
    ] {
        fs::create_dir(path(name))?;
        fs::set_permissions(path(name), Permissions::from_mode(mode))?;
    }
    write(&path("used/file"), "", 0o644)?;
    symlink("../ours", path("tmp/their-link"))?;
    symlink("theirs", path("our-link"))?;
    lchown(path("theirs"), Some(4321), None)?;
    lchown(path("tmp/their-link"), Some(4321), None)?;
    for (name, cause) in [
        ("theirs", "belongs to user 4321"),
        ("theirs/state", "belongs to user 4321"),
        ("our-link/state", "belongs to user 4321"),
        ("tmp/their-link/", "belongs to user 4321"),
        ("open/state", "other users can write to"),
        ("used", "it is in use"),
        ("tmp", "it is in use"),
        ("used/file", "not a directory"),
    ] {
        let error = refusal(run(&target, &path(name)).args(["--listen", "127.0.0.1:0"]))?;
        assert!(error.contains(cause), "{name}: {error}");
    }
    assert_eq!(fs::metadata(path("used"))?.mode() & 0o777, 0o755);
    for name in ["theirs", "open", "ours"] {
        assert_eq!(fs::read_dir(path(name))?.count(), 0, "{name}");
    }
    Ok(())
}
