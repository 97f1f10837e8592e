//! Cross-compiling the agent for arm64.

use std::path::PathBuf;

use anyhow::{Context, Result};

use crate::process::{cargo, executables};
use crate::setup;

/// The C compiler and linker.
pub const GCC: &str = "aarch64-linux-gnu-gcc";

/// It and the C library.
pub const TOOLS: &[setup::Package] = &[
    ("gcc-aarch64-linux-gnu", GCC),
    ("libc6-dev-arm64-cross", "/usr/aarch64-linux-gnu/lib/libc.a"),
];

/// Builds the agent for the guests.
pub fn agent() -> Result<PathBuf> {
    build(&["--quiet"])
}

/// Builds the agent with these flags of cargo. The standard library is built too, from the sources
/// that eBPF needs anyway, so the toolchain needs no second target.
pub fn build(flags: &[&str]) -> Result<PathBuf> {
    let mut build = cargo(&["build", "--package=profiler-agent", "--bin=profiler-agent"]);
    build
        .args(flags)
        .arg("--target=aarch64-unknown-linux-gnu")
        // Build scripts watch `RUSTC_BOOTSTRAP`, so in one folder the two builds would evict each other.
        .args(["-Zbuild-std=std", "--target-dir=target/arm64"])
        .env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER", GCC);
    setup::allow_build_std(&mut build, &setup::rust_src()?);
    let built = executables(&mut build)?.pop();
    built.context("cargo built no program")
}
