//! The command line of `cargo xtask`.

use std::process::ExitCode;

use clap::Parser;
use xtask::ebpf;

/// Development tasks. Each installs what it lacks, and says so first.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Rebuild the committed eBPF objects
    Ebpf {
        /// Build and lint the programs, but leave the objects as they are
        #[arg(long)]
        check: bool,
    },
}

fn main() -> ExitCode {
    let result = match Task::parse() {
        Task::Ebpf { check: false } => ebpf::rebuild(),
        Task::Ebpf { check: true } => ebpf::check(),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("xtask: {error:#}");
            ExitCode::FAILURE
        }
    }
}
