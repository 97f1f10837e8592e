//! Turns the changes of one thread's stack into calls that nest.

use super::ledger::{Ledger, Outlets};
use super::pace::{Edge, Pace};
use super::places::{Place, Places};
use super::tree::{Node, Tree};
use crate::profile::TracedCall;
use crate::trace::{Step, Transfer};

/// A deeper stack is cut, and begun anew from its innermost frames.
const MAX_OPEN: usize = 1 << 16;
/// Depths are counted from here until the outermost frame is known.
const FIRST_DEPTH: u32 = 1 << 31;

/// A thread's stack.
#[derive(Clone, Copy)]
pub struct Here<'a> {
    pub tree: &'a Tree,
    pub callers: Node,
    /// What runs on top of them, unless the thread is out of sight.
    pub place: Option<Place>,
}

/// A call that has not ended.
struct Level {
    /// `None` if the tree has forgotten them.
    callers: Option<Node>,
    /// The function whose code it runs, which may be a part of another.
    running: u32,
    /// Its index in the ledger, if there was room.
    call: Option<usize>,
    /// The call whose place it took by a jump.
    replaced: Option<usize>,
}

/// How a stack follows from the open calls.
enum Change {
    /// It has so many of them.
    Keep(usize),
    Enter,
    Return,
}

#[derive(Default)]
pub struct Nesting {
    pub ledger: Ledger,
    pace: Pace,
    open: Vec<Level>,
    /// The depth of the first of them.
    depth: u32,
    /// Whether they were cut only to be handed over, and the trace may go on from there.
    is_paused: bool,
    /// When the steps so far had all been taken, in trace without times of its own.
    deadline: Option<u64>,
}

impl Nesting {
    /// Starts with no calls, at `time` unless that is 0.
    pub fn since(time: u64) -> Self {
        Self {
            pace: Pace::since(time),
            ..Self::default()
        }
    }

    /// Says by when the next steps were all taken, if they have no times.
    pub fn set_deadline(&mut self, deadline: Option<u64>) {
        let earlier = std::mem::replace(&mut self.deadline, deadline);
        if earlier.is_some() && earlier != deadline {
            self.pace.settle(earlier, &mut self.ledger.calls);
        }
    }

    /// Takes instructions that ran with this stack.
    #[inline]
    pub fn run(&mut self, instructions: u64, here: Here<'_>, places: &Places<'_>) {
        if std::mem::take(&mut self.is_paused) {
            self.begin(here, places);
            self.ledger.continue_last();
        }
        self.pace.run(instructions);
    }

    /// Takes the step that followed them, and the stack that it led to.
    #[inline]
    pub fn step(&mut self, step: &Step, time: u64, here: Here<'_>, places: &Places<'_>) {
        let Some(place) = here.place.filter(|_| step.transfer != Transfer::Pause) else {
            return self.pace.see(time, &mut self.ledger.calls);
        };
        let change = (self.change(here)).filter(|_| step.transfer != Transfer::Found);
        if change.is_none() {
            self.cut(here.tree);
        }
        if step.from == 0 {
            self.pace.gap();
        }
        self.pace.see(time, &mut self.ledger.calls);
        let depth = self.open.len();
        match change {
            None => return self.begin(here, places),
            Some(Change::Enter) => return self.enter(here.callers, place.function, false, places),
            Some(Change::Keep(count)) => (count..depth).for_each(|_| self.leave(false)),
            Some(Change::Return) => self.leave(false),
        }
        // A signal handler returns to other code at the same depth.
        let has_returned = step.transfer == Transfer::Return && self.open.len() == depth;
        let Some(level) = self.open.last_mut() else {
            self.depth = self.depth.saturating_sub(1);
            return self.enter(here.callers, place.function, true, places);
        };
        level.callers = Some(here.callers);
        if level.running != place.function {
            self.jump(here.callers, place, has_returned, places);
        }
    }

    /// Ends the open calls because the trace does.
    pub fn cut(&mut self, tree: &Tree) {
        self.is_paused = false;
        let Some(outermost) = self.open.first() else {
            return;
        };
        let (root, first) = (outermost.callers, outermost.call);
        (0..self.open.len()).for_each(|_| self.leave(true));
        let (Some(root), Some(first)) = (root, first) else {
            return;
        };
        // A sample may have told of callers that the trace never reached.
        for (_, caller) in tree.callers(root) {
            self.depth = self.depth.saturating_sub(1);
            let call = TracedCall {
                function: caller.function,
                depth: self.depth,
                is_cut_at_start: true,
                is_cut_at_end: true,
                ..self.ledger.calls[first]
            };
            self.pace.stamp(self.ledger.calls.len(), Edge::End);
            self.ledger.calls.push(call);
        }
        self.ledger.anchor_last(tree.is_bottom(tree.root_of(root)));
    }

