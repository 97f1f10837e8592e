//! `cargo install` from git needs stable Rust and a C compiler, and no eBPF tools.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use tempfile::TempDir;
use tests::folded::Folded;
use tests::host::require_sampling;
use tests::rig::{cache, output, require, require_programs, workspace};

const SPIN: &str = "i=0; while [ $i -lt 300000 ]; do i=$((i + 1)); done";

/// This installs the last commit, not the working tree.
#[test]
fn an_installed_agent_takes_a_snapshot() -> Result<()> {
    if !require_programs(&["git"])
        || !require(workspace().join(".git").exists(), "a git checkout")
        || !require_sampling()
    {
        return Ok(());
    }
    let mut git = Command::new("git");
    let commit = output(git.args(["rev-parse", "HEAD"]).current_dir(workspace()))?;

    let outside = tempfile::tempdir()?;
    let tools = outside.path().join("tools");
    fs::create_dir(&tools)?;
    let cargo = Path::new(env!("CARGO"));
    symlink(cargo.with_file_name("rustc"), tools.join("rustc"))?;
    for tool in ["cc", "as", "ld", "ar"] {
        symlink(Path::new("/usr/bin").join(tool), tools.join(tool))?;
    }

    let target = target_with_dependencies()?;
    let repository = format!("file://{}", workspace().display());
    let install = Command::new(cargo)
        .args(["install", "--locked", "--git", &repository])
        .args(["--rev", commit.trim(), "profiler-agent", "--root", "."])
        .args(["--color=never", "--debug", "--target-dir"])
        .arg(target.path())
        .env("PATH", &tools)
        .env_remove("RUSTC_BOOTSTRAP")
        .current_dir(&outside)
        .output()?;
    let log = String::from_utf8_lossy(&install.stderr);
    assert!(install.status.success(), "{log}");
    for package in ["profiler-ebpf", "profiler-agent"] {
        assert!(log.contains(&format!("Compiling {package} ")), "{log}");
    }

    let folded = output(
        Command::new(outside.path().join("bin/profiler-agent"))
            .args([
                "snapshot", "--format", "folded", "--", "/bin/sh", "-c", SPIN,
            ])
            .env("PATH", &tools)
            .current_dir(&outside),
    )?;
    let folded = Folded(folded);
    assert!(
        folded.count(|stack| stack.starts_with("sh;")) >= 5,
        "{folded}"
    );
    Ok(())
}

/// A new target folder that holds the other crates as they were built for the tests.
///
/// Given the tests' own folder, cargo would take the working tree's build for the commit's.
fn target_with_dependencies() -> Result<TempDir> {
    let target = tempfile::tempdir_in(cache("install")?)?;
    for (part, flags) in [("deps", "-al"), ("build", "-a"), (".fingerprint", "-a")] {
        let Ok(entries) = fs::read_dir(workspace().join("target/debug").join(part)) else {
            continue;
        };
        let others = entries
            .flatten()
            .filter(|entry| !entry.file_name().to_string_lossy().contains("profiler"));
        let into = target.path().join("debug").join(part);
        fs::create_dir_all(&into)?;
        let mut copy = Command::new("cp");
        output(
            copy.arg(flags)
                .args(others.map(|entry| entry.path()))
                .arg(into),
        )?;
    }
    Ok(target)
}
