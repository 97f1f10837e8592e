//! Dynamically linked Debian programs to trace. Each runs for well over 16 million instructions.

use anyhow::{Context, Result};

use super::Log;
use super::pt::Options;
use crate::rig;

/// Tight loops and conditional branches.
pub const GZIP: &[&str] = &["/usr/bin/gzip", "-c", "/usr/bin/bash"];

/// A large program with many calls and indirect branches.
pub const PYTHON: &[&str] = &[
    "/usr/bin/python3",
    "-S",
    "-c",
    "f = lambda n: n if n < 2 else f(n - 1) + f(n - 2); print(sorted(map(str, range(f(24)))))",
];

/// Calls into the C library, and many system calls.
pub const SORT: &[&str] = &[
    "/usr/bin/sort",
    "--parallel=1",
    "-f",
    "/usr/bin/bash",
    "/usr/bin/perl",
];

/// Runs `check` on the start of each program, several times, with other seeded options each time.
/// `$GENERATOR_SEEDS` sets how many times. Skips as [`rig::require`] does without QEMU and perf.
pub fn check_each(check: impl Fn(&Log, Options) -> Result<()>) -> Result<()> {
    if !rig::require_programs(&[super::qemu::QEMU, "perf", PYTHON[0]]) {
        return Ok(());
    }
    let times = std::env::var("GENERATOR_SEEDS").map_or(Ok(4), |times| times.parse());
    let (times, mut seeds) = (times.context("GENERATOR_SEEDS is not a number")?, 0..);
    for command in [GZIP, PYTHON, SORT] {
        let log = Log::record(command, Some(1_000_000))?;
        for options in seeds.by_ref().take(times).map(Options::seeded) {
            let case = format!("{} with {options:?}", command[0]);
            check(&log, options).context(case)?;
        }
    }
    Ok(())
}
