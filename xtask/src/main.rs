//! The command line of `cargo xtask`.

use std::ffi::OsString;
use std::process::ExitCode;

use clap::Parser;
use xtask::{ebpf, package, tasks};

/// Development tasks. Each installs what it lacks, and says so first.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Build the agent and start it as root; arguments go to the agent, by default to `run`
    Run,
    /// Run every test, guests included; arguments go to `cargo test`
    Test,
    /// Run the benchmarks; see `cargo xtask bench --help`
    Bench,
    /// Boot a guest that has the test PMU; see `cargo xtask vm --help`
    Vm,
    /// Build a .deb and a tarball for x86-64 and arm64
    Package(package::Options),
    /// Rebuild the committed eBPF objects
    Ebpf {
        /// Build and lint the programs, but leave the objects as they are
        #[arg(long)]
        check: bool,
    },
    /// Derive the offsets in CPython's structures from the headers of each version
    Python,
}

fn main() -> ExitCode {
    let mut own: Vec<OsString> = std::env::args_os().collect();
    // clap would take `--help` and `--` for its own, so it sees no more than these tasks' names.
    let passed_on = match own.get(1).and_then(|task| task.to_str()) {
        Some("run" | "test" | "bench" | "vm") => own.split_off(2),
        _ => Vec::new(),
    };
    let result = match Task::parse_from(own) {
        Task::Run => tasks::run_agent(passed_on),
        Task::Test => tasks::test(passed_on),
        Task::Bench => tasks::bench(passed_on),
        Task::Package(options) => package::build(options),
        Task::Vm => tasks::vm(passed_on),
        Task::Ebpf { check: false } => ebpf::rebuild(),
        Task::Ebpf { check: true } => ebpf::check(),
        Task::Python => xtask::python::write_layouts(),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("xtask: {error:#}");
            ExitCode::FAILURE
        }
    }
}
