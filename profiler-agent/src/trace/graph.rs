//! The graph of the basic blocks that traces have reached so far.

use std::collections::hash_map::Entry;
use std::sync::{Arc, OnceLock};

use foldhash::HashMap;

use super::block::{Block, Exit, Isa, Shape};
use super::strides::Strides;
use super::views::View;
use super::{CodeMemory, ImageId, Location, Step, TraceError};

const PAGE: usize = 4096;

/// What a block costs: its two records, and its share of a hash table that may be half empty.
const BLOCK_COST: usize = size_of::<Node>() + size_of::<Block>() + 32;

/// What a section or a page costs besides its code.
const ENTRY_COST: usize = 128;

/// A way out of a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Edge {
    /// To the next instruction: a condition failed, or a call returned.
    Next,
    /// To the target of a direct or conditional exit.
    Target,
}

impl Edge {
    /// The distance from the start of `block` to where the edge leads.
    pub fn distance(self, block: &Block) -> i64 {
        match self {
            Self::Next => block.end(),
            Self::Target => block.target(),
        }
    }
}

/// The index of a block, or else a reason why the walk must leave its fast loop.
///
/// Every reason is past the end of the graph, so the bounds check is the only test that it needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Link(pub u32);

impl Link {
    /// Only the runtime address is known.
    pub const ADDRESS: Self = Self(u32::MAX);
    /// The top of the return stack.
    pub const RETURN: Self = Self(u32::MAX - 1);
    /// A return to a place of which only the runtime address is known.
    pub const RETURN_ADDRESS: Self = Self(u32::MAX - 2);
    /// A return that the trace says was not taken, or whose call is unknown.
    pub const IMPOSSIBLE: Self = Self(u32::MAX - 3);
    const UNLINKED: u32 = 1 << 31;

    fn unlinked(from: u32, edge: Edge) -> Self {
        Self(Self::UNLINKED | from << 1 | edge as u32)
    }

    /// The block and the edge, if this is an edge that has not been followed yet.
    #[inline]
    pub fn as_unlinked(self) -> Option<(u32, Edge)> {
        let edge = match self.0 & 1 {
            0 => Edge::Next,
            _ => Edge::Target,
        };
        let from = (self.0 & !Self::UNLINKED) >> 1;
        (Self::UNLINKED..Self::IMPOSSIBLE.0)
            .contains(&self.0)
            .then_some((from, edge))
    }
}

/// The part of a block that the walk reads at each step, in a form that needs no branch on `exit`.
#[derive(Clone, Copy, Debug)]
#[repr(align(16))]
pub(super) struct Node {
    /// Where to go if the next atom is "not taken" and "taken". A direct exit has its target twice.
    pub next: [Link; 2],
    /// Where a call returns to.
    pub after: Link,
    pub instructions: u8,
    /// The atoms that the exit uses up; `u8::MAX` if it needs an address instead.
    pub atoms: u8,
    /// What the exit adds to the depth of calls.
    pub depth: i8,
    pub exit: Exit,
}

const _: () = assert!(size_of::<Node>() == 16);

impl Node {
    fn new(id: u32, shape: Shape) -> Self {
        let after = Link::unlinked(id, Edge::Next);
        let target = Link::unlinked(id, Edge::Target);
        let (next, atoms, depth) = match shape.exit {
            Exit::Fall | Exit::Jump | Exit::ZeroLengthCall => ([target; 2], 0, 0),
            Exit::Call => ([target; 2], 0, 1),
            Exit::Conditional | Exit::Waypoint => ([after, target], 1, 0),
            Exit::Return => ([Link::IMPOSSIBLE, Link::RETURN], 1, -1),
            Exit::IndirectCall => ([Link::IMPOSSIBLE; 2], u8::MAX, 1),
            Exit::IndirectJump
            | Exit::FarJump
            | Exit::Trap
            | Exit::TrapReturn
            | Exit::GuestEntry => ([Link::IMPOSSIBLE; 2], u8::MAX, 0),
        };
        Self {
            next,
            after,
            instructions: shape.instructions,
            atoms,
            depth,
            exit: shape.exit,
        }
    }
}

