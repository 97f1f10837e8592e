//! What the flow engine remembers about the traced program.

use crate::trace::block::Isa;
use crate::trace::graph::{Edge, Link};
use crate::trace::{BlockGraph, TraceError};

/// A place in a running program.
#[derive(Clone, Copy, Debug)]
pub(super) struct Position {
    pub link: Link,
    /// The runtime address of the link's section or, with [`Link::ADDRESS`], of the place itself.
    pub base: u64,
}

impl Position {
    pub fn at(address: u64) -> Self {
        Self {
            link: Link::ADDRESS,
            base: address,
        }
    }

    #[inline]
    pub fn is_block(self, graph: &BlockGraph) -> bool {
        (self.link.0 as usize) < graph.nodes.len()
    }

    #[inline]
    pub fn address(self, graph: &BlockGraph, isa: Isa) -> u64 {
        if let Some(block) = graph.blocks.get(self.link.0 as usize) {
            return block.address(self.base, 0);
        }
        let Some((from, edge)) = self.link.as_unlinked() else {
            return self.base;
        };
        let block = &graph.blocks[from as usize];
        let distance = match edge {
            Edge::Next => block.end(),
            Edge::Target => block.target(),
        };
        isa.wrap(block.address(self.base, distance))
    }
}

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
    /// Where each call returns to, at its depth modulo the length.
    pub ring: [Position; Self::KEPT],
    /// Calls made in this window and not returned from.
    pub depth: i64,
    /// The depth at and below which a return cannot be compressed.
    pub floor: i64,
}

impl Returns {
    const KEPT: usize = 256;

    #[inline]
    pub fn slot(depth: i64) -> usize {
        depth as usize % Self::KEPT
    }

    #[inline]
    pub fn push(&mut self, link: Link, base: u64) {
        self.depth += 1;
        self.ring[Self::slot(self.depth)] = Position { link, base };
    }

    /// Closes the innermost call, and returns whether there was one.
    #[inline]
    pub fn pop(&mut self) -> bool {
        let open = self.depth > 0;
        self.depth -= i64::from(open);
        self.floor = self.floor.min(self.depth);
        open
    }

    pub fn forget(&mut self) {
        self.floor = self.depth;
    }
}

/// The state of one traced processor or thread. Between walks it holds only runtime addresses.
pub(in crate::trace) struct Flow {
    pub(super) position: Position,
    pub(super) atoms: Atoms,
    pub(super) returns: Returns,
    pub(super) isa: Isa,
}

impl Default for Flow {
    fn default() -> Self {
        Self {
            position: Position::at(0),
            atoms: Atoms::default(),
            returns: Returns {
                ring: [Position::at(0); Returns::KEPT],
                depth: 0,
                floor: 0,
            },
            isa: Isa::default(),
        }
    }
}

impl Flow {
    /// Ends the window, and returns how many calls were open.
    pub fn abandon(&mut self) -> u64 {
        self.position = Position::at(0);
        self.atoms = Atoms::default();
        self.returns.floor = 0;
        std::mem::take(&mut self.returns.depth) as u64
    }

    /// Replaces every link by its address.
    pub(super) fn detach(&mut self, graph: &BlockGraph) {
        let detach = |position: &mut Position| {
            *position = Position::at(position.address(graph, self.isa));
        };
        detach(&mut self.position);
        let Returns { ring, depth, floor } = &mut self.returns;
        for depth in (*floor + 1..=*depth).rev().take(Returns::KEPT) {
            detach(&mut ring[Returns::slot(depth)]);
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
