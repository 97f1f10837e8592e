//! Splits a profile by the labels that receivers index.

use std::sync::Arc;

use foldhash::fast::RandomState;
use indexmap::IndexMap;

use crate::labels::{self, Label};
use crate::profile::{Owner, Profile, Stack, Weight};

/// The stacks of one container, service or program.
pub struct Series<'a> {
    /// They include `service` and `node`.
    pub labels: Vec<Label>,
    pub stacks: Vec<(&'a Stack, Weight)>,
}

pub fn split(profile: &Profile) -> Vec<Series<'_>> {
    let mut all = IndexMap::<_, Vec<_>, RandomState>::default();
    let mut of_owner = vec![None; profile.owners.len()];
    for (stack, &weight) in &profile.stacks {
        let owner = stack.owner as usize;
        let index = *of_owner[owner].get_or_insert_with(|| {
            let entry = all.entry(labels_of(&profile.owners[owner]));
            let index = entry.index();
            entry.or_default();
            index
        });
        all[index].push((stack, weight));
    }
    let all = all.into_iter();
    all.map(|(labels, stacks)| Series { labels, stacks })
        .collect()
}

fn labels_of(owner: &Owner) -> Vec<Label> {
    // A scope's name is new with each login or container, and adds nothing to the other labels.
    let lasting = owner.labels.iter();
    let lasting = lasting.filter(|(key, value)| &**key != "unit" || value.ends_with(".service"));
    let mut all: Vec<_> = lasting.cloned().collect();
    let mut default = |key: &str, value: Arc<str>| {
        if labels::get(&all, key).is_none() {
            all.push((key.into(), value));
        }
    };
    // Kernel threads are called `kworker/3:1-events` and the like.
    let program = owner.workload.split('/').find(|part| !part.is_empty());
    let pod = labels::get(&owner.labels, "pod").map(|pod| &**pod);
    default("service", pod.or(program).unwrap_or("unknown").into());
    default("node", labels::node().clone());
    all.sort_unstable();
    all
}
