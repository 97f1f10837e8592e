//! Follows one thread's calls and returns, and the jumps that are more than they seem.
//!
//! A stack is its callers and the function that is running, so a tail call needs no rule. Where
//! the rules cannot tell, the stack starts afresh with an unknown root.

use foldhash::{HashMap, HashSet};

use super::ledger::{Ledger, Outlets};
use super::nesting::{Here, Nesting};
use super::places::{Place, Places};
use super::tree::{Node, Tree, Wait};
use crate::profile::Profile;
use crate::trace::pt::is_kernel;
use crate::trace::{Step, Transfer};
use crate::unwind::{End, Unwound};

pub struct Calls {
    tree: Tree,
    callers: Node,
    /// Where the current run of instructions began.
    at: Option<Place>,
    /// The stacks that the thread has switched away from, by where they go on: one stack and how
    /// many there are like it, or `None` if they differ.
    parked: HashMap<u64, Option<(Node, u32)>>,
    /// Whether there are no others, which takes all trace since the program began.
    knows_all_parked: bool,
    /// The instructions that have switched stacks.
    switches: HashSet<u64>,
    /// Whether instructions are counted by stack.
    counts: bool,
    /// The single calls, where they are wanted.
    nesting: Option<Nesting>,
}

impl Calls {
    pub fn new(counts: bool, nesting: Option<Nesting>) -> Self {
        let mut tree = Tree::default();
        Self {
            callers: tree.root(false),
            tree,
            at: None,
            parked: HashMap::default(),
            knows_all_parked: false,
            switches: HashSet::default(),
            counts,
            nesting,
        }
    }

    pub fn size(&self) -> usize {
        self.tree.size() + self.parked.len() + self.switches.len()
    }

    pub fn ledger(&mut self) -> Option<&mut Ledger> {
        Some(&mut self.nesting.as_mut()?.ledger)
    }

    /// Says by when the next steps were all taken, if they have no times.
    pub fn set_deadline(&mut self, time: Option<u64>) {
        (self.nesting.iter_mut()).for_each(|nesting| nesting.set_deadline(time));
    }

    /// Takes a step that ended a run of so many `instructions`, and its time or 0.
    pub fn step(&mut self, step: &Step, time: u64, instructions: u64, places: &mut Places<'_>) {
        if let Some((nesting, here)) = self.nesting() {
            nesting.run(instructions, here, places);
        }
        self.follow(step, instructions, places);
        if let Some((nesting, here)) = self.nesting() {
            nesting.step(step, time, here, places);
        }
    }

    /// Moves the single calls to `outlets`. Those that are open end here, at `now` if given.
    pub fn hand_over(&mut self, now: Option<u64>, outlets: &mut Outlets<'_>) {
        if let Some((nesting, here)) = self.nesting() {
            nesting.hand_over(here, now, outlets);
        }
    }

    #[inline]
    fn nesting(&mut self) -> Option<(&mut Nesting, Here<'_>)> {
        let here = Here {
            tree: &self.tree,
            callers: self.callers,
            place: self.at,
        };
        Some((self.nesting.as_mut()?, here))
    }

    fn follow(&mut self, step: &Step, instructions: u64, places: &mut Places<'_>) {
        if instructions > 0 && self.counts {
            let leaf = self.at.unwrap_or_else(|| places.at(step.from)).leaf;
            self.tree
                .count(places.thread.owner, self.callers, leaf, instructions);
        }
        let Step {
            from, to, bytes, ..
        } = *step;
        match step.transfer {
            Transfer::Pause => return,
            Transfer::Lost => return self.lose(),
            Transfer::Direct | Transfer::Found => {}
            Transfer::Call => self.push(Wait::Call(from.wrapping_add(bytes.into())), places),
            Transfer::Trap => self.push(Wait::Trap(from, bytes), places),
            Transfer::Return => self.leave(from, to, places),
            Transfer::Indirect => self.jump(from, to, places),
            Transfer::Resume => self.resume(to, places),
        }
        self.at = (to != 0).then(|| places.at(to));
    }

    /// Says that the thread has run unseen.
    pub fn lose(&mut self) {
        (self.nesting.iter_mut()).for_each(|nesting| nesting.cut(&self.tree));
        self.start(false);
        (self.at, self.knows_all_parked) = (None, false);
    }

    /// Adds the callers from before the trace, given the stack at its end.
    pub fn anchor(&mut self, unwound: &Unwound<'_>, places: &mut Places<'_>) {
        let mut frames = unwound
            .frames
            .iter()
            .map(|(address, _)| *address)
            .peekable();
        let callers = self.tree.callers(self.callers);
        let waits = callers.map(|(_, caller)| caller.wait);
        let waits: Vec<_> = waits.skip_while(|wait| is_kernel(wait.address())).collect();
        let agrees = matches!(waits.first(), Some(Wait::Trap(..)))
            && waits.into_iter().enumerate().all(|(depth, wait)| {
                // An unwinder also shows the code to which a signal handler returns.
                if depth > 0 && matches!(wait, Wait::Trap(..)) {
                    frames.next_if(|&address| !wait.is_at(address));
                }
                frames.next().is_some_and(|address| wait.is_at(address))
            });
        let mut root = self.tree.root_of(self.callers);
        // A sample without a stack has only its address.
        if !agrees || unwound.frames.len() == 1 {
            return;
        }
        if self.tree.is_unknown(root) {
            for address in frames {
                root = self.tree.extend(
                    root,
                    Wait::Call(address.wrapping_add(1)),
                    places.frame(address),
                );
            }
            self.tree.settle(root, unwound.end == End::Root);
        }
    }

