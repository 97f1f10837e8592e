//! What a cgroup stands for, as labels, and scopes that select by them. `docs/labels.md` lists them.

mod bolt;
mod cgroup;
mod directory;
mod placement;
mod pods;
mod selector;
mod settings;

use std::sync::{Arc, LazyLock};

pub use cgroup::{Cgroup, within_hierarchy};
pub use directory::Directory;
pub use placement::Placement;
pub use selector::{Selector, Terms};
pub use settings::{Rule, Settings, configure, current, generation};

use crate::text::printable;

/// A key and its value, which is not empty.
pub type Label = (Arc<str>, Arc<str>);

/// The keys of a pod's own labels begin so.
const POD_LABEL: &str = "label_";
/// The key that says from which [`Depth`] on a pod's labels are missing.
pub const UNIDENTIFIED: &str = "unidentified";

/// How much must be known of a pod for a label to be certain.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Depth {
    Path,
    Pod,
    Container,
    Image,
    PodLabels,
}

impl Depth {
    const MISSABLE: [Self; 4] = [Self::Pod, Self::Container, Self::Image, Self::PodLabels];

    fn name(self) -> &'static str {
        ["path", "pod", "container", "image", "pod_labels"][self as usize]
    }

    /// A rule may look at any label, so what it sets needs them all.
    fn of(key: &str) -> Self {
        let built_in = BUILT_IN.iter().find(|&&(name, _)| name == key);
        built_in.map_or(Self::PodLabels, |&(_, depth)| depth)
    }

    /// The first that `labels` lack.
    fn missing(labels: &[Label]) -> Option<Self> {
        let name = get(labels, UNIDENTIFIED)?;
        let known = Self::MISSABLE.into_iter().find(|at| at.name() == &**name);
        Some(known.unwrap_or(Self::Pod))
    }
}

/// The keys that need no settings.
const BUILT_IN: [(&str, Depth); 11] = [
    ("cgroup", Depth::Path),
    ("unit", Depth::Path),
    ("container_id", Depth::Path),
    ("pod_uid", Depth::Path),
    ("node", Depth::Path),
    ("namespace", Depth::Pod),
    ("pod", Depth::Pod),
    ("container", Depth::Container),
    ("image", Depth::Image),
    ("image_tag", Depth::Image),
    ("service", Depth::PodLabels),
];

/// Whether the agent sets `key` by itself, and no rule does.
pub fn is_built_in(key: &str) -> bool {
    key == UNIDENTIFIED
        || key.starts_with(POD_LABEL)
        || BUILT_IN.iter().any(|&(name, _)| name == key)
}

/// The value of `key`.
pub fn get<'a>(labels: &'a [Label], key: &str) -> Option<&'a Arc<str>> {
    let found = labels.iter().find(|(name, _)| &**name == key);
    found.map(|(_, value)| value)
}

/// The key for the Kubernetes label `name`, as kube-state-metrics spells it.
pub fn pod_label_key(name: &str) -> String {
    let is_other = |letter: char| !letter.is_ascii_alphanumeric();
    format!("{POD_LABEL}{}", name.replace(is_other, "_"))
}

/// This machine's name: `NODE_NAME`, which a DaemonSet sets, or else its host name.
pub fn node() -> &'static Arc<str> {
    static NODE: LazyLock<Arc<str>> =
        LazyLock::new(
            || match std::env::var_os("NODE_NAME").filter(|name| !name.is_empty()) {
                Some(name) => printable(name.as_encoded_bytes()),
                None => printable(rustix::system::uname().nodename().to_bytes()),
            },
        );
    &NODE
}
