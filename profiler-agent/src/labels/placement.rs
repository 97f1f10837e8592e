//! Reads the path of a cgroup.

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
    pub(super) workload: Option<String>,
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

    pub(super) fn detail(&self) -> (bool, bool, bool) {
        let Self {
            unit,
            container_id,
            pod_uid,
            ..
        } = self;
        (container_id.is_some(), pod_uid.is_some(), unit.is_some())
    }
}

pub(super) fn is_hex(text: &str) -> bool {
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
