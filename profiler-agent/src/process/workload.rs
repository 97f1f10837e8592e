//! Names the workload that a cgroup stands for.

use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use foldhash::HashMap;

use crate::cgroup::Hierarchy;
use crate::text::printable;

const MAX_CACHED: usize = 4096;

/// A cgroup of the v2 hierarchy.
#[derive(Clone, Debug)]
pub struct Cgroup {
    /// Its path.
    pub path: Arc<str>,
    /// The service or container that it belongs to.
    pub workload: Option<Arc<str>>,
}

/// The cgroups that samples have named.
#[derive(Debug, Default)]
pub struct Cgroups {
    hierarchy: std::cell::OnceCell<Option<Hierarchy>>,
    by_id: HashMap<u64, Option<Cgroup>>,
}

impl Cgroups {
    /// The cgroup with `id`, unless it was removed before its first sample was read.
    pub fn get(&mut self, id: u64) -> Option<&Cgroup> {
        if self.by_id.len() >= MAX_CACHED {
            self.by_id.clear();
        }
        let find = || {
            let path = self
                .hierarchy
                .get_or_init(Hierarchy::find)
                .as_ref()?
                .path(id)?;
            let path = printable(path.as_os_str().as_bytes());
            Some(Cgroup {
                workload: workload(&path),
                path,
            })
        };
        self.by_id.entry(id).or_insert_with(find).as_ref()
    }
}

/// The innermost container or systemd service on `path`.
fn workload(path: &str) -> Option<Arc<str>> {
    path.rsplit('/').find_map(|name| {
        let id = name.trim_end_matches(".scope").rsplit('-').next()?;
        if id.len() == 64 && id.bytes().all(|digit| digit.is_ascii_hexdigit()) {
            return Some(format!("container:{}", &id[..12]).into());
        }
        // `user@UID.service` holds all that a user runs, which is not one workload.
        (name.ends_with(".service") && !name.starts_with("user@")).then(|| name.into())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_services_and_containers() {
        let id = "0123456789ab".repeat(5) + "cdef";
        for (path, expected) in [
            (
                "/system.slice/nginx.service/workers".to_owned(),
                Some("nginx.service"),
            ),
            (
                format!("/system.slice/docker-{id}.scope"),
                Some("container:0123456789ab"),
            ),
            (
                format!("/system.slice/containerd.service/kubepods/{id}"),
                Some("container:0123456789ab"),
            ),
            (
                "/user.slice/user-1000.slice/user@1000.service/app.slice/a.scope".to_owned(),
                None,
            ),
            ("/".to_owned(), None),
        ] {
            assert_eq!(workload(&path).as_deref(), expected, "{path}");
        }
    }
}
