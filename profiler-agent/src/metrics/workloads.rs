//! Gives each series of a workload that workload's labels. They follow from its name, so they add
//! no series, and a machine without pods or rules has none.

use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use prometheus::proto::{LabelPair, MetricFamily};

use super::label;
use super::top::EXPIRY;
use crate::labels::{Label, UNIDENTIFIED, generation, get, is_built_in};
use crate::profile::{Owner, Profile};

/// A workload is remembered this much longer than its series are.
const MARGIN: Duration = Duration::from_secs(60);
/// How long after a reload the profiles that were begun before it can arrive.
const SETTLING: Duration = Duration::from_secs(3);
const MAX_WORKLOADS: usize = 1 << 16;
/// These would start a new series with each restart of a container, or say nothing new.
const LEFT_OUT: [&str; 4] = ["container_id", "pod_uid", "unit", UNIDENTIFIED];

struct Entry {
    /// The labels of the last owner, by which an unchanged one is known at once.
    source: Arc<[Label]>,
    shown: Vec<Label>,
    seen: Instant,
}

#[derive(Default)]
pub struct WorkloadLabels {
    entries: HashMap<Arc<str>, Entry>,
    /// That of the settings which gave the labels.
    generation: u64,
    /// Until when a profile may have been labelled under the settings before.
    settling_until: Option<Instant>,
}

impl WorkloadLabels {
    pub fn update(&mut self, profile: &Profile, now: Instant) {
        if std::mem::replace(&mut self.generation, generation()) != self.generation {
            self.settling_until = Some(now + SETTLING);
        }
        if self.settling_until.is_some_and(|until| now <= until) {
            // The next owner of each then replaces its labels.
            let entries = self.entries.values_mut();
            entries.for_each(|entry| entry.source = Arc::default());
        }
        self.entries
            .retain(|_, entry| now - entry.seen < EXPIRY + MARGIN);
        profile
            .owners
            .iter()
            .for_each(|owner| self.note(owner, now));
    }

    fn note(&mut self, owner: &Owner, now: Instant) {
        let (workload, source) = (label(&owner.workload), &owner.labels);
        let is_pod = get(source, "namespace").is_some();
        let shown = || {
            let shown = source.iter().filter(|(key, value)| match &**key {
                "service" => workload.strip_suffix(".service") != Some(value),
                key => !is_built_in(key) || is_pod && !LEFT_OUT.contains(&key),
            });
            let shown = shown.map(|(key, value)| (key.clone(), cut(value)));
            shown.collect::<Vec<_>>()
        };
        if let Some(entry) = self.entries.get_mut(&workload) {
            entry.seen = now;
            if !Arc::ptr_eq(&entry.source, source) && !source.is_empty() {
                let new = shown();
                if is_pod || entry.source.is_empty() {
                    entry.shown = new;
                } else {
                    // Processes of one name can be in many cgroups. Only what they share is true of all.
                    entry.shown.retain(|label| new.contains(label));
                }
                entry.source = source.clone();
            }
        } else if self.entries.len() < MAX_WORKLOADS {
            let entry = Entry {
                source: source.clone(),
                shown: shown(),
                seen: now,
            };
            self.entries.insert(workload, entry);
        }
    }

    pub fn add_to(&self, families: &mut [MetricFamily]) {
        for metric in families.iter_mut().flat_map(MetricFamily::mut_metric) {
            let mut pairs = metric.get_label().iter();
            let workload = pairs.find(|pair| pair.name() == "workload");
            let Some(entry) = workload.and_then(|pair| self.entries.get(pair.value())) else {
                continue;
            };
            let mut pairs = metric.take_label();
            for (key, value) in &entry.shown {
                if pairs.iter().all(|pair| pair.name() != &**key) {
                    let mut pair = LabelPair::default();
                    pair.set_name(key.to_string());
                    pair.set_value(value.to_string());
                    pairs.push(pair);
                }
            }
            metric.set_label(pairs);
        }
    }
}

/// Only the labels that rankings have take `other` for the rest.
fn cut(value: &Arc<str>) -> Arc<str> {
    if **value == *super::top::OTHER {
        value.clone()
    } else {
        label(value)
    }
}
