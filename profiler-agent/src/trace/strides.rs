//! A cache of where several atoms at once lead from a block.
//!
//! Following a link takes a load that depends on the one before, and that latency limits the walk.
//! Hot code takes the same few paths again and again, so one look-up can stand for many links.

use super::graph::{Link, Node};

/// The atoms that select a stride.
pub(super) const STRIDE_ATOMS: u32 = u8::BITS;

const SLOTS: usize = 4096;
const MAX_BLOCKS: u8 = 32;

/// A path of blocks. Only the last may call or return, so a stride acts like one [`Node`].
#[derive(Clone, Copy)]
#[repr(align(32))]
pub(super) struct Stride {
    /// The first block, above the atoms.
    key: u64,
    /// Runs that the sink has not been told of.
    runs: u64,
    pub next: Link,
    /// The last block. Where its call returns to may be linked after the stride was made.
    pub last: u32,
    pub instructions: u16,
    pub branches: u8,
    pub atoms: u8,
    pub depth: i8,
    blocks: u8,
}

const _: () = assert!(size_of::<Stride>() == 32);

impl Stride {
    const EMPTY: Self = Self {
        key: u64::MAX,
        runs: 0,
        next: Link::IMPOSSIBLE,
        last: 0,
        instructions: 0,
        branches: 0,
        atoms: 0,
        depth: 0,
        blocks: 0,
    };

    /// Follows the path of `key`, unless it is empty or has an edge that is not linked yet.
    fn new(key: u64, nodes: &[Node]) -> Option<Self> {
        let mut stride = Self { key, ..Self::EMPTY };
        for (link, node, atom) in path(key, nodes) {
            let node = node?;
            let next = node.next[usize::from(atom)];
            if next == Link::IMPOSSIBLE {
                break;
            }
            (stride.next, stride.last, stride.depth) = (next, link.0, node.depth);
            stride.instructions += u16::from(node.instructions);
            stride.branches += u8::from(node.exit.branches(atom));
            stride.atoms += node.atoms;
            stride.blocks += 1;
            if node.depth != 0
                || u32::from(stride.atoms) == STRIDE_ATOMS
                || stride.blocks == MAX_BLOCKS
            {
                break;
            }
        }
        let is_linked = stride.blocks > 0 && stride.next.as_unlinked().is_none();
        is_linked.then_some(stride)
    }

    /// Calls `ran` with each block and its runs, and forgets the runs.
    fn settle(&mut self, nodes: &[Node], ran: &mut impl FnMut(u32, u64)) {
        let runs = std::mem::take(&mut self.runs);
        if runs > 0 {
            let blocks = path(self.key, nodes).take(self.blocks.into());
            blocks.for_each(|(link, _, _)| ran(link.0, runs));
        }
    }
}

/// The links on the path of `key`, without end: each with its block, if any, and the next atom.
fn path(key: u64, nodes: &[Node]) -> impl Iterator<Item = (Link, Option<&Node>, bool)> {
    let (mut link, mut atoms) = (Link((key >> STRIDE_ATOMS) as u32), key as u8);
    std::iter::repeat_with(move || {
        let step @ (_, node, atom) = (link, nodes.get(link.0 as usize), atoms >> 7 == 1);
        if let Some(node) = node {
            link = node.next[usize::from(atom)];
            atoms <<= node.atoms & 1;
        }
        step
    })
}

/// A direct-mapped cache of strides, of a fixed size. Each counts its own runs during a walk.
pub(super) struct Strides {
    slots: Box<[Stride; SLOTS]>,
    /// The slots that have runs.
    used: Vec<u16>,
}

impl Strides {
    pub fn new() -> Self {
        let slots = vec![Stride::EMPTY; SLOTS].try_into();
        Self {
            slots: slots.ok().expect("the length is SLOTS"),
            used: Vec::new(),
        }
    }

    /// Counts a run of the stride from `link` by the top bits of `atoms`, and returns the stride.
    ///
    /// If that evicts another, `ran` gets its blocks and their runs.
    #[inline(always)]
    pub fn take(
        &mut self,
        link: Link,
        atoms: u64,
        nodes: &[Node],
        mut ran: impl FnMut(u32, u64),
    ) -> Option<&Stride> {
        let atoms = atoms >> (u64::BITS - STRIDE_ATOMS);
        let key = u64::from(link.0) << STRIDE_ATOMS | atoms;
        // Blocks that run together have neighbouring indexes, so only the atoms need scattering.
        let slot = (link.0 as usize ^ ((atoms as usize * 0x9e37) >> 4)) % SLOTS;
        if self.slots[slot].key != key || self.slots[slot].runs == 0 {
            self.prepare(slot, key, nodes, &mut ran)?;
        }
        self.slots[slot].runs += 1;
        Some(&self.slots[slot])
    }

    #[inline(never)]
    fn prepare(
        &mut self,
        slot: usize,
        key: u64,
        nodes: &[Node],
        ran: &mut impl FnMut(u32, u64),
    ) -> Option<()> {
        let is_listed = self.slots[slot].runs > 0;
        if self.slots[slot].key != key {
            let stride = Stride::new(key, nodes)?;
            std::mem::replace(&mut self.slots[slot], stride).settle(nodes, ran);
        }
        if !is_listed {
            self.used.push(slot as u16);
        }
        Some(())
    }

    /// Calls `ran` with the blocks and the runs of every stride that was taken since the last time.
    pub fn settle(&mut self, nodes: &[Node], mut ran: impl FnMut(u32, u64)) {
        for slot in self.used.drain(..) {
            self.slots[usize::from(slot)].settle(nodes, &mut ran);
        }
    }
}