    /// Hands over all calls. `now` is when the trace was read, if it ends there.
    pub fn hand_over(&mut self, here: Here<'_>, now: Option<u64>, outlets: &mut Outlets<'_>) {
        let is_open = self.is_paused || !self.open.is_empty();
        match now {
            Some(_) if self.open.is_empty() => self.pace.gap(),
            Some(_) if here.place.is_none() => self.pace.end_unseen(),
            _ => {}
        }
        self.cut(here.tree);
        self.is_paused = is_open;
        let is_timed = self.pace.has_times();
        let now = now.or(self.deadline.take());
        self.pace.settle(now, &mut self.ledger.calls);
        self.ledger.hand_over(is_timed, outlets);
    }

    /// How many of the stack's innermost callers are not yet open calls' own: 1 during a trap.
    pub fn callers_ahead(&mut self, here: Here<'_>) -> usize {
        let Some(top) = self.open.last().map(|level| level.callers) else {
            return 0;
        };
        let ahead = (here.tree.outward(here.callers)).position(|node| Some(node) == top);
        ahead.unwrap_or_else(|| {
            self.cut(here.tree);
            0
        })
    }

    /// Takes the new names of the open calls' callers, innermost first.
    pub fn rename(&mut self, mut nodes: impl Iterator<Item = Node>) {
        for level in self.open.iter_mut().rev() {
            level.callers = nodes.next();
        }
    }

    #[inline]
    fn change(&self, here: Here<'_>) -> Option<Change> {
        let top = self.open.last()?.callers?;
        let outer = |node| here.tree.caller(node).map(|caller| caller.outer);
        if here.callers == top {
            Some(Change::Keep(self.open.len()))
        } else if outer(here.callers) == Some(top) {
            (self.open.len() < MAX_OPEN).then_some(Change::Enter)
        } else if outer(top) == Some(here.callers) {
            Some(Change::Return)
        } else {
            let is_here = |level: &Level| level.callers == Some(here.callers);
            Some(Change::Keep(self.open.iter().rposition(is_here)? + 1))
        }
    }

    /// Opens the calls that are under way where trace begins.
    fn begin(&mut self, here: Here<'_>, places: &Places<'_>) {
        self.ledger.begin_stretch();
        self.depth = FIRST_DEPTH;
        let callers: Vec<_> = here.tree.callers(here.callers).collect();
        for (_, caller) in callers.iter().rev() {
            self.enter(caller.outer, caller.function, true, places);
        }
        if let Some(place) = here.place {
            let starts_program = place.is_start && here.tree.is_bottom(here.callers);
            self.enter(here.callers, place.function, !starts_program, places);
        }
    }

    fn enter(&mut self, callers: Node, function: u32, is_cut: bool, places: &Places<'_>) {
        let call = self.ledger.add(TracedCall {
            owner: places.thread.owner,
            function,
            depth: self.depth + self.open.len() as u32,
            is_cut_at_start: is_cut,
            ..TracedCall::default()
        });
        call.inspect(|&call| self.pace.stamp(call, Edge::Start));
        self.open.push(Level {
            callers: Some(callers),
            running: function,
            call,
            replaced: None,
        });
    }

    fn leave(&mut self, is_cut: bool) {
        if let Some(call) = self.open.pop().and_then(|level| level.call) {
            self.ledger.calls[call].is_cut_at_end = is_cut;
            self.pace.stamp(call, Edge::End);
        }
    }

    /// Goes on in another function at the same depth.
    fn jump(&mut self, callers: Node, place: Place, has_returned: bool, places: &Places<'_>) {
        let top = self.open.len() - 1;
        let level = &mut self.open[top];
        let left = std::mem::replace(&mut level.running, place.function);
        if has_returned || place.is_start && !places.are_parts([left, place.function]) {
            let replaced = level.call;
            self.leave(false);
            self.enter(callers, place.function, false, places);
            self.open[top].replaced = replaced;
        } else if let (Some(part), Some(whole)) = (level.call, level.replaced)
            && self.ledger.calls[whole].function == place.function
        {
            // What looked like a tail call has come back, so it was a part that has no name.
            self.ledger.strike(part);
            (level.call, level.replaced) = (Some(whole), None);
        }
    }
}
