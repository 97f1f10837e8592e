//! Cross-compiling the agent for arm64.

use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::process::{cargo, executables};
use crate::setup;

/// The C compiler and linker.
pub const GCC: &str = "aarch64-linux-gnu-gcc";

/// Builds the agent for the guests. The standard library is built too, from the sources that eBPF
/// needs anyway, so the toolchain needs no second target.
pub fn agent() -> Result<PathBuf> {
    let mut build = cargo(&["build", "--package=profiler-agent", "--bin=profiler-agent"]);
    build
        .args(["--quiet", "--target=aarch64-unknown-linux-gnu"])
        // Build scripts watch `RUSTC_BOOTSTRAP`, so in one folder the two builds would evict each other.
        .args(["-Zbuild-std=std", "--target-dir=target/arm64"])
        .env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER", GCC);
    setup::allow_build_std(&mut build, &setup::rust_src()?);
    let built = executables(&mut build)?.pop();
    built.context("cargo built no program")
}
