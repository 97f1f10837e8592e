//! The call stacks that one thread has had, as a tree whose roots can still gain callers.

use foldhash::HashMap;
use foldhash::fast::RandomState;
use indexmap::IndexMap;
use profiler_ebpf::annotation::MAX_USER_FRAMES;

use crate::profile::{Measure, Profile, Stack, Weight};

const MEASURE: &str = "traced-instructions";

/// The callers that are kept when the tree is emptied.
const MAX_DEPTH: usize = 4 * MAX_USER_FRAMES;

/// A stack of callers.
pub type Node = u32;

/// Where a frame waits.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Wait {
    /// In a call that returns to this address.
    Call(u64),
    /// In a trap at the instruction with this address. It has this size if it ran.
    Trap(u64, u8),
}

/// The innermost of some callers.
#[derive(Clone, Copy)]
pub struct Caller {
    pub wait: Wait,
    pub frame: u32,
    pub function: u32,
    pub outer: Node,
}

#[derive(Clone, Copy)]
enum Slot {
    Caller(Caller),
    /// The thread's outermost function is next.
    Bottom,
    /// Nothing is known of further callers, so far.
    Unknown,
}

#[derive(Default)]
pub struct Tree {
    slots: Vec<Slot>,
    inner: HashMap<(Node, Wait), Node>,
    /// Instructions by owner, callers and leaf frame.
    counts: IndexMap<(u32, Node, u32), u64, RandomState>,
}

impl Tree {
    /// A stack with no callers, which is either whole or of unknown depth.
    pub fn root(&mut self, is_whole: bool) -> Node {
        self.add(if is_whole {
            Slot::Bottom
        } else {
            Slot::Unknown
        })
    }

    pub fn size(&self) -> usize {
        self.slots.len() + self.counts.len()
    }

    pub fn caller(&self, node: Node) -> Option<Caller> {
        match self.slots[node as usize] {
            Slot::Caller(caller) => Some(caller),
            _ => None,
        }
    }

    /// `node`, and the stacks that it extends, innermost first. They are limited in number.
    pub fn outward(&self, node: Node) -> impl Iterator<Item = Node> + Clone {
        std::iter::successors(Some(node), |&node| Some(self.caller(node)?.outer)).take(MAX_DEPTH)
    }

    /// The callers of `node`, innermost first, each with the stack that it ends.
    pub fn callers(&self, node: Node) -> impl Iterator<Item = (Node, Caller)> + Clone {
        self.outward(node)
            .filter_map(|node| Some((node, self.caller(node)?)))
    }

    /// The outermost part of `node`.
    pub fn root_of(&self, node: Node) -> Node {
        self.outward(node).last().unwrap_or(node)
    }

    pub fn is_unknown(&self, node: Node) -> bool {
        matches!(self.slots[node as usize], Slot::Unknown)
    }

    pub fn is_bottom(&self, node: Node) -> bool {
        matches!(self.slots[node as usize], Slot::Bottom)
    }

    /// Whether the function called from `outer` has ever waited so.
    pub fn has_waited(&self, outer: Node, wait: Wait) -> bool {
        self.inner.contains_key(&(outer, wait))
    }

    /// `outer` with one more caller, whose frame and function `name` gives.
    #[inline]
    pub fn push(&mut self, outer: Node, wait: Wait, name: impl FnOnce() -> (u32, u32)) -> Node {
        if let Some(&node) = self.inner.get(&(outer, wait)) {
            return node;
        }
        let node = self.root(false);
        self.attach(node, outer, wait, name());
        node
    }

    /// Gives the unknown `root` a caller, which holds for all that was counted under it. Returns
    /// the new root.
    pub fn extend(&mut self, root: Node, wait: Wait, name: (u32, u32)) -> Node {
        let outer = self.root(false);
        self.attach(root, outer, wait, name);
        outer
    }

    /// Says whether `root` is the bottom of the stack.
    pub fn settle(&mut self, root: Node, is_whole: bool) {
        if self.caller(root).is_none() {
            self.slots[root as usize] = if is_whole {
                Slot::Bottom
            } else {
                Slot::Unknown
            };
        }
    }

    pub fn count(&mut self, owner: u32, node: Node, leaf: u32, instructions: u64) {
        *self.counts.entry((owner, node, leaf)).or_default() += instructions;
    }

    /// Moves the counts to `profile`, and forgets all stacks but `kept`, whose new name it returns.
    pub fn drain(&mut self, kept: Node, profile: &mut Profile) -> Node {
        for (&(owner, node, leaf), &count) in &self.counts {
            let measure = Measure {
                name: MEASURE.into(),
                counts_time: false,
            };
            let (mut frames, mut outer) = (vec![leaf], node);
            for (_, caller) in self.callers(node).take(MAX_USER_FRAMES - 1) {
                frames.push(caller.frame);
                outer = caller.outer;
            }
            let stack = Stack {
                measure: profile.measures.insert_full(measure).0 as u32,
                owner,
                frames,
                truncated: !self.is_bottom(outer),
                ..Default::default()
            };
            *profile.traced_stacks.entry(stack).or_default() += Weight {
                samples: count,
                period: count,
            };
        }
        let old = std::mem::take(self);
        let callers: Vec<_> = old.callers(kept).collect();
        let root = self.root(old.is_bottom(old.root_of(kept)));
        callers.iter().rfold(root, |outer, (_, caller)| {
            self.push(outer, caller.wait, || (caller.frame, caller.function))
        })
    }

    fn attach(&mut self, node: Node, outer: Node, wait: Wait, (frame, function): (u32, u32)) {
        self.slots[node as usize] = Slot::Caller(Caller {
            wait,
            frame,
            function,
            outer,
        });
        self.inner.insert((outer, wait), node);
    }

    fn add(&mut self, slot: Slot) -> Node {
        self.slots.push(slot);
        self.slots.len() as Node - 1
    }
}
