//! Finds the cgroup that says most about a sampled process.

use std::time::{Duration, Instant};

use foldhash::HashMap;

use crate::cgroup::v1_paths;
use crate::labels::{Cgroup, Directory};

const MAX_CACHED: usize = 4096;
/// A sample does not say which v1 cgroups it is of, so a move between them is noticed this late.
const V1_CACHE_TIME: Duration = Duration::from_secs(1);

/// The cgroups that samples have named.
#[derive(Debug)]
pub struct Cgroups {
    v2: Directory<u64>,
    v1: Directory<Vec<u8>>,
    /// The path of the most telling v1 cgroup of each process.
    by_pid: HashMap<u32, Option<Vec<u8>>>,
    by_pid_since: Instant,
    has_v1: bool,
}

impl Default for Cgroups {
    fn default() -> Self {
        Self {
            v2: Directory::default(),
            v1: Directory::default(),
            by_pid: HashMap::default(),
            by_pid_since: Instant::now(),
            has_v1: v1_paths(std::process::id()).is_some_and(|paths| !paths.is_empty()),
        }
    }
}

impl Cgroups {
    /// The cgroup of the process `pid`, whose sample was in the v2 cgroup `id`. On a host with v1
    /// hierarchies it is one of those, if that tells more.
    pub fn get(&mut self, pid: u32, id: u64) -> Option<&Cgroup> {
        let v2 = self.v2.by_id(id);
        if !self.has_v1 || v2.is_some_and(|cgroup| cgroup.detail.0) {
            return v2;
        }

        if self.by_pid.len() >= MAX_CACHED || self.by_pid_since.elapsed() > V1_CACHE_TIME {
            (self.by_pid, self.by_pid_since) = (HashMap::default(), Instant::now());
        }
        let path = self.by_pid.entry(pid).or_insert_with(|| {
            let paths = v1_paths(pid)?.into_iter();
            paths.max_by_key(|path| Cgroup::detail_of(path))
        });
        let v1 = path.as_ref().and_then(|path| self.v1.by_path(path));
        // Of equals, this takes the last.
        v1.into_iter().chain(v2).max_by_key(|cgroup| cgroup.detail)
    }
}
