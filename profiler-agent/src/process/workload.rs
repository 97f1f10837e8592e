//! Names the workload that a cgroup stands for.

use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;

use crate::cgroup::{Hierarchy, v1_paths};
use crate::text::printable;

const MAX_CACHED: usize = 4096;
/// A sample does not say which v1 cgroups it is of, so a move between them is noticed this late.
const V1_CACHE_TIME: Duration = Duration::from_secs(1);

/// What the path of a cgroup says of the tasks in it. Of each kind, it is the innermost.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Placement<'a> {
    /// The systemd service or scope. A service stays the unit of any scope below it.
    pub unit: Option<&'a str>,
    /// The 64 digits of the container.
    pub container_id: Option<&'a str>,
    /// The UID of the Kubernetes pod.
    pub pod_uid: Option<String>,
    /// The service or container.
    workload: Option<String>,
}

impl<'a> Placement<'a> {
    /// Reads a path as `/proc/PID/cgroup` shows it.
    pub fn of(path: &'a str) -> Self {
        let mut found = Self::default();
        // A runtime with the cgroupfs driver takes a systemd `slice:prefix:name` for one folder.
        for name in path.split(['/', ':']) {
            // `user@UID.service` holds all that a user runs, which is not one workload.
            let is_service = name.ends_with(".service") && !name.starts_with("user@");
            if is_service {
                (found.unit, found.workload) = (Some(name), Some(name.into()));
            } else if name.ends_with(".scope") && found.unit.is_none() {
                found.unit = Some(name);
            }
            if let Some(id) = container_id(name) {
                found.container_id = Some(id);
                found.workload = Some(format!("container:{}", &id[..12]));
            }
            found.pod_uid = pod_uid(name).or(found.pod_uid);
        }
        found
    }

    fn detail(&self) -> (bool, bool, bool) {
        let Self {
            unit,
            container_id,
            pod_uid,
            ..
        } = self;
        (container_id.is_some(), pod_uid.is_some(), unit.is_some())
    }
}

fn is_hex(text: &str) -> bool {
    text.bytes().all(|digit| digit.is_ascii_hexdigit())
}

/// The ID alone, or after the runtime's prefix, and with systemd's driver as a scope.
fn container_id(name: &str) -> Option<&str> {
    let name = name.strip_suffix(".scope").unwrap_or(name);
    let (runtime, id) = name.rsplit_once('-').unwrap_or(("", name));
    // conmon watches a container of CRI-O or Podman from outside.
    (id.len() == 64 && is_hex(id) && !runtime.ends_with("conmon")).then_some(id)
}

/// `podUID`, or a slice that ends so, in which `_` stands for `-`. A static pod has a hash for a UID.
fn pod_uid(name: &str) -> Option<String> {
    let name = match name.strip_suffix(".slice") {
        Some(slice) => slice.rsplit('-').next()?,
        None => name,
    };
    let uid = name.strip_prefix("pod")?.replace('_', "-");
    let groups = || uid.split('-');
    let has_form = groups().map(str::len).eq([8, 4, 4, 4, 12]) || groups().map(str::len).eq([32]);
    (has_form && groups().all(is_hex)).then_some(uid)
}

/// A cgroup.
#[derive(Clone, Debug)]
pub struct Cgroup {
    /// Its path.
    pub path: Arc<str>,
    /// The service or container that it belongs to.
    pub workload: Option<Arc<str>>,
    /// How much its path tells: whether it has a container, a pod and a unit.
    detail: (bool, bool, bool),
}

impl Cgroup {
    fn new(path: &[u8]) -> Self {
        let path = printable(path);
        let placement = Placement::of(&path);
        Self {
            detail: placement.detail(),
            workload: placement.workload.map(Arc::from),
            path,
        }
    }
}

/// The cgroups that samples have named.
#[derive(Debug)]
pub struct Cgroups {
    hierarchy: std::cell::OnceCell<Option<Hierarchy>>,
    by_id: HashMap<u64, Option<Cgroup>>,
    /// The most telling v1 cgroup of each process.
    by_pid: HashMap<u32, Option<Cgroup>>,
    by_pid_since: Instant,
    has_v1: bool,
}

