//! Where the steps of a trace go, in time order.

use std::ops::Range;

use super::BranchListener;
use super::owners::Thread;
use super::stacks::Stacks;
use crate::profile::namer::Namer;
use crate::trace::Step;

pub struct Consumers<'a> {
    pub branches: Option<&'a mut dyn BranchListener>,
    pub stacks: Stacks,
}

impl Consumers<'_> {
    /// Whether any takes steps, which slow decoding.
    pub fn want_steps(&self) -> bool {
        self.branches.is_some() || self.stacks.wanted.is_any()
    }

    /// Takes those in `range` of the timed `steps` of one call to a decoder.
    pub fn steps(
        &mut self,
        thread: &Thread,
        queue: u32,
        steps: &[(u64, Step)],
        range: Range<usize>,
        namer: &mut Namer,
    ) {
        let counted = steps[..range.start]
            .last()
            .map_or(0, |(_, step)| step.instructions);
        let steps = &steps[range];
        if let Some(listener) = &mut self.branches {
            for (time, step) in steps.iter().filter(|(_, step)| step.transfer.is_branch()) {
                listener.branch(step.from, step.to, thread.task, *time);
            }
        }
        self.stacks.steps(thread, queue, steps, counted, namer);
    }

    /// Says that `thread` has run unseen, and with `others` that any other may have too.
    pub fn interrupt(&mut self, thread: Option<&Thread>, queue: u32, others: bool) {
        self.stacks.interrupt(thread, queue, others);
    }
}
