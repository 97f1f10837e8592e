//! Sorts a timeline by thread.

use std::collections::BTreeMap;
use std::ops::Range;

use super::extents::extents;
use crate::profile::{Owner, Profile, SlowCall, Span, Stack, State, TracedCall};

/// A sample or a wait, and the time that it is drawn over.
pub type Drawn<'a> = (&'a Stack, Range<u64>);

/// What the timeline has of one thread, in the order of time.
pub struct Thread<'a> {
    /// Its latest.
    pub owner: &'a Owner,
    pub slow: Vec<&'a SlowCall>,
    /// The samples and waits of each of `slow`.
    pub parts: Vec<Vec<Drawn<'a>>>,
    pub spans: Vec<&'a Span>,
    /// What each of `spans` is drawn over.
    extents: Vec<Range<u64>>,
    pub calls: Vec<&'a TracedCall>,
}

/// By process, then by thread.
type Threads<'a> = BTreeMap<u32, BTreeMap<u32, Thread<'a>>>;

pub fn is_sample(span: &Span) -> bool {
    span.stack.state == State::Running
}

pub fn group(profile: &Profile) -> Threads<'_> {
    let (timeline, mut all) = (&profile.timeline, Threads::new());
    let owner = |index: u32| &profile.owners[index as usize];
    for call in &timeline.calls {
        of(&mut all, owner(call.owner), call.tid).calls.push(call);
    }
    for span in &timeline.spans {
        (of(&mut all, owner(span.stack.owner), span.tid).spans).push(span);
    }
    for call in &timeline.slow {
        (of(&mut all, owner(call.stack.owner), call.tid).slow).push(call);
    }
    for process in all.values_mut() {
        process.values_mut().for_each(|thread| thread.sort(profile));
        if process.values().any(|thread| !thread.slow.is_empty()) {
            share_out(process);
        }
    }
    all
}

fn of<'a, 'b>(all: &'b mut Threads<'a>, owner: &'a Owner, tid: u32) -> &'b mut Thread<'a> {
    let process = all.entry(owner.pid).or_default();
    let thread = process.entry(tid).or_insert(Thread {
        owner,
        slow: Vec::new(),
        parts: Vec::new(),
        spans: Vec::new(),
        extents: Vec::new(),
        calls: Vec::new(),
    });
    thread.owner = owner;
    thread
}

/// Gives each slow call its samples and waits. A capture has no others, so those that are in no
/// call of their own thread are of a goroutine that went on elsewhere.
fn share_out<'a>(process: &mut BTreeMap<u32, Thread<'a>>) {
    let mut strays = Vec::<Drawn<'a>>::new();
    for thread in process.values() {
        let (mut calls, mut until) = (thread.slow.iter().peekable(), 0);
        strays.extend(thread.drawn(0).filter(|(_, extent)| {
            while let Some(call) = calls.next_if(|call| call.start < extent.end) {
                until = until.max(call.end);
            }
            until <= extent.start
        }));
    }
    strays.sort_by_key(|(_, extent)| extent.end);
    for thread in process.values_mut() {
        let parts = |call: &&SlowCall| {
            let is_over = |extent: &Range<u64>| extent.end <= call.start;
            let has_begun = |(_, extent): &Drawn<'_>| extent.start < call.end;
            let own = thread.drawn(thread.extents.partition_point(is_over));
            let others = &strays[strays.partition_point(|(_, extent)| is_over(extent))..];
            let mut parts = Vec::from_iter(own.take_while(has_begun));
            parts.extend(others.iter().cloned().take_while(has_begun));
            parts.sort_by_key(|(_, extent)| extent.start);
            let mut now = call.start;
            for (_, extent) in &mut parts {
                *extent = extent.start.max(now)..extent.end.min(call.end);
                now = now.max(extent.end);
            }
            parts.retain(|(_, extent)| !extent.is_empty());
            parts
        };
        thread.parts = thread.slow.iter().map(parts).collect();
    }
}

impl<'a> Thread<'a> {
    /// Its spans, from the `first`.
    pub fn drawn(&self, first: usize) -> impl Iterator<Item = Drawn<'a>> {
        let stacks = self.spans[first..].iter().map(|span| &span.stack);
        stacks.zip(self.extents[first..].iter().cloned())
    }

    fn sort(&mut self, profile: &Profile) {
        // Captures of calls within one another have the same spans.
        self.spans.sort_by_key(|span| span.start);
        (self.spans).dedup_by(|one, other| one.start != 0 && one == other);
        self.slow.sort_by_key(|call| call.start);
        self.calls.sort_by_key(|call| call.start);
        self.extents = extents(profile, &self.spans, &self.slow);
    }
}