/// The blocks of one filling of the graph, once it was flushed. Undrained counts keep them alive.
pub(super) type Generation = Arc<OnceLock<Vec<Block>>>;

#[derive(Default)]
struct Image {
    /// Sections by file offset, length and instruction set.
    sections: HashMap<(u64, u32, Isa), u32>,
    /// Code by page number, with the rest of an instruction that may start in the page.
    pages: HashMap<u64, Vec<u8>>,
}

/// The basic blocks of all images, built on first use and shared by all processes and queues.
///
/// Blocks belong to a *section*: the range of an image that one mapping shows. They are linked
/// only within it, so a link holds in every process, wherever the section is mapped.
pub struct BlockGraph {
    pub(super) nodes: Vec<Node>,
    pub(super) blocks: Vec<Block>,
    pub(super) strides: Strides,
    pub(super) generation: Generation,
    /// Blocks by section and start.
    starts: HashMap<u64, u32>,
    /// The first so many bytes of a block, as a block of their own.
    prefixes: HashMap<(u32, u16), u32>,
    images: HashMap<ImageId, Image>,
    /// For each section, what turns a file offset into an address where it was last viewed.
    biases: Vec<u64>,
    used_bytes: usize,
    budget_bytes: usize,
}

impl Default for BlockGraph {
    fn default() -> Self {
        Self::with_budget(Self::DEFAULT_BUDGET_BYTES)
    }
}

impl BlockGraph {
    /// The budget of [`BlockGraph::default`].
    pub const DEFAULT_BUDGET_BYTES: usize = 32 << 20;

    /// A graph that starts afresh whenever its blocks and code outgrow `bytes`, at most 4 GiB.
    pub fn with_budget(bytes: usize) -> Self {
        Self {
            nodes: Vec::new(),
            blocks: Vec::new(),
            strides: Strides::new(),
            generation: Generation::default(),
            starts: HashMap::default(),
            prefixes: HashMap::default(),
            images: HashMap::default(),
            biases: Vec::new(),
            used_bytes: 0,
            // This also keeps the indexes of blocks clear of the other values of a link.
            budget_bytes: bytes.min(u32::MAX as usize),
        }
    }

    /// The bytes that count against the budget.
    pub fn used_bytes(&self) -> usize {
        self.used_bytes
    }

    /// Drops what is known of `image`, so that its ID can be given to other code.
    ///
    /// Its blocks become unreachable, and their memory returns at the next flush.
    pub fn forget(&mut self, image: ImageId) {
        if let Some(image) = self.images.remove(&image) {
            self.used_bytes -= image.pages.len() * (PAGE + ENTRY_COST);
        }
    }

    pub(super) fn is_over_budget(&self) -> bool {
        self.used_bytes > self.budget_bytes
    }

    pub(super) fn flush(&mut self) {
        let old = std::mem::replace(self, Self::with_budget(self.budget_bytes));
        old.generation.get_or_init(|| old.blocks);
    }

    /// Returns the ID of the section that has `bytes` bytes from `at`.
    pub(super) fn section(&mut self, at: Location, bytes: u32, isa: Isa) -> u32 {
        let sections = &mut self.images.entry(at.image).or_default().sections;
        *sections.entry((at.offset, bytes, isa)).or_insert_with(|| {
            self.used_bytes += ENTRY_COST;
            self.biases.push(0);
            self.biases.len() as u32 - 1
        })
    }

    /// Puts a section where `view` has it, for [`Self::address`].
    pub(super) fn bind(&mut self, view: &View) {
        self.biases[view.section as usize] = view.base.wrapping_sub(view.at.offset);
    }

    /// The runtime address `distance` bytes from the start of `block`.
    #[inline]
    pub(super) fn address(&self, block: &Block, distance: i64) -> u64 {
        self.biases[block.section as usize].wrapping_add(block.location_at(distance).offset)
    }

    /// The step from the end of block `id` to `to`.
    #[inline]
    pub(super) fn step(&self, id: u32, to: u64, instructions: u64) -> Step {
        let block = &self.blocks[id as usize];
        Step {
            from: self.address(block, block.last()),
            to,
            instructions,
            bytes: block.shape.last_instruction_bytes,
            transfer: block.shape.exit.transfer(),
        }
    }

