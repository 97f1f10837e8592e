//! A range as a tree of names, for the page to draw.

use std::cmp::Reverse;
use std::sync::Arc;

use anyhow::Result;
use foldhash::HashMap;
use foldhash::fast::RandomState;
use indexmap::IndexSet;
use serde::Serialize;

use super::plan::{Part, Plan};
use super::{Coverage, Detail, Millis, Query};
use crate::output::TRUNCATED;
use crate::output::pprof::sampled;
use crate::profile::{Profile, State};

/// Of a range with more stored bytes, files at even distances stand for the rest.
const MAX_BYTES: u64 = 24 << 20;
/// The smallest beyond these are left to their callers.
const MAX_NODES: usize = 60_000;

/// What a name is of. The page colours by it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Workload,
    User,
    Kernel,
    Wait,
}

#[derive(Debug, Serialize)]
pub struct Flame {
    /// What the values count, unless it is nanoseconds.
    pub event: Option<Arc<str>>,
    /// Each with its file, and its kind.
    pub names: Vec<(Arc<str>, Arc<str>, Kind)>,
    /// A node's depth, name and value, parents first. The roots are workloads or processes.
    pub nodes: Vec<(u32, u32, u64)>,
    pub total: u64,
    pub has_waits: bool,
    pub coverage: Coverage,
    /// How much of that time the values are from.
    pub read_ms: Millis,
}

impl Flame {
    /// The tree of the waits, or else of the samples.
    pub fn new(mut plan: Plan, query: &Query, waits: bool) -> Result<Self> {
        let size = |part: &Part| {
            let path = (part.sum).map_or_else(|| part.windows[0].path(), |sum| sum.path());
            std::fs::metadata(plan.state_dir.join(path)).map_or(0, |file| file.len())
        };
        let stride = plan.parts.iter().map(size).sum::<u64>().div_ceil(MAX_BYTES) as usize;
        let mut unread = Coverage::default();
        if stride > 1 {
            let mut places = (0..stride).cycle();
            plan.parts.retain(|part| {
                let is_read = places.next() == Some(0);
                for window in part.windows.iter().filter(|_| !is_read) {
                    unread.add(window.period.within(query.range), window.is_idle);
                }
                is_read
            });
        }
        let answer = plan.merge(query)?;
        let (read_ms, mut coverage) = (answer.coverage.total(), answer.coverage);
        coverage.extend(unread);
        let mut flame = tree(&answer.profile, query.detail, waits);
        (flame.coverage, flame.read_ms) = (coverage, read_ms);
        Ok(flame)
    }
}

fn tree(profile: &Profile, detail: Detail, waits: bool) -> Flame {
    let mut names = IndexSet::<_, RandomState>::default();
    let mut name = |name: &Arc<str>, file: &str, kind| {
        names.insert_full((name.clone(), Arc::from(file), kind)).0 as u32
    };
    let roots = Vec::from_iter(profile.owners.iter().map(|owner| match detail {
        Detail::Processes => name(&owner.process, "", Kind::Workload),
        _ => name(&owner.workload, "", Kind::Workload),
    }));
    let truncated = name(&TRUNCATED.into(), "", Kind::User);
    let mut functions = vec![None; profile.functions.len()];

    // A node is a parent, a name and a value. The first is above the workloads.
    let mut nodes = vec![(0, 0, 0u64)];
    let mut children = HashMap::<(u32, u32), u32>::default();
    let is_wait = |state| state != State::Running;
    for (stack, weight) in &profile.stacks {
        if is_wait(stack.state) != waits {
            continue;
        }
        let frames = stack.frames.iter().enumerate().rev();
        let frames = frames.map(|(depth, &frame)| {
            let function = profile.frames[frame as usize].function;
            *functions[function as usize].get_or_insert_with(|| match profile.function(function) {
                (text, _) if waits && depth == 0 => name(text, "", Kind::Wait),
                (text, module) if module.is_kernel => name(text, "kernel", Kind::Kernel),
                (text, module) => name(text, module.file_name(), Kind::User),
            })
        });
        let path = [roots[stack.owner as usize]].into_iter();
        let mut at = 0;
        nodes[0].2 = nodes[0].2.saturating_add(weight.period);
        for name in path
            .chain(stack.truncated.then_some(truncated))
            .chain(frames)
        {
            at = *children.entry((at, name)).or_insert_with(|| {
                nodes.push((at, name, 0));
                nodes.len() as u32 - 1
            });
            let value = &mut nodes[at as usize].2;
            *value = value.saturating_add(weight.period);
        }
    }
    drop(children);

    // A parent is worth as much as its child and came before it, so it is kept if the child is.
    let mut kept = Vec::from_iter(1..nodes.len() as u32);
    if kept.len() > MAX_NODES {
        kept.select_nth_unstable_by_key(MAX_NODES, |&at| (Reverse(nodes[at as usize].2), at));
        kept.truncate(MAX_NODES);
    }
    let parent = |at: u32| nodes[at as usize].0;
    kept.sort_unstable_by_key(|&at| parent(at));
    let (mut used, mut listed) = (IndexSet::<_, RandomState>::default(), Vec::new());
    let mut pending = vec![(0, 0)];
    while let Some((at, depth)) = pending.pop() {
        if at != 0 {
            let (_, name, value) = nodes[at as usize];
            listed.push((depth - 1, used.insert_full(name).0 as u32, value));
        }
        let first = kept.partition_point(|&child| parent(child) < at);
        let children = kept[first..]
            .iter()
            .take_while(|&&child| parent(child) == at);
        pending.extend(children.map(|&child| (child, depth + 1)));
    }
    let counted = sampled(profile).filter(|measure| !measure.counts_time && !waits);
    Flame {
        event: counted.map(|measure| measure.name.clone()),
        names: used.iter().map(|&at| names[at as usize].clone()).collect(),
        nodes: listed,
        total: nodes[0].2,
        has_waits: profile.stacks.keys().any(|stack| is_wait(stack.state)),
        coverage: Coverage::default(),
        read_ms: 0,
    }
}
