//! Works out the labels of a cgroup.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::pods::{self, Member};
use super::selector::Holds;
use super::{Depth, Label, Placement, Settings, UNIDENTIFIED, node, pod_label_key};
use crate::cgroup::Hierarchy;
use crate::text::printable;

/// The labels of a pod that name its service, best first.
const SERVICE_LABELS: [&str; 3] = ["app.kubernetes.io/name", "app", "k8s-app"];

/// A cgroup.
#[derive(Clone, Debug)]
pub struct Cgroup {
    /// Its path.
    pub path: Arc<str>,
    /// The service or container that it belongs to.
    pub workload: Option<Arc<str>>,
    /// Its labels, sorted by key.
    pub labels: Arc<[Label]>,
    /// How much its path tells: whether it has a container, a pod and a unit.
    pub detail: (bool, bool, bool),
}

impl Cgroup {
    /// Identifies the cgroup at `path`, as `/proc/PID/cgroup` shows it.
    pub fn new(path: &[u8], settings: &Settings) -> Self {
        let path = printable(path);
        let place = Placement::of(&path);
        let (mut labels, mut workload) = (Labels::default(), place.workload.clone());
        labels.set("node", node());
        labels.set("unit", place.unit.unwrap_or_default());
        labels.set("container_id", place.container_id.unwrap_or_default());
        labels.set("pod_uid", place.pod_uid.as_deref().unwrap_or_default());
        if let Some(member) = pods::find(&settings.roots, &place) {
            labels.describe(&member, settings);
            let pod = format!("{}/{}", member.namespace, member.pod);
            workload = Some(match member.container.as_deref() {
                None | Some("") => pod,
                Some(container) => format!("{pod}/{container}"),
            });
        } else if place.pod_uid.is_some() {
            labels.set(UNIDENTIFIED, Depth::Pod.name());
        } else if let Some(service) = workload.as_ref().and_then(|it| it.strip_suffix(".service")) {
            labels.set("service", service);
        }
        for rule in &settings.rules {
            let mut condition = rule.condition.iter();
            if condition.all(|terms| terms.holds(Some(&path), &labels.0) == Holds::Yes) {
                let set = rule.set.iter();
                set.for_each(|(key, value)| labels.set(key, value));
            }
        }
        Self {
            detail: place.detail(),
            workload: workload.map(|name| printable(name.as_bytes())),
            labels: labels.0.into(),
            path,
        }
    }

    /// The `detail` that the cgroup at `path` would have.
    pub fn detail_of(path: &[u8]) -> (bool, bool, bool) {
        Placement::of(&printable(path)).detail()
    }

    /// Whether another look could not add to its labels.
    pub(super) fn is_identified(&self) -> bool {
        Depth::missing(&self.labels).is_none()
    }
}

/// A cgroup as `/proc/PID/cgroup` shows it, given that or its folder. It may be gone by now.
pub fn within_hierarchy(path: &Path) -> PathBuf {
    let hierarchy = Hierarchy::find();
    let inside = hierarchy.and_then(|hierarchy| path.strip_prefix(hierarchy.mount()).ok());
    // Settings that were written for a v2 host mean the same on a hybrid one.
    let inside = inside.or(path.strip_prefix("/sys/fs/cgroup").ok());
    Path::new("/").join(inside.unwrap_or(path))
}

#[derive(Default)]
struct Labels(Vec<Label>);

impl Labels {
    fn set(&mut self, key: &str, value: &str) {
        if value.is_empty() {
            return;
        }
        let value = printable(value.as_bytes());
        match self.0.binary_search_by(|(name, _)| (**name).cmp(key)) {
            Ok(at) => self.0[at].1 = value,
            Err(at) => self.0.insert(at, (key.into(), value)),
        }
    }

    fn describe(&mut self, member: &Member, settings: &Settings) {
        self.set("namespace", &member.namespace);
        self.set("pod", &member.pod);
        let container = member.container.as_deref().unwrap_or_default();
        self.set("container", container);
        self.set("service", container);
        if let Some((image, tag)) = &member.image {
            self.set("image", image);
            self.set("image_tag", tag);
        }
        let of_pod = |name: &str| Some(member.pod_labels.as_ref()?.get(name)?.as_str());
        for name in &settings.pod_labels {
            self.set(&pod_label_key(name), of_pod(name).unwrap_or_default());
        }
        for name in SERVICE_LABELS.into_iter().rev() {
            self.set("service", of_pod(name).unwrap_or_default());
        }
        let gaps = [
            (Depth::Container, member.container.is_none()),
            (Depth::Image, member.image.is_none()),
            (Depth::PodLabels, member.pod_labels.is_none()),
        ];
        if let Some((depth, _)) = gaps.into_iter().find(|&(_, is_missing)| is_missing) {
            self.set(UNIDENTIFIED, depth.name());
        }
    }
}
