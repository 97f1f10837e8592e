//! The capabilities and resource limits that capturing needs.

use anyhow::{Result, ensure};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{CapabilitySet, capabilities};

/// Fails unless this process may load eBPF programs and watch every CPU.
pub fn check_privileges() -> Result<()> {
    let held = capabilities(None)?.effective;
    let enough = held.contains(CapabilitySet::SYS_ADMIN)
        || held.contains(CapabilitySet::BPF | CapabilitySet::PERFMON);
    ensure!(
        enough,
        "missing privileges: sampling needs root, or CAP_BPF and CAP_PERFMON; try sudo"
    );
    Ok(())
}

/// The soft limits that the agent was started with.
pub struct Limits([(Resource, Rlimit); 2]);

impl Limits {
    /// Lifts the limits on descriptors and on locked memory as far as they go: each CPU takes
    /// several events and rings, and each sampled binary a descriptor.
    pub fn raise() -> Self {
        let limits = Self(
            [Resource::Nofile, Resource::Memlock].map(|resource| (resource, getrlimit(resource))),
        );
        limits.set(|limit| limit.maximum);
        limits
    }

    /// Calls `launch` under the original limits, so that a command behaves as it would alone.
    pub fn restored<T>(&self, launch: impl FnOnce() -> T) -> T {
        self.set(|limit| limit.current);
        let launched = launch();
        self.set(|limit| limit.maximum);
        launched
    }

    fn set(&self, soft: impl Fn(&Rlimit) -> Option<u64>) {
        for (resource, limit) in &self.0 {
            // A limit that stays too low shows where it bites, with that call's error.
            let _ = setrlimit(
                *resource,
                Rlimit {
                    current: soft(limit),
                    maximum: limit.maximum,
                },
            );
        }
    }
}
