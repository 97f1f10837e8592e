//! The tasks that build something and run it.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

use crate::process::{as_root, cargo, cargo_home, executables, is_root, run, workspace};
use crate::setup::{self, Package};

/// What Rust links with.
const COMPILER: &[Package] = &[("gcc", "gcc"), ("libc6-dev", "/usr/include/stdlib.h")];

/// The reference decoders, the emulator that logs instructions, and programs to trace.
const TRACING: &[Package] = &[
    ("linux-perf", "perf"),
    ("libipt-dev", "/usr/include/intel-pt.h"),
    ("libopencsd-dev", "/usr/include/opencsd/c_api"),
    ("qemu-user", "qemu-x86_64"),
    ("python3", "/usr/bin/python3"),
    ("xz-utils", "xz"),
    ("gzip", "gzip"),
    ("g++", "g++"),
    ("time", "/usr/bin/time"),
];

/// Programs whose stacks are unwound and named.
const PROFILED: &[Package] = &[
    ("binutils-aarch64-linux-gnu", "aarch64-linux-gnu-as"),
    ("git", "git"),
    ("systemtap-sdt-dev", "dtrace"),
    ("golang-go", "go"),
    ("nodejs", "node"),
    ("default-jdk-headless", "javac"),
    ("redis-tools", "redis-benchmark"),
];

/// What shows the web page.
const BROWSER: &[Package] = &[
    ("chromium", "chromium"),
    ("chromium-driver", "chromedriver"),
];

/// What checks the agent as a service.
const SERVICE: &[Package] = &[
    ("curl", "curl"),
    ("openssl", "openssl"),
    ("systemd", "systemd-analyze"),
];

/// What boots a guest, and builds its programs and its test PMU.
const GUESTS: &[Package] = &[
    ("qemu-system-x86", "qemu-system-x86_64"),
    // The dynamic busybox, which may be there already, lacks applets.
    ("busybox-static", "/usr/share/doc/busybox-static"),
    ("cpio", "cpio"),
    ("make", "make"),
    ("qemu-system-arm", "qemu-system-aarch64"),
    crate::arm64::TOOLS[0],
    crate::arm64::TOOLS[1],
];

/// Builds the agent and becomes it, as root.
pub fn run_agent(arguments: Vec<OsString>) -> Result<()> {
    let agent = build(&["--release", "--package=profiler-agent"])?;
    Err(replace_with(
        as_root(agent).args(with_subcommand(arguments)),
    ))
}

/// Installs what the tests need, and runs them as root.
pub fn test(arguments: Vec<OsString>) -> Result<()> {
    setup::install(COMPILER)?;
    // Installing leaves a core idle.
    let mut build = cargo(&["build", "--workspace", "--bin=profiler-agent", "--quiet"]).spawn()?;
    let path = install_for_tests();
    anyhow::ensure!(build.wait()?.success(), "the agent does not build");
    let path = path?;
    let mut test = cargo(&["test", "--workspace"]);
    test.env("PATH", &path);
    if is_root() {
        return run(test.args(arguments));
    }

    eprintln!("xtask: the tests load eBPF, so they run through sudo");
    // sudo resets these two even when it keeps the environment, and the tests run cargo.
    let home = std::env::var_os("HOME").unwrap_or_default();
    let runner = serde_json::json!([
        "sudo",
        "--preserve-env",
        "env",
        format!("PATH={}", path.display()),
        format!("HOME={}", home.display()),
    ]);
    let host = setup::rustc_fact("host")?;
    let result = run(test
        .arg(format!("--config=target.{host}.runner={runner}"))
        .args(arguments));
    // What the tests built and cached as root goes back to each folder's owner.
    for folder in [workspace().join("target"), cargo_home()?] {
        run(as_root("chown")
            .args(["--recursive", "--no-dereference", "--from=root"])
            .arg("--reference")
            .args([&folder, &folder]))?;
    }
    result
}

/// Returns the `PATH` that the tests need.
fn install_for_tests() -> Result<OsString> {
    setup::install(&[TRACING, GUESTS, BROWSER, PROFILED, SERVICE].concat())?;
    crate::fleet::install()?;
    // For the arm64 agent. The tests would install it as root.
    setup::rust_src()?;
    crate::perfetto::install()?;
    crate::python::install_for_tests()?;
    setup::unpack(("prometheus", "promtool"))
}

/// Installs what the benchmarks need, and runs them.
pub fn bench(arguments: Vec<OsString>) -> Result<()> {
    setup::install(
        &[
            COMPILER,
            TRACING,
            &[("libbpf-tools", "/usr/sbin/offcputime")],
        ]
        .concat(),
    )?;
    let mut bench = cargo(&["run", "--release", "--package=tests", "--bin=bench", "--"]);
    Err(replace_with(bench.args(arguments)))
}

/// Installs what a guest needs, and boots one on this terminal.
pub fn vm(arguments: Vec<OsString>) -> Result<()> {
    setup::install(&[COMPILER, TRACING, GUESTS].concat())?;
    // The whole workspace, so that features resolve as for the tests and their build is reused.
    let vm = build(&["--workspace", "--bin=vm"])?;
    Err(replace_with(Command::new(vm).args(arguments)))
}

pub(crate) fn build(selection: &[&str]) -> Result<PathBuf> {
    let mut built = executables(cargo(&["build"]).args(selection))?;
    built.pop().context("cargo built no program")
}

/// Executes `command` in this process, so that signals and the exit status are its own.
fn replace_with(command: &mut Command) -> anyhow::Error {
    let error = anyhow::Error::new(command.exec());
    error.context(format!("cannot start {}", command.get_program().display()))
}

/// No subcommand, or flags first, means `run`.
fn with_subcommand(mut arguments: Vec<OsString>) -> Vec<OsString> {
    let first = arguments.first().map(|word| word.as_encoded_bytes());
    if first.is_none_or(|word| word.starts_with(b"-")) {
        arguments.insert(0, "run".into());
    }
    arguments
}

#[cfg(test)]
mod tests {
    use super::with_subcommand;

    #[test]
    fn run_is_the_default_subcommand() {
        let line = |words: &[&str]| with_subcommand(words.iter().map(Into::into).collect());
        assert_eq!(line(&[]), ["run"]);
        assert_eq!(line(&["--pid", "1"]), ["run", "--pid", "1"]);
        assert_eq!(line(&["snapshot", "--", "ls"]), ["snapshot", "--", "ls"]);
    }
}
