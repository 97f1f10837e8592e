//! The crates and the packages install outside the checkout, and run.
//!
//! One build serves them all: the agent that the crates install is the one that is packed.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use tempfile::TempDir;
use tests::folded::Folded;
use tests::host::{Running, Server, require_sampling, wait_until};
use tests::rig::{cache, output, require, require_programs, workspace};
use xtask::package::{self, Options};

const SPIN: &str = "i=0; while [ $i -lt 300000 ]; do i=$((i + 1)); done";
const VERSION: &str = env!("CARGO_PKG_VERSION");
const CONFIG: &str = "etc/profiler-agent/config.toml";

/// This installs the last commit, not the working tree.
#[test]
fn the_crates_and_the_packages_install_and_profile() -> Result<()> {
    if !require_programs(&["git", "dpkg"])
        || !require(workspace().join(".git").exists(), "a git checkout")
        || !require_sampling()
    {
        return Ok(());
    }
    let outside = tempfile::tempdir()?;
    let outside = outside.path();
    let installed = install_crates(outside)?;
    let mut snapshot = Command::new(&installed);
    snapshot.args(["snapshot", "--format=folded", "--", "/bin/sh", "-c", SPIN]);
    let folded = Folded(output(snapshot.env("PATH", "").current_dir(outside))?);
    let in_shell = folded.count(|stack| stack.starts_with("sh;"));
    assert!(in_shell >= 5, "{folded}");

    package::build(Options {
        binary: vec![installed],
        profile: String::new(),
        output: Some(outside.into()),
    })?;
    let root = install_packages(outside)?;
    let busy = Running::start(Command::new("sh").args(["-c", "while :; do :; done"]))?;
    let mut run = Command::new(root.join("usr/bin/profiler-agent"));
    run.args(["run", "--pid", &busy.pid().to_string(), "--config"]);
    let agent = Server::start(run.arg(root.join(CONFIG)).current_dir(outside))?;
    wait_until("it counts CPU time", || {
        Ok(agent.scrape()?.sum("cpu_seconds_total", "") > 0.0)
    })
}

/// They need stable Rust and a C compiler, and no eBPF tools.
fn install_crates(outside: &Path) -> Result<PathBuf> {
    let tools = outside.join("tools");
    fs::create_dir(&tools)?;
    let program = Path::new(env!("CARGO"));
    symlink(program.with_file_name("rustc"), tools.join("rustc"))?;
    for tool in ["cc", "as", "ld", "ar"] {
        symlink(Path::new("/usr/bin").join(tool), tools.join(tool))?;
    }
    let cargo = |folder: &str, arguments: &str| {
        let mut cargo = xtask::process::cargo(&Vec::from_iter(arguments.split(' ')));
        cargo.env("PATH", &tools).env_remove("RUSTC_BOOTSTRAP");
        cargo.current_dir(outside.join(folder));
        cargo
    };

    let mut git = Command::new("git");
    git.args(["clone", "--quiet", "--shared"]).arg(workspace());
    output(git.arg(outside.join("clone")))?;
    let pack = "package --locked --no-verify -p profiler-ebpf -p profiler-agent --target-dir ..";
    output(&mut cargo("clone", pack))?;
    fs::remove_dir_all(outside.join("clone"))?;
    for name in ["profiler-ebpf", "profiler-agent"] {
        let archive = format!("package/{name}-{VERSION}.crate");
        output(
            Command::new("tar")
                .args(["-xf", &archive])
                .current_dir(outside),
        )?;
        assert!(
            outside
                .join(format!("{name}-{VERSION}/LICENSE-MIT"))
                .exists()
        );
    }

    // The registry would have the one crate, and the tests' dependencies were built with that profile.
    fs::create_dir(outside.join(".cargo"))?;
    let manifest = fs::read_to_string(workspace().join("Cargo.toml"))?;
    let profile = manifest
        .split_once("[profile.dev]")
        .and_then(|(_, rest)| rest.split_once("[profile.release]"));
    let config = format!(
        "patch.crates-io.profiler-ebpf.path = 'profiler-ebpf-{VERSION}'\n\
         [profile.dev]{}profiler-agent.opt-level = 0\n",
        profile.context("the workspace has no profiles")?.0
    );
    fs::write(outside.join(".cargo/config.toml"), config)?;
    let agent = format!("profiler-agent-{VERSION}");
    output(&mut cargo(&agent, "update --offline profiler-ebpf"))?;
    let target = target_with_dependencies()?;
    let install = "install --locked --path . --root .. --color=never --debug --target-dir";
    let install = cargo(&agent, install).arg(target.path()).output()?;
    let log = String::from_utf8_lossy(&install.stderr);
    assert!(install.status.success(), "{log}");
    for package in ["profiler-ebpf", "profiler-agent"] {
        assert!(log.contains(&format!("Compiling {package} ")), "{log}");
    }
    Ok(outside.join("bin/profiler-agent"))
}

/// Installs the .deb under a root of its own, and compares the tarball with that.
fn install_packages(outside: &Path) -> Result<PathBuf> {
    let run = |program: &str, arguments: &[&dyn AsRef<OsStr>]| {
        output(Command::new(program).args(arguments).current_dir(outside))
    };
    run("sha256sum", &[&"--check", &"SHA256SUMS"])?;
    let arch = run("dpkg", &[&"--print-architecture"])?;
    let deb = format!("profiler-agent_{VERSION}_{}.deb", arch.trim());
    let needs = run("dpkg-deb", &[&"--field", &deb, &"Depends"])?;
    assert!(needs.starts_with("libc6 (>= 2."), "{needs}");

    let root = outside.join("root");
    fs::create_dir_all(root.join("var/lib/dpkg"))?;
    let install = || {
        let (root, log) = (format!("--root={}", root.display()), "--log=dpkg.log");
        // That root has no other package, not even a shell.
        let force = "--force-depends,script-chrootless";
        // The machine's own dpkg may be set to leave manuals out.
        run(
            "dpkg",
            &[&root, &log, &force, &"--path-include=*", &"--install", &deb],
        )
    };
    install()?;
    let unpacked = format!("profiler-agent-{VERSION}-linux-{}", arch.trim());
    run("tar", &[&"-xf", &format!("{unpacked}.tar.gz")])?;
    run("diff", &[&"-r", &"--exclude=var", &unpacked, &root])?;

    let read = |name: &str| fs::read_to_string(root.join(name));
    for (name, expected) in [
        ("lib/systemd/system/profiler-agent.service", CONFIG),
        ("share/doc/profiler-agent/LICENSE-APACHE", "Apache License"),
        ("share/doc/profiler-agent/copyright", "DISTRIBUTION LICENSE"),
        (
            "share/bash-completion/completions/profiler-agent",
            "--exclude",
        ),
        ("share/zsh/vendor-completions/_profiler-agent", "--exclude"),
        (
            "share/fish/vendor_completions.d/profiler-agent.fish",
            "exclude",
        ),
    ] {
        assert!(read(&format!("usr/{name}"))?.contains(expected), "{name}");
    }
    for (page, expected) in [("", "snapshot"), ("-run", "exclude")] {
        let page = root.join(format!("usr/share/man/man1/profiler-agent{page}.1.gz"));
        assert!(run("zcat", &[&page])?.contains(expected));
    }

    let edited = read(CONFIG)? + "# mine\n";
    fs::write(root.join(CONFIG), &edited)?;
    install()?;
    assert_eq!(read(CONFIG)?, edited, "an upgrade lost the settings");
    Ok(root)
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