    /// Returns the block at `address`, if it was built.
    #[inline]
    pub(super) fn find(&self, view: &View, address: u64) -> Option<u32> {
        self.starts.get(&view.key(address)).copied()
    }

    /// Builds the block at `address`, which `view` holds.
    pub(super) fn build(
        &mut self,
        view: &View,
        address: u64,
        memory: &mut impl CodeMemory,
    ) -> Result<u32, TraceError> {
        let start = (address - view.base) as u32;
        let at = Location {
            offset: view.at.offset.wrapping_add(start.into()),
            ..view.at
        };
        let in_section = (view.bytes - start) as usize;
        let in_page = PAGE - at.offset as usize % PAGE;
        let mut code = self.code(at, memory)?;
        if code.len() > in_section && !view.is_continued(memory) {
            code = &code[..in_section];
        }
        let shape = view.isa.scan(code, in_section.min(in_page))?;
        let mut block = Block {
            image: at.image,
            file_offset: at.offset,
            section: view.section,
            shape,
            leaves_section: false,
        };
        block.leaves_section = !view.holds(address.wrapping_add_signed(block.target()));
        let id = self.push(block);
        self.starts.insert(view.key(address), id);
        Ok(id)
    }

    /// Returns a block of the first `bytes` bytes of block `id`, which must end an instruction.
    pub(super) fn prefix(
        &mut self,
        id: u32,
        bytes: u16,
        isa: Isa,
        memory: &mut impl CodeMemory,
    ) -> Result<u32, TraceError> {
        if let Some(&prefix) = self.prefixes.get(&(id, bytes)) {
            return Ok(prefix);
        }
        let block = self.blocks[id as usize];
        let shape = isa.scan(self.code(block.location(), memory)?, bytes.into())?;
        if shape.bytes != bytes {
            return Err(TraceError::Mismatch);
        }
        let prefix = self.push(Block { shape, ..block });
        self.prefixes.insert((id, bytes), prefix);
        Ok(prefix)
    }

    /// Records that `edge` of block `from` leads to block `to` of the same section.
    pub(super) fn link(&mut self, from: u32, edge: Edge, to: u32) {
        let direct = edge == Edge::Target && self.nodes[from as usize].exit.is_direct();
        if direct && self.may_lead_directly(to, from) {
            return;
        }
        let node = &mut self.nodes[from as usize];
        for link in node.next.iter_mut().chain([&mut node.after]) {
            if *link == Link::unlinked(from, edge) {
                *link = Link(to);
            }
        }
    }

    /// Whether direct links may lead from one block to another.
    ///
    /// A cycle of them would trap the fast loop, which has no other guard. So the edge that would
    /// close one stays unlinked, and the slow path sees each lap.
    fn may_lead_directly(&self, mut from: u32, to: u32) -> bool {
        const PATIENCE: usize = 64;
        for _ in 0..PATIENCE {
            match self.nodes.get(from as usize) {
                _ if from == to => return true,
                Some(node) if node.atoms == 0 => from = node.next[1].0,
                _ => return false,
            }
        }
        true
    }

    fn push(&mut self, block: Block) -> u32 {
        let id = self.nodes.len() as u32;
        self.nodes.push(Node::new(id, block.shape));
        self.blocks.push(block);
        self.used_bytes += BLOCK_COST;
        id
    }

    /// The code from `at` to the end of the last instruction that can start in its page.
    fn code(&mut self, at: Location, memory: &mut impl CodeMemory) -> Result<&[u8], TraceError> {
        let within = at.offset as usize % PAGE;
        let offset = at.offset - within as u64;
        let page = match self.images.entry(at.image).or_default().pages.entry(offset) {
            Entry::Occupied(page) => page.into_mut(),
            Entry::Vacant(vacant) => {
                let mut page = vec![0; PAGE + Isa::MAX_INSTRUCTION - 1];
                let read = memory.read(Location { offset, ..at }, &mut page);
                // A failure is not remembered: the file may be readable later.
                if read == 0 {
                    return Err(TraceError::MissingCode);
                }
                page.truncate(read);
                self.used_bytes += PAGE + ENTRY_COST;
                vacant.insert(page)
            }
        };
        page.get(within..).ok_or(TraceError::MissingCode)
    }
}
