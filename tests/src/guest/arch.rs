//! The guests' architectures, and the programs that are built for them.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use anyhow::Result;

use crate::host::compile;
use crate::rig::{agent, cache};

/// The architecture of a guest. The host's is x86-64.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arch {
    /// x86-64.
    X86_64,
    /// arm64, with pointer authentication and a PMU that counts cycles.
    Arm64,
}

impl Arch {
    /// The `profiler-agent` binary for this architecture, built from the checkout on first use.
    pub fn agent(self) -> &'static Path {
        static ARM64: LazyLock<PathBuf> =
            LazyLock::new(|| xtask::arm64::agent().expect("the agent builds for arm64"));
        match self {
            Self::X86_64 => agent(),
            Self::Arm64 => &ARM64,
        }
    }

    /// [`workload`](crate::host::workload) for this architecture.
    pub fn workload(self, name: &str, flags: &[&str]) -> Result<PathBuf> {
        compile(&format!("{name}.c"), |source, program| {
            let mut gcc = Command::new(self.gcc());
            gcc.arg(source).args(flags).arg("-o").arg(program);
            gcc
        })
    }

    /// The same for `NAME.go`. Go's names for architectures are Debian's.
    pub fn go_workload(self, name: &str, flags: &[&str]) -> Result<PathBuf> {
        let build_cache = cache("go")?;
        compile(&format!("{name}.go"), |source, program| {
            let mut go = Command::new("go");
            go.env("GOCACHE", &build_cache).env("GOARCH", self.debian());
            go.args(["build", "-o"])
                .arg(program)
                .args(flags)
                .arg(source);
            go
        })
    }

    pub(super) fn gcc(self) -> &'static str {
        match self {
            Self::X86_64 => "gcc",
            Self::Arm64 => xtask::arm64::GCC,
        }
    }

    /// Debian's name for it.
    pub(super) fn debian(self) -> &'static str {
        match self {
            Self::X86_64 => "amd64",
            Self::Arm64 => "arm64",
        }
    }
}
