//! The call stacks and the calls of all traced threads.

use foldhash::fast::RandomState;
use foldhash::{HashMap, HashSet};
use indexmap::IndexMap;

use super::calls::Calls;
use super::ledger::Outlets;
use super::nesting::Nesting;
use super::owners::Thread;
use super::places::{Cache, Places};
use crate::profile::namer::Namer;
use crate::profile::{Profile, Sampled, Timeline};
use crate::trace::{Step, Transfer};

/// A thread's counts move to the profile when it holds this many things.
const MAX_SIZE: usize = 1 << 18;

/// A thread's ID, and its queue if it is not one task.
type Key = (u32, Option<u32>);

/// What is made of the steps.
#[derive(Default)]
pub struct Wanted {
    /// Instructions by call stack.
    pub counts: bool,
    /// Every call.
    pub calls: bool,
    /// The calls of the functions with these names.
    pub watched: HashSet<String>,
}

impl Wanted {
    pub fn is_any(&self) -> bool {
        self.counts || self.has_calls()
    }

    fn has_calls(&self) -> bool {
        self.calls || !self.watched.is_empty()
    }
}

#[derive(Default)]
pub struct Stacks {
    pub wanted: Wanted,
    /// Whether the time of the next steps is only that of their fragment's end.
    pub has_deadlines: bool,
    /// Each with the value that `doubts` had when it last ran.
    threads: IndexMap<Key, (Calls, u64), RandomState>,
    /// How often a thread may have run unseen, without its being known which.
    doubts: u64,
    cache: Cache,
    /// The calls that the threads hold for the timeline.
    held: usize,
    /// Whether each function of the profile is watched.
    watches: HashMap<u32, bool>,
    /// The time of each queue's last sample. Trace that goes on from there may state an older one.
    pub sample_times: HashMap<u32, u64>,
}

impl Stacks {
    pub fn new(wanted: Wanted) -> Self {
        Self {
            wanted,
            ..Self::default()
        }
    }

    /// Changes whether every call is wanted. What is known of addresses stays.
    pub fn keep_calls(&mut self, keeps: bool, namer: &mut Namer) {
        if self.wanted.calls != keeps {
            self.drain_all(&mut namer.profile);
            self.wanted.calls = keeps;
        }
    }

    /// Takes steps of a call to a decoder that had `counted` so many instructions before.
    pub fn steps(
        &mut self,
        thread: &Thread,
        queue: u32,
        steps: &[(u64, Step)],
        mut counted: u64,
        namer: &mut Namer,
    ) {
        if !self.wanted.is_any() {
            return;
        }
        let new = || {
            let since = self.sample_times.get(&queue).copied().unwrap_or(0);
            let nesting = self.wanted.has_calls().then(|| Nesting::since(since));
            (Calls::new(self.wanted.counts, nesting), 0)
        };
        let (calls, doubts) = self.threads.entry(key(thread, queue)).or_insert_with(new);
        if let Some(ledger) = calls.ledger() {
            self.held -= ledger.calls.len().min(self.held);
            ledger.limit = (namer.profile.timeline.room_for_calls()).saturating_sub(self.held);
        }
        let places = &mut Places {
            cache: &mut self.cache,
            thread,
            namer,
        };
        if let Some((time, _)) = steps.first() {
            calls.set_deadline(self.has_deadlines.then_some(*time));
        }
        for (time, step) in steps {
            // A thread that is being traced is not running elsewhere.
            if step.transfer != Transfer::Pause
                && std::mem::replace(doubts, self.doubts) != self.doubts
                && matches!(step.transfer, Transfer::Resume | Transfer::Found)
            {
                calls.lose();
            }
            let time = if self.has_deadlines { 0 } else { *time };
            calls.step(step, time, step.instructions - counted, places);
            counted = step.instructions;
        }
        if calls.size() > MAX_SIZE {
            calls.drain(&mut namer.profile);
        }
        self.held += calls.ledger().map_or(0, |ledger| ledger.calls.len());
    }

    /// Says that `thread` has run unseen, and with `others` that any other may have too.
    pub fn interrupt(&mut self, thread: Option<&Thread>, queue: u32, others: bool) {
        self.doubts += u64::from(others);
        if let Some((calls, _)) =
            thread.and_then(|thread| self.threads.get_mut(&key(thread, queue)))
        {
            calls.lose();
        }
    }

    /// Takes the sample at the end of the last steps of `thread`, and moves all that they showed
    /// to the profile.
    pub fn anchor(&mut self, thread: &Thread, queue: u32, end: &Sampled<'_>, namer: &mut Namer) {
        let Some(index) = self.threads.get_index_of(&key(thread, queue)) else {
            return;
        };
        let places = &mut Places {
            cache: &mut self.cache,
            thread,
            namer,
        };
        self.threads[index].0.anchor(end.user, places);
        self.drain(index, Some(end.sample.time), &mut namer.profile);
    }

    /// Moves all to the profile, and forgets all that refers to it.
    pub fn flush(&mut self, namer: &mut Namer) {
        self.drain_all(&mut namer.profile);
        (self.cache, self.watches) = Default::default();
    }

    fn drain_all(&mut self, profile: &mut Profile) {
        (0..self.threads.len()).for_each(|index| self.drain(index, None, profile));
        self.threads = IndexMap::default();
    }

    fn drain(&mut self, index: usize, now: Option<u64>, profile: &mut Profile) {
        let Some((&(tid, queue), (calls, _))) = self.threads.get_index_mut(index) else {
            return;
        };
        let held = calls.ledger().map_or(0, |ledger| ledger.calls.len());
        self.held = self.held.saturating_sub(held);
        let (watched, functions) = (&self.wanted.watched, &profile.functions);
        let has_name = |function: u32| watched.contains(&*functions[function as usize].name);
        let outlets = &mut Outlets {
            timeline: &mut profile.timeline,
            keeps_all: self.wanted.calls,
            is_watched: &mut |function| {
                !watched.is_empty()
                    && *(self.watches.entry(function)).or_insert_with(|| has_name(function))
            },
            tid: queue.map_or(tid, |queue| Timeline::stand_in_tid(queue, tid == 0)),
        };
        calls.hand_over(now, outlets);
        calls.drain(profile);
    }
}

fn key(thread: &Thread, queue: u32) -> Key {
    (thread.task.tid, (!thread.is_one_task()).then_some(queue))
}
