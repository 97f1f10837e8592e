//! What to sample.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use bytemuck::Zeroable;
use profiler_ebpf::filter::{Comm, Filter, MAX_ALTERNATIVES};

use super::lineage;
use crate::labels::Selector;

/// The kernel keeps this many bytes of a task's name.
const COMM_LEN: usize = 15;

/// The scope flags. Repeats of one are alternatives, and different ones must all match.
#[derive(Clone, Debug, Default)]
pub struct Scope {
    /// Processes, with their threads and descendants.
    pub pids: Vec<u32>,
    /// Whether a command will be launched, which counts as one more of `pids`.
    pub command: bool,
    /// Cgroups, with their descendants.
    pub cgroups: Vec<PathBuf>,
    /// Names of threads or processes.
    pub comms: Vec<Vec<u8>>,
    /// Real user IDs.
    pub uids: Vec<u32>,
    /// Labels of cgroups.
    pub labels: Selector,
}

impl Scope {
    pub(super) fn check(&self) -> Result<()> {
        for (flag, count) in [
            ("cgroup", self.cgroups.len()),
            ("comm", self.comms.len()),
            ("uid", self.uids.len()),
        ] {
            ensure!(
                count <= MAX_ALTERNATIVES,
                "--{flag} is given {count} times, and the limit is {MAX_ALTERNATIVES}"
            );
        }
        ensure!(!self.comms.iter().any(Vec::is_empty), "--comm needs a name");
        self.labels.check()?;
        let own = std::fs::read_link("/proc/self")
            .context("/proc is not mounted for this pid namespace")?;
        ensure!(
            own.as_os_str() == std::process::id().to_string().as_str(),
            "/proc belongs to another pid namespace"
        );
        for &pid in &self.pids {
            ensure!(
                lineage::is_running(pid),
                "--pid {pid}: no such process is running"
            );
        }
        self.cgroups
            .iter()
            .try_for_each(|path| crate::cgroup::open(path).map(drop))
    }

    /// Whether any process of `pids` is still running.
    pub fn has_running_pid(&self) -> bool {
        self.pids.iter().any(|&pid| lineage::is_running(pid))
    }

    /// The running processes among `pids` and their descendants.
    pub fn running_family(&self) -> Vec<u32> {
        let mut threads = Vec::new();
        let family = Self {
            pids: self.pids.clone(),
            ..Self::default()
        };
        let _ = lineage::walk(&family, |tid, _| {
            threads.push(tid);
            Ok(())
        });
        threads.retain(|&tid| lineage::is_main_thread(tid));
        threads
    }

    /// Whether tasks pass anything on to the tasks that they create.
    pub(super) fn needs_lineage(&self) -> bool {
        self.by_pid() || !self.comms.is_empty()
    }

    /// The filter, without its pid namespaces.
    pub(super) fn filter(&self) -> Filter {
        let mut filter = Filter {
            by_pid: self.by_pid().into(),
            cgroup_count: self.cgroups.len() as u32,
            comm_count: self.comms.len() as u32,
            uid_count: self.uids.len() as u32,
            by_label: (!self.labels.is_empty()).into(),
            ..Filter::zeroed()
        };
        filter.uids[..self.uids.len()].copy_from_slice(&self.uids);
        for (slot, name) in filter.comms.iter_mut().zip(&self.comms) {
            *slot = comm(name);
        }
        filter
    }

    fn by_pid(&self) -> bool {
        self.command || !self.pids.is_empty()
    }
}

/// Cuts `name` as the kernel does, so that a program's full name matches.
pub(super) fn comm(name: &[u8]) -> Comm {
    let mut comm = Comm::zeroed();
    let len = name.len().min(COMM_LEN);
    bytemuck::bytes_of_mut(&mut comm)[..len].copy_from_slice(&name[..len]);
    comm
}
