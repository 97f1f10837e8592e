//! Where things are, and what a test does when it cannot run.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};

/// The root of the checkout.
pub fn workspace() -> &'static Path {
    let tests = Path::new(env!("CARGO_MANIFEST_DIR"));
    tests.parent().expect("the tests crate is in a workspace")
}

/// A folder under `target/` for what is slow to make and safe to reuse.
pub fn cache(name: &str) -> Result<PathBuf> {
    let folder = workspace().join("target/rig").join(name);
    std::fs::create_dir_all(&folder).with_context(|| format!("creating {}", folder.display()))?;
    Ok(folder)
}

/// The `profiler-agent` binary, built from the checkout on first use.
pub fn agent() -> &'static Path {
    static BINARY: LazyLock<PathBuf> = LazyLock::new(|| {
        let mut build = Command::new(env!("CARGO"));
        // The whole workspace, so that features resolve as they did for the tests and nothing is rebuilt.
        build.args([
            "build",
            "--workspace",
            "--bin=profiler-agent",
            "--message-format=json",
        ]);
        if !cfg!(debug_assertions) {
            build.arg("--release");
        }
        // Cargo describes the test's package in these. A build script that watches them, as ring's
        // does, would run again, and all that depends on it would be rebuilt.
        for (name, _) in std::env::vars_os() {
            let text = name.to_string_lossy();
            if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
                build.env_remove(&name);
            }
        }
        let messages = output(build.current_dir(workspace())).expect("the agent builds");
        let executable = messages.lines().rev().find_map(|line| {
            let message: serde_json::Value = serde_json::from_str(line).ok()?;
            message["executable"].as_str().map(PathBuf::from)
        });
        executable.expect("cargo names the binary")
    });
    &BINARY
}

/// Runs `command` to its end and returns its standard output. A failure carries its standard error.
pub fn output(command: &mut Command) -> Result<String> {
    let output = command
        .output()
        .with_context(|| format!("starting {command:?}"))?;
    let errors = String::from_utf8_lossy(&output.stderr);
    ensure!(
        output.status.success(),
        "{command:?}: {}\n{errors}",
        output.status
    );
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// Returns `available`. If it is false, the test fails in CI, and elsewhere says what it `needs`.
#[must_use]
pub fn require(available: bool, needs: &str) -> bool {
    if !available {
        assert!(std::env::var_os("CI").is_none(), "this test needs {needs}");
        let test = std::thread::current();
        // Straight to the descriptor: the harness hides what a passing test prints.
        let name = test.name().unwrap_or("a test");
        let _ = writeln!(std::io::stderr(), "skipped {name}: it needs {needs}");
    }
    available
}

/// [`require`] for programs on `PATH`.
#[must_use]
pub fn require_programs(programs: &[&str]) -> bool {
    let path = std::env::var_os("PATH").unwrap_or_default();
    programs.iter().all(|program| {
        let found = std::env::split_paths(&path).any(|folder| folder.join(program).is_file());
        require(
            found,
            &format!("`{program}`, which `cargo xtask test` installs"),
        )
    })
}

/// A file of the public corpus, which is in `$PROFILER_CORPUS` or else in `../shared/corpus`.
pub fn corpus(file: &str) -> Option<PathBuf> {
    let root = std::env::var_os("PROFILER_CORPUS")
        .map_or_else(|| workspace().join("../shared/corpus"), PathBuf::from);
    let path = root.join(file);
    require(path.exists(), &format!("the public capture {file}")).then_some(path)
}
