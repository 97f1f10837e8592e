//! What a program executed, independent of any trace format.

use std::ops::Range;
use std::path::PathBuf;

/// A taken branch, from and to. Where tracing starts or stops, the missing side is 0.
pub type Branch = (u64, u64);

/// An executable mapping of a file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mapping {
    /// The file, without symbolic links.
    pub path: PathBuf,
    /// The first address.
    pub start: u64,
    /// The size in bytes, a whole number of pages.
    pub length: u64,
    /// The offset in the file of `start`.
    pub offset: u64,
}

/// How the last instruction of a block passes control on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    /// It is not a branch.
    Fall,
    /// A conditional branch to this target.
    Conditional(u64),
    /// A direct jump to this target.
    Jump(u64),
    /// A direct call of this target.
    Call(u64),
    /// A jump through a register or memory.
    IndirectJump,
    /// A call through a register or memory.
    IndirectCall,
    /// A return.
    Return,
    /// An entry to the kernel, which comes back to the next instruction unless a signal begins or ends.
    Syscall,
}

/// Consecutive instructions, of which only the last can be a branch. Blocks may overlap.
#[derive(Clone, Debug)]
pub struct Block {
    /// The address of each instruction. Never empty.
    pub addresses: Vec<u64>,
    /// The address after the last instruction.
    pub end: u64,
    /// What the last instruction does.
    pub exit: Exit,
}

impl Block {
    /// The address of the first instruction.
    pub fn start(&self) -> u64 {
        self.addresses[0]
    }

    /// The address of the last instruction.
    pub fn last(&self) -> u64 {
        self.addresses[self.addresses.len() - 1]
    }

    /// Whether the block ends in a taken branch within user space, given that `next` follows it.
    pub fn taken(&self, next: u64) -> bool {
        match self.exit {
            Exit::Fall | Exit::Syscall => false,
            Exit::Conditional(_) => next != self.end,
            _ => true,
        }
    }

    /// Whether the block's code allows `next` to follow it.
    pub(super) fn leads_to(&self, next: u64) -> bool {
        match self.exit {
            Exit::Fall => next == self.end,
            Exit::Conditional(target) => next == self.end || next == target,
            Exit::Jump(target) | Exit::Call(target) => next == target,
            Exit::IndirectJump | Exit::IndirectCall | Exit::Return | Exit::Syscall => true,
        }
    }
}

/// The user-space instructions that one thread executed. A `rep` instruction counts once.
#[derive(Clone, Debug)]
pub struct Log {
    /// The executable mappings, the program's own first.
    pub mappings: Vec<Mapping>,
    /// 32 or 64.
    pub(super) bitness: u32,
    pub(super) blocks: Vec<Block>,
    /// Indexes into `blocks`, in order of execution.
    pub(super) path: Vec<u32>,
    /// The address that follows the last block.
    pub(super) next: u64,
}

impl Log {
    /// The name that the kernel would give the task.
    pub fn comm(&self) -> String {
        let name = self.mappings[0].path.file_name().unwrap_or_default();
        name.to_string_lossy().chars().take(15).collect()
    }

    /// The block that ran at position `index`, and the address that followed it.
    pub fn step(&self, index: usize) -> Option<(&Block, u64)> {
        let block = |index: usize| Some(&self.blocks[*self.path.get(index)? as usize]);
        Some((
            block(index)?,
            block(index + 1).map_or(self.next, Block::start),
        ))
    }

    /// Every [`step`](Self::step) in order.
    pub fn steps(&self) -> impl Iterator<Item = (&Block, u64)> {
        (0..).map_while(|index| self.step(index))
    }

    /// The number of instructions executed.
    pub fn instructions(&self) -> u64 {
        self.steps()
            .map(|(block, _)| block.addresses.len() as u64)
            .sum()
    }

    /// The address of every instruction executed.
    pub fn addresses(&self) -> impl Iterator<Item = u64> {
        self.steps()
            .flat_map(|(block, _)| block.addresses.iter().copied())
    }

    /// The branches of a user-only trace without interrupts. It stops and starts again at each
    /// system call, and a log that was cut short stops at the instruction that would have come next.
    pub fn branches(&self) -> impl Iterator<Item = Branch> {
        let mut tracing = false;
        let branches = self
            .steps()
            .enumerate()
            .flat_map(move |(index, (block, next))| {
                let start = (!tracing).then_some((0, block.start()));
                tracing = block.exit != Exit::Syscall;
                let exit = match tracing {
                    true => block.taken(next).then_some((block.last(), next)),
                    false => Some((block.last(), 0)),
                };
                let cut = (tracing && index + 1 == self.path.len()).then_some((next, 0));
                [start, exit, cut]
            });
        branches.flatten()
    }

    /// The log of the same run with all code `distance` bytes higher, modulo 2^64.
    pub fn moved(mut self, distance: u64) -> Log {
        let starts = self.mappings.iter_mut().map(|mapping| &mut mapping.start);
        let in_blocks = self.blocks.iter_mut().flat_map(|block| {
            let target = match &mut block.exit {
                Exit::Conditional(to) | Exit::Jump(to) | Exit::Call(to) => Some(to),
                _ => None,
            };
            block
                .addresses
                .iter_mut()
                .chain([&mut block.end])
                .chain(target)
        });
        for address in starts.chain(in_blocks).chain([&mut self.next]) {
            *address = address.wrapping_add(distance);
        }
        self
    }

    /// The part of the log made of the blocks that begin within this range of instruction numbers.
    pub fn slice(&self, instructions: Range<u64>) -> Log {
        let position = |instruction: u64| {
            let mut executed = 0;
            let before = self.steps().take_while(|(block, _)| {
                let begins = executed;
                executed += block.addresses.len() as u64;
                begins < instruction
            });
            before.count()
        };
        let (first, end) = (position(instructions.start), position(instructions.end));
        Log {
            mappings: self.mappings.clone(),
            bitness: self.bitness,
            blocks: self.blocks.clone(),
            path: self.path[first..end].to_vec(),
            next: self.step(end).map_or(self.next, |(block, _)| block.start()),
        }
    }
}
