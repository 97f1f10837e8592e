//! The call stacks of all traced threads.

use foldhash::fast::RandomState;
use indexmap::IndexMap;

use super::calls::Calls;
use super::owners::Thread;
use super::places::{Cache, Places};
use crate::profile::namer::Namer;
use crate::trace::{Step, Transfer};
use crate::unwind::Unwound;

/// A thread's counts move to the profile when it holds this many things.
const MAX_SIZE: usize = 1 << 18;

#[derive(Default)]
pub struct Stacks {
    /// Each with the value that `doubts` had when it last ran.
    threads: IndexMap<(u32, Option<u32>), (Calls, u64), RandomState>,
    /// How often a thread may have run unseen, without its being known which.
    doubts: u64,
    cache: Cache,
}

impl Stacks {
    /// Takes steps of a call to a decoder that had `counted` so many instructions before.
    pub fn steps(
        &mut self,
        thread: &Thread,
        queue: u32,
        steps: &[(u64, Step)],
        mut counted: u64,
        namer: &mut Namer,
    ) {
        let (calls, doubts) = self.threads.entry(key(thread, queue)).or_default();
        let places = &mut Places {
            cache: &mut self.cache,
            thread,
            namer,
        };
        for (_, step) in steps {
            // A thread that is being traced is not running elsewhere.
            if step.transfer != Transfer::Pause
                && std::mem::replace(doubts, self.doubts) != self.doubts
                && matches!(step.transfer, Transfer::Resume | Transfer::Found)
            {
                calls.lose();
            }
            calls.step(step, step.instructions - counted, places);
            counted = step.instructions;
        }
        if calls.size() > MAX_SIZE {
            calls.drain(&mut namer.profile);
        }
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

    /// Takes the stack that `thread` has at the end of its last steps.
    pub fn anchor(
        &mut self,
        thread: &Thread,
        queue: u32,
        unwound: &Unwound<'_>,
        namer: &mut Namer,
    ) {
        if let Some((calls, _)) = self.threads.get_mut(&key(thread, queue)) {
            let cache = &mut self.cache;
            calls.anchor(
                unwound,
                &mut Places {
                    cache,
                    thread,
                    namer,
                },
            );
            calls.drain(&mut namer.profile);
        }
    }

    /// Moves all counts to the profile, and forgets all that refers to it.
    pub fn flush(&mut self, namer: &mut Namer) {
        for (mut calls, _) in std::mem::take(self).threads.into_values() {
            calls.drain(&mut namer.profile);
        }
    }
}

fn key(thread: &Thread, queue: u32) -> (u32, Option<u32>) {
    (thread.task.tid, (!thread.is_one_task()).then_some(queue))
}