    /// Moves what has been counted to `profile`.
    pub fn drain(&mut self, profile: &mut Profile) {
        let ahead = (self.nesting()).map(|(nesting, here)| nesting.callers_ahead(here));
        self.callers = self.tree.drain(self.callers, profile);
        if let Some((nesting, ahead)) = self.nesting.as_mut().zip(ahead) {
            nesting.rename(self.tree.outward(self.callers).skip(ahead));
        }
        self.knows_all_parked &= self.parked.is_empty();
        self.parked.clear();
        self.switches.clear();
    }

    fn start(&mut self, is_whole: bool) {
        self.callers = self.tree.root(is_whole);
    }

    fn push(&mut self, wait: Wait, places: &mut Places<'_>) {
        self.callers = self
            .tree
            .push(self.callers, wait, || places.frame(wait.address()));
    }

    fn leave(&mut self, from: u64, to: u64, places: &mut Places<'_>) {
        let caller = self.tree.caller(self.callers);
        if self.switches.contains(&from) {
            return self.switch(from, to);
        }
        match caller.map(|caller| (caller, caller.wait)) {
            Some((caller, wait)) if wait == Wait::Call(to) => self.callers = caller.outer,
            // A signal handler returns to code that has the kernel end the trap.
            Some((_, Wait::Trap(..))) => {}
            // A retpoline calls into itself, and returns to the target of a jump.
            Some((caller, _)) if caller.function == places.at(from).function => {
                self.callers = caller.outer;
                self.jump(from, to, places);
            }
            None if self.tree.is_unknown(self.callers) => {
                let name = places.frame(Wait::Call(to).address());
                self.callers = self.tree.extend(self.callers, Wait::Call(to), name);
            }
            _ if !self.parked.contains_key(&to)
                && !places.at(to).is_start
                && self.unwind(to, places) => {}
            _ => self.switch(from, to),
        }
    }

    fn jump(&mut self, from: u64, to: u64, places: &mut Places<'_>) {
        let (source, target) = (places.at(from), places.at(to));
        let is_plain = target.is_start || !target.is_bounded || target.function == source.function;
        if self.switches.contains(&from) || !is_plain && self.parked.contains_key(&to) {
            return self.switch(from, to);
        }
        if is_plain
            || places.are_parts([source.function, target.function])
            || self.unwind(to, places)
        {
            return;
        }
        // Under a whole stack, this is code that two functions share, or a part with no name.
        if !self.tree.is_bottom(self.tree.root_of(self.callers)) {
            self.start(false);
        }
    }

    /// Leaves the frames above the one that goes on at `to`, as `longjmp` and exceptions do.
    fn unwind(&mut self, to: u64, places: &mut Places<'_>) -> bool {
        let function = places.at(to).function;
        let mut callers = self.tree.callers(self.callers).map(|(_, caller)| caller);
        // `longjmp` goes to where a call of `setjmp` has returned before.
        let has_called = |outer: &Node| self.tree.has_waited(*outer, Wait::Call(to));
        let outer = callers.clone().map(|caller| caller.outer).find(has_called);
        let outer =
            outer.or_else(|| Some(callers.find(|caller| caller.function == function)?.outer));
        self.callers = outer.unwrap_or(self.callers);
        outer.is_some()
    }

    /// Parks the stack, and takes up the one that goes on at `to`, if only one can be meant.
    fn switch(&mut self, from: u64, to: u64) {
        self.switches.insert(from);
        if let Some(caller) = self.tree.caller(self.callers)
            && let Wait::Call(address) = caller.wait
        {
            let parked = self
                .parked
                .entry(address)
                .or_insert(Some((caller.outer, 0)));
            let alike = parked.filter(|(node, _)| *node == caller.outer);
            *parked = alike.map(|(node, count)| (node, count + 1));
        }
        match self.parked.get_mut(&to) {
            Some(Some((node, count))) if self.knows_all_parked => {
                (self.callers, *count) = (*node, *count - 1);
                if *count == 0 {
                    self.parked.remove(&to);
                }
            }
            _ => self.start(false),
        }
    }

    fn resume(&mut self, to: u64, places: &mut Places<'_>) {
        let callers = self.tree.callers(self.callers);
        let mut traps = callers.filter(|(_, caller)| matches!(caller.wait, Wait::Trap(..)));
        let innermost = traps.clone().next();
        let ended = traps.find(|(_, caller)| caller.wait.is_at(to));
        drop(traps);
        match (ended, innermost) {
            (Some((_, trap)), _) => self.callers = trap.outer,
            _ if places.is_entry_point(to) => {
                self.start(true);
                self.parked.clear();
                self.knows_all_parked = true;
            }
            // A signal handler, which runs on top of the interrupted code.
            (_, Some((node, _))) if places.at(to).is_start => self.callers = node,
            // A fault that was fixed up, or a restartable sequence.
            (_, Some((_, trap))) if places.at(to).function == trap.function => {
                self.callers = trap.outer
            }
            _ => self.lose(),
        }
    }
}

impl Wait {
    /// An address within the instruction.
    fn address(self) -> u64 {
        match self {
            Self::Call(after) => after.wrapping_sub(1),
            Self::Trap(at, _) => at,
        }
    }

    /// Whether a frame at `address` is this one. After a trap, a system call may run again.
    fn is_at(self, address: u64) -> bool {
        match self {
            Self::Call(_) => address == self.address(),
            Self::Trap(at, bytes) => address.wrapping_sub(at) <= bytes.into(),
        }
    }
}
