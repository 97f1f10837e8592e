//! The `[labels]` section of the configuration.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock, PoisonError, RwLock};

use anyhow::{Result, bail};
use serde::de::Error;
use serde::{Deserialize, Deserializer};

use super::{BUILT_IN, POD_LABEL, Selector, Terms, is_built_in, pod_label_key};

/// Keys that profiles, metrics or Prometheus use for something else.
const TAKEN: &str = "comm process workload pid tid uid state function target rule cause reason outcome \
                     le job instance service_name";

static CURRENT: LazyLock<RwLock<Arc<Settings>>> = LazyLock::new(RwLock::default);
static GENERATION: AtomicU64 = AtomicU64::new(0);

/// Which labels there are, and where they come from.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// The Kubernetes labels of a pod that become labels of its samples.
    pub pod_labels: Vec<String>,
    /// Folders that stand for the node's `/`. The files of kubelet and the runtimes are under one.
    pub roots: Vec<PathBuf>,
    /// Further labels. Each rule sees what those before it have set.
    pub rules: Vec<Rule>,
}

/// Labels for the cgroups that match.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rule {
    /// Without it, every cgroup matches.
    #[serde(default, rename = "match")]
    pub condition: Option<Terms>,
    /// The labels.
    #[serde(deserialize_with = "settable")]
    pub set: BTreeMap<String, String>,
}

impl Default for Settings {
    fn default() -> Self {
        let pod_labels = ["app", "app.kubernetes.io/name", "app.kubernetes.io/version"];
        Self {
            pod_labels: pod_labels.map(Into::into).into(),
            // In a pod that shares the node's pid namespace, the second is the node's.
            roots: vec!["/".into(), "/proc/1/root".into()],
            rules: Vec::new(),
        }
    }
}

impl Settings {
    /// The keys that a cgroup can have, or else the index of a rule that asks for another, and why.
    pub fn keys(&self) -> Result<Vec<String>, (usize, anyhow::Error)> {
        let mut known: Vec<String> = BUILT_IN.map(|(key, _)| key.into()).into();
        known.extend(self.pod_labels.iter().map(|name| pod_label_key(name)));
        for (index, rule) in self.rules.iter().enumerate() {
            let mut keys = rule.condition.iter().flat_map(Terms::keys);
            keys.try_for_each(|key| check_key("a label rule", key, &known))
                .map_err(|error| (index, error))?;
            known.extend(rule.set.keys().cloned());
        }
        Ok(known)
    }

    /// Fails if `selector` or a rule asks for a key that no cgroup can have.
    pub fn check(&self, selector: &Selector) -> Result<()> {
        let known = self.keys().map_err(|(_, error)| error)?;
        for (flag, all) in [
            ("--label", &selector.include),
            ("--exclude", &selector.exclude),
        ] {
            let mut keys = all.iter().flat_map(Terms::keys);
            keys.try_for_each(|key| check_key(flag, key, &known))?;
        }
        Ok(())
    }
}

fn check_key(user: &str, key: &str, known: &[String]) -> Result<()> {
    if known.iter().any(|name| name == key) {
        return Ok(());
    }
    let likeness = |name: &str| strsim::jaro_winkler(&key.to_ascii_lowercase(), name);
    let nearest = known
        .iter()
        .max_by(|a, b| likeness(a).total_cmp(&likeness(b)))
        .filter(|name| likeness(name) > 0.8);
    let advice = match (pod_label_key(key), nearest) {
        (own, _) if known.contains(&own) => format!("did you mean {own}?"),
        _ if ["comm", "pid", "uid"].contains(&key) => format!("select that with --{key}"),
        _ if key.starts_with(POD_LABEL) => {
            let chosen = known.iter().filter(|name| name.starts_with(POD_LABEL));
            let chosen: Vec<_> = chosen.map(String::as_str).collect();
            format!(
                "add the pod's label to pod_labels under [labels], which gives [{}]",
                chosen.join(", ")
            )
        }
        (_, Some(name)) => format!("did you mean {name}?"),
        (_, None) => format!("the keys are {}", known.join(", ")),
    };
    bail!("{user} has the unknown key {key}: {advice}")
}

fn settable<'de, D: Deserializer<'de>>(input: D) -> Result<BTreeMap<String, String>, D::Error> {
    let labels = BTreeMap::<String, String>::deserialize(input)?;
    for (key, value) in &labels {
        let is_name = key.starts_with(|first: char| first.is_ascii_alphabetic())
            && key.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
        let fault = if !is_name {
            "a key is a letter, then letters, digits or _"
        } else if is_built_in(key) && key != "service" || TAKEN.split(' ').any(|name| name == key) {
            "the agent or Prometheus sets it"
        } else if value.is_empty() {
            "its value is empty"
        } else {
            continue;
        };
        return Err(D::Error::custom(format!("cannot set {key:?}: {fault}")));
    }
    Ok(labels)
}

/// Makes `settings` those of this process. What was sampled before keeps its labels.
pub fn configure(settings: Settings) {
    let mut current = CURRENT.write().unwrap_or_else(PoisonError::into_inner);
    if **current != settings {
        *current = Arc::new(settings);
        GENERATION.fetch_add(1, Ordering::Release);
    }
}

/// The settings of this process.
pub fn current() -> Arc<Settings> {
    Arc::clone(&CURRENT.read().unwrap_or_else(PoisonError::into_inner))
}

/// How often the settings have changed.
pub fn generation() -> u64 {
    GENERATION.load(Ordering::Acquire)
}
