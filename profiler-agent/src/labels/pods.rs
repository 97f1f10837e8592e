//! Identifies a pod's container from the files that its runtime and kubelet keep on the node.

use std::collections::BTreeMap;
use std::io::{BufReader, Read};
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::placement::is_hex;
use super::{Placement, bolt};
use crate::image::Root;

/// The state and the data folders of containerd: its own, those of k3s and RKE2, k0s and MicroK8s.
const CONTAINERD: [(&str, &[&str]); 4] = [
    ("run/containerd", &["var/lib/containerd"]),
    (
        "run/k3s/containerd",
        &[
            "var/lib/rancher/k3s/agent/containerd",
            "var/lib/rancher/rke2/agent/containerd",
        ],
    ),
    ("run/k0s/containerd", &["var/lib/k0s/containerd"]),
    (
        "var/snap/microk8s/common/run/containerd",
        &["var/snap/microk8s/common/var/lib/containerd"],
    ),
];
const CRI_O: &str = "run/containers/storage/overlay-containers";
/// What kubelet calls the container that only holds a pod's namespaces.
const SANDBOX: &str = "POD";
const MAX_SPEC_BYTES: u64 = 8 << 20;

type Texts = BTreeMap<String, String>;

/// A container of a pod. `None` is what could not be found.
#[derive(Debug, Default)]
pub struct Member {
    pub namespace: String,
    pub pod: String,
    pub container: Option<String>,
    /// The image's name and its tag.
    pub image: Option<(String, String)>,
    pub pod_labels: Option<Texts>,
}

/// Asks the runtimes, which know all, and then kubelet, which knows the names under any runtime.
pub fn find(roots: &[PathBuf], place: &Placement<'_>) -> Option<Member> {
    let from_runtime = place.container_id.and_then(|id| {
        let mut roots = roots.iter().filter_map(|root| Root::at(root));
        roots.find_map(|root| containerd(&root, id).or_else(|| cri_o(&root, id)))
    });
    from_runtime.or_else(|| {
        let uid = place.pod_uid.as_ref()?;
        let mut roots = roots.iter();
        roots.find_map(|root| kubelet(root, uid, place.container_id))
    })
}

/// The annotations of an OCI bundle. Its other fields, which hold secrets, are skipped.
fn annotations(root: &Root, path: String) -> Option<Texts> {
    #[derive(Deserialize)]
    struct Spec {
        annotations: Texts,
    }
    let file = root.open(path.as_ref())?.take(MAX_SPEC_BYTES);
    let spec: Spec = serde_json::from_reader(BufReader::new(file)).ok()?;
    Some(spec.annotations)
}

fn containerd(root: &Root, id: &str) -> Option<Member> {
    let (mut spec, data) = CONTAINERD.iter().find_map(|(state, data)| {
        let path = format!("{state}/io.containerd.runtime.v2.task/k8s.io/{id}/config.json");
        Some((annotations(root, path)?, data))
    })?;
    let mut take = |name| spec.remove(&format!("io.kubernetes.cri.{name}"));
    let (container, image) = if take("container-type")? == "sandbox" {
        (Some(SANDBOX.into()), Some(Default::default()))
    } else {
        let image = take("image-name");
        (take("container-name"), image.as_deref().map(split_image))
    };
    let sandbox = take("sandbox-id")?;
    let pod_labels = data.iter().find_map(|data| {
        let file = root.open(&Path::new(data).join("io.containerd.metadata.v1.bolt/meta.db"))?;
        let read = |kind| bolt::bucket(&file, &["v1", "k8s.io", kind, &sandbox, "labels"]);
        let pairs = read("containers").or_else(|| read("sandboxes"))?;
        let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let pairs = pairs.iter().map(|(key, value)| (text(key), text(value)));
        Some(pairs.collect())
    });
    Some(Member {
        namespace: take("sandbox-namespace")?,
        pod: take("sandbox-name")?,
        container,
        image,
        pod_labels,
    })
}

