//! What finding a function's ends needs to know of an instruction.

/// An instruction of either architecture. Addresses are ELF addresses.
#[derive(Clone, Copy, Debug, Default)]
pub struct Instruction {
    pub address: u64,
    pub len: u8,
    pub flow: Flow,
    pub stack: Stack,
    /// The register that it writes, and whether with the sum of two registers.
    pub writes: Option<(u8, bool)>,
    /// What it refers to by its distance from the program counter.
    pub reference: Option<Reference>,
    /// Whether the kernel's uprobes can step or emulate it.
    pub is_steppable: bool,
    /// Whether it does nothing: padding, or a mark for indirect branches.
    pub is_idle: bool,
    /// Whether it has a `lock` prefix, which glibc jumps over while there is one thread.
    pub is_locked: bool,
    /// Whether no program has it, so that its bytes are rather data.
    pub is_implausible: bool,
}

/// Where a thread goes after an instruction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Flow {
    #[default]
    Next,
    /// There, or to the next.
    Branch(u64),
    Jump(u64),
    Call(Option<u64>),
    IndirectJump(Via),
    Return,
    /// Nowhere: it traps.
    Stop,
}

/// Where an indirect jump finds its target.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Via {
    Register(u8),
    /// An entry of the array of pointers at this address.
    Array(u64),
    /// One pointer at a fixed address.
    Slot,
    /// Other memory.
    Memory,
    /// It is marked as a `switch` (`notrack`).
    Switch,
}

/// What an instruction does to the stack pointer, other than by a call or a return.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Stack {
    #[default]
    Keeps,
    Frees,
    Changes,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reference {
    /// It takes this address.
    Address(u64),
    /// It reads or writes this many bytes there.
    Data(u64, u8),
}

impl Instruction {
    pub fn end(&self) -> u64 {
        self.address.saturating_add(self.len.into())
    }

    /// Where it jumps, if it says so itself.
    pub fn target(&self) -> Option<u64> {
        match self.flow {
            Flow::Branch(target) | Flow::Jump(target) => Some(target),
            _ => None,
        }
    }

    /// Whether the next instruction may follow it.
    pub fn continues(&self) -> bool {
        matches!(self.flow, Flow::Next | Flow::Branch(_) | Flow::Call(_))
    }
}