impl Default for Cgroups {
    fn default() -> Self {
        Self {
            hierarchy: std::cell::OnceCell::new(),
            by_id: HashMap::default(),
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
        if self.by_id.len() >= MAX_CACHED {
            self.by_id.clear();
        }
        let find = || {
            let hierarchy = self.hierarchy.get_or_init(Hierarchy::find).as_ref()?;
            Some(Cgroup::new(hierarchy.path(id)?.as_os_str().as_bytes()))
        };
        let v2 = self.by_id.entry(id).or_insert_with(find).as_ref();
        if !self.has_v1 || v2.is_some_and(|cgroup| cgroup.detail.0) {
            return v2;
        }

        if self.by_pid.len() >= MAX_CACHED || self.by_pid_since.elapsed() > V1_CACHE_TIME {
            (self.by_pid, self.by_pid_since) = (HashMap::default(), Instant::now());
        }
        let v1 = self.by_pid.entry(pid).or_insert_with(|| {
            let cgroups = v1_paths(pid)?.into_iter().map(|path| Cgroup::new(&path));
            cgroups.max_by_key(|cgroup| cgroup.detail)
        });
        // Of equals, this takes the last.
        v1.iter().chain(v2).max_by_key(|cgroup| cgroup.detail)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A path, then its unit, whether it has the container and the pod, and its workload.
    const FORMS: &str = "
        /                                                                   - - - -
        /system.slice/nginx.service/workers                                 nginx.service - - nginx.service
        /user.slice/user-1000.slice/session-4.scope                         session-4.scope - - -
        /user.slice/user-1000.slice/user@1000.service/app.slice/a.scope     a.scope - - -
        /user.slice/user-1000.slice/user@1000.service/app.slice/a.service   a.service - - a.service
        /docker/ID                                                          - c - C
        /system.slice/docker-ID.scope                                       docker-ID.scope c - C
        /system.slice/docker-ID.scope/init.scope                            docker-ID.scope c - C
        /default/ID                                                         - c - C
        /system.slice/nerdctl-ID.scope                                      nerdctl-ID.scope c - C
        /kubepods/podUID/ID                                                 - c p C
        /kubepods/burstable/podUID/crio-ID                                  - c p C
        /kubepods/burstable/podUID/crio-conmon-ID                           - - p -
        /kubepods.slice/kubepods-podU_D.slice/crio-ID.scope/container       crio-ID.scope c p C
        /kubepods.slice/kubepods-podU_D.slice/crio-conmon-ID.scope          crio-conmon-ID.scope - p -
        /kubepods.slice/kubepods-burstable.slice/kubepods-burstable-podU_D.slice/cri-containerd-ID.scope cri-containerd-ID.scope c p C
        /system.slice/containerd.service/kubepods-podU_D.slice:cri-containerd:ID containerd.service c p C
        /docker/OUTER/kubelet/kubepods/besteffort/podUID/ID                 - c p C
        /libpod_parent/libpod-ID                                            - c - C
        /machine.slice/libpod-ID.scope/container                            libpod-ID.scope c - C
        /machine.slice/libpod-conmon-ID.scope                               libpod-conmon-ID.scope - - -
        /machine.slice/machine-libpod_pod_OUTER.slice/libpod-ID.scope       libpod-ID.scope c - C
        /system.slice/web.service/libpod-payload-ID                         web.service c - C
        /system.slice/podman.service/podium                                 podman.service - - podman.service";

    #[test]
    fn reads_the_paths_of_each_runtime_and_driver() {
        let (id, uid) = (
            "0123456789ab".repeat(5) + "cdef",
            "44e9d203-d0d2-4d44-a5da-702190080eb4",
        );
        let forms = FORMS
            .replace("UID", uid)
            .replace("U_D", &uid.replace('-', "_"))
            .replace("OUTER", &"f".repeat(64))
            .replace("ID", &id)
            .replace(" C", " container:0123456789ab");
        for form in forms.trim().lines() {
            let mut words = form.split_whitespace();
            let found = Placement::of(words.next().unwrap());
            let mut next = || words.next().filter(|&word| word != "-");
            let expected = Placement {
                unit: next(),
                container_id: next().map(|_| &*id),
                pod_uid: next().map(|_| uid.into()),
                workload: next().map(Into::into),
            };
            assert_eq!(found, expected, "{form}");
        }
        let hash = "a".repeat(32);
        assert_eq!(pod_uid(&format!("kubepods-pod{hash}.slice")), Some(hash));
    }
}