/// CRI-O copies a pod's own annotations into the bundle, so only the keys that it sets last count.
fn cri_o(root: &Root, id: &str) -> Option<Member> {
    let read = |id: &str| {
        let spec = annotations(root, format!("{CRI_O}/{id}/userdata/config.json"))?;
        let labels: Texts = serde_json::from_str(spec.get("io.kubernetes.cri-o.Labels")?).ok()?;
        Some((spec, labels))
    };
    let (spec, mut labels) = read(id)?;
    let own = |name| spec.get(&format!("io.kubernetes.cri-o.{name}"));
    let sandbox = own("SandboxID").filter(|sandbox| is_hex(sandbox))?;
    let (container, image) = if sandbox == id {
        (Some(SANDBOX.into()), Some(Default::default()))
    } else {
        // The first is what the pod asked for, or in older versions the image's ID.
        let asked = own("Image").filter(|image| !is_hex(image.trim_start_matches("sha256:")));
        let image = asked.or(own("ImageName")).map(|image| split_image(image));
        (labels.remove("io.kubernetes.container.name"), image)
    };
    Some(Member {
        namespace: labels.remove("io.kubernetes.pod.namespace")?,
        pod: labels.remove("io.kubernetes.pod.name")?,
        container,
        image,
        pod_labels: read(sandbox).map(|(_, labels)| labels),
    })
}

/// Kubelet logs to `NAMESPACE_POD_UID/`, and links to that from `POD_NAMESPACE_CONTAINER-ID.log`.
fn kubelet(root: &Path, uid: &str, container_id: Option<&str>) -> Option<Member> {
    let names = |folder| {
        let entries = root.join(folder).read_dir().into_iter().flatten();
        entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok())
    };
    let mut member = names("var/log/pods").find_map(|name| {
        let (namespace, pod) = name.strip_suffix(uid)?.strip_suffix('_')?.split_once('_')?;
        Some(Member {
            namespace: namespace.into(),
            pod: pod.into(),
            ..Member::default()
        })
    })?;
    let Some(id) = container_id else {
        // The runtime's own helpers, such as conmon, are in the pod and in none of its containers.
        (member.container, member.image) = (Some(String::new()), Some(Default::default()));
        return Some(member);
    };
    let prefix = format!("{}_{}_", member.pod, member.namespace);
    member.container = names("var/log/containers").find_map(|name| {
        let name = name.strip_prefix(&prefix)?.strip_suffix(".log")?;
        // A name that is too long loses the end of its ID.
        let (container, digits) = name.rsplit_once('-')?;
        (digits.len() >= 6 && id.starts_with(digits)).then(|| container.to_owned())
    });
    Some(member)
}

/// An image that was asked for by its digest alone has the start of that for a tag.
fn split_image(reference: &str) -> (String, String) {
    let (name, digest) = match reference.split_once('@') {
        Some(parts) => parts,
        None if reference.starts_with("sha256:") => ("", reference),
        None => (reference, ""),
    };
    // A registry's port comes before a slash.
    let (name, tag) = match name.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')) {
        Some(parts) => parts,
        None if digest.is_empty() => (name, "latest"),
        None => (name, digest.get(.."sha256:".len() + 12).unwrap_or(digest)),
    };
    (name.into(), tag.into())
}

#[cfg(test)]
mod tests {
    #[test]
    fn splits_every_form_of_image() {
        for (reference, name, tag) in [
            ("docker.io/library/a:1.2", "docker.io/library/a", "1.2"),
            ("host:5000/a", "host:5000/a", "latest"),
            (
                "host:5000/a:v2@sha256:0123456789abcdef",
                "host:5000/a",
                "v2",
            ),
            ("a@sha256:0123456789abcdef", "a", "sha256:0123456789ab"),
            ("sha256:0123456789abcdef", "", "sha256:0123456789ab"),
        ] {
            assert_eq!(super::split_image(reference), (name.into(), tag.into()));
        }
    }
}
