//! What the flow engine remembers about the traced program.

use std::hint::select_unpredictable;

use crate::trace::block::Isa;
use crate::trace::graph::Link;
use crate::trace::{BlockGraph, TraceError};

/// Up to 64 outcomes of branches, 1 for taken. The oldest is the top bit, and unused bits are 0.
#[derive(Clone, Copy, Debug, Default)]
pub(in crate::trace) struct Atoms {
    pub(super) bits: u64,
    pub(super) count: u32,
}

impl Atoms {
    /// The low `count` bits of `bits`, of which the highest is the oldest.
    #[inline]
    pub fn new(bits: u64, count: u32) -> Self {
        Self {
            bits: bits.unbounded_shl(u64::BITS - count),
            count,
        }
    }

    #[inline]
    pub(super) fn has_room_for(self, more: Self) -> bool {
        self.count + more.count <= u64::BITS
    }

    #[inline]
    pub(super) fn append(&mut self, more: Self) {
        self.bits |= more.bits.wrapping_shr(self.count);
        self.count += more.count;
    }
}

/// The calls that are open. Processors compress returns from the innermost 64 at most.
pub(super) struct Returns {
    /// Where each call returns to, at its depth modulo the length. The floor has
    /// [`Link::IMPOSSIBLE`], which spares the fast loop a test.
    links: [Link; Self::SLOTS],
    /// The address for each link that is [`Link::RETURN_ADDRESS`].
    addresses: [u64; Self::SLOTS],
    /// Calls made in this window and not returned from.
    pub depth: i64,
    /// The depth at and below which a return cannot be compressed.
    pub floor: i64,
    /// Whether the walk failed at a return from the floor.
    pub ran_out: bool,
}

impl Returns {
    const SLOTS: usize = 256;

    #[inline]
    fn slot(depth: i64) -> usize {
        depth as usize % Self::SLOTS
    }

    #[inline]
    pub fn push(&mut self, link: Link) {
        self.depth += 1;
        self.links[Self::slot(self.depth)] = link;
    }

    /// Returns where `next` leads from `depth`, and readies a return to `after`, without a branch.
    #[inline(always)]
    pub fn follow(&mut self, next: Link, after: Link, depth: i64) -> Link {
        let caller = self.links[Self::slot(depth)];
        // The slot above the top is free, so this has no effect unless the depth then grows.
        self.links[Self::slot(depth + 1)] = after;
        select_unpredictable(next == Link::RETURN, caller, next)
    }

    /// Closes the innermost call, and returns whether there was one.
    #[inline]
    pub fn pop(&mut self) -> bool {
        let open = self.depth > 0;
        self.depth -= i64::from(open);
        if self.depth < self.floor {
            self.forget();
        }
        open
    }

    pub fn forget(&mut self) {
        self.floor = self.depth;
        self.links[Self::slot(self.floor)] = Link::IMPOSSIBLE;
    }
}

/// The state of one traced processor or thread. Between walks it holds only runtime addresses.
pub(in crate::trace) struct Flow {
    /// The next block to run.
    pub(super) link: Link,
    /// Its address, if the link is [`Link::ADDRESS`].
    address: u64,
    pub(super) atoms: Atoms,
    pub(super) returns: Returns,
    pub(super) isa: Isa,
    /// The time of the packets being read.
    pub(super) now: Option<u64>,
    /// The time of the last packet that the walk has reached.
    pub(super) reached: Option<u64>,
}

impl Default for Flow {
    fn default() -> Self {
        Self {
            link: Link::ADDRESS,
            address: 0,
            atoms: Atoms::default(),
            returns: Returns {
                links: [Link::IMPOSSIBLE; Returns::SLOTS],
                addresses: [0; Returns::SLOTS],
                depth: 0,
                floor: 0,
                ran_out: false,
            },
            isa: Isa::default(),
            now: None,
            reached: None,
        }
    }
}

impl Flow {
    /// Ends the window, and returns how many calls were open.
    pub fn abandon(&mut self) -> u64 {
        self.place(0);
        self.atoms = Atoms::default();
        let open = std::mem::take(&mut self.returns.depth);
        self.returns.forget();
        self.returns.ran_out = false;
        open as u64
    }

    pub(super) fn place(&mut self, address: u64) {
        (self.link, self.address) = (Link::ADDRESS, address);
    }

    /// The runtime address of `link`, which was followed to `depth`.
    #[inline]
    pub(super) fn address_of(&self, link: Link, depth: i64, graph: &BlockGraph) -> u64 {
        if let Some(block) = graph.blocks.get(link.0 as usize) {
            return graph.address(block, 0);
        }
        match link.as_unlinked() {
            Some((from, edge)) => {
                let block = &graph.blocks[from as usize];
                self.isa.wrap(graph.address(block, edge.distance(block)))
            }
            None if link == Link::RETURN_ADDRESS => {
                self.returns.addresses[Returns::slot(depth + 1)]
            }
            None => self.address,
        }
    }

    /// The address of the next instruction.
    pub(super) fn address(&self, graph: &BlockGraph) -> u64 {
        self.address_of(self.link, self.returns.depth, graph)
    }

    /// Replaces every link by its address.
    pub(super) fn detach(&mut self, graph: &BlockGraph) {
        self.place(self.address(graph));
        let Returns { depth, floor, .. } = self.returns;
        let floor = floor.max(depth - (Returns::SLOTS as i64 - 1));
        self.returns.links[Returns::slot(floor)] = Link::IMPOSSIBLE;
        for depth in floor..depth {
            let slot = Returns::slot(depth + 1);
            if self.returns.links[slot] != Link::IMPOSSIBLE {
                self.returns.addresses[slot] =
                    self.address_of(self.returns.links[slot], depth, graph);
                self.returns.links[slot] = Link::RETURN_ADDRESS;
            }
        }
    }
}

/// Notices a walk that comes back to a place without using any trace (Brent's cycle detection).
#[derive(Default)]
pub(super) struct Laps {
    mark: Option<(u64, u32)>,
    steps: u64,
}

impl Laps {
    pub fn check(&mut self, address: u64, atoms_left: u32) -> Result<(), TraceError> {
        let here = Some((address, atoms_left));
        if self.mark == here {
            return Err(TraceError::EndlessLoop);
        }
        self.steps += 1;
        if self.steps.is_power_of_two() {
            self.mark = here;
        }
        Ok(())
    }
}
