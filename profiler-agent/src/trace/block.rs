//! Basic blocks, as every architecture's classifier describes them.

use super::{ImageId, Location, Transfer, a64, x86};

/// An instruction set.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) enum Isa {
    #[default]
    X86_64,
    /// With flat segments, as Linux has them.
    X86_32,
    A64 {
        /// Whether the trace unit sends atoms for WFI and WFE.
        traces_waits: bool,
    },
}

impl Isa {
    /// The most bytes that an instruction of any set takes.
    pub const MAX_INSTRUCTION: usize = 15;

    /// Describes the block at the start of `code`, taking instructions that start before `limit`.
    pub fn scan(self, code: &[u8], limit: usize) -> Result<Shape, super::TraceError> {
        match self {
            Self::X86_64 => x86::scan(64, code, limit),
            Self::X86_32 => x86::scan(32, code, limit),
            Self::A64 { traces_waits } => a64::scan(traces_waits, code, limit),
        }
    }

    /// Wraps `address` as the program counter does.
    pub fn wrap(self, address: u64) -> u64 {
        match self {
            Self::X86_64 | Self::A64 { .. } => address,
            Self::X86_32 => address & u64::from(u32::MAX),
        }
    }
}

/// How a block ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Exit {
    /// With no branch: at a page's end, a length limit or an interrupt.
    Fall = 0,
    Conditional = 1,
    Jump,
    Call,
    /// A call of the next instruction, which reads the program counter and is never returned from.
    ZeroLengthCall,
    Return,
    IndirectJump,
    IndirectCall,
    /// A jump that changes the code segment.
    FarJump,
    /// A system call or a software interrupt.
    Trap,
    /// A return from a system call or an interrupt.
    TrapReturn,
    /// A hypervisor's entry to its guest.
    GuestEntry,
    /// No branch, yet Arm's trace has an atom for it: ISB, TSTART or a wait.
    Waypoint,
}

impl Exit {
    /// Whether the code alone says where the program goes next.
    pub fn is_direct(self) -> bool {
        matches!(
            self,
            Self::Fall | Self::Jump | Self::Call | Self::ZeroLengthCall
        )
    }

    /// What a sink is told of a branch that is taken this way.
    #[inline]
    pub fn transfer(self) -> Transfer {
        match self {
            Self::Fall | Self::Conditional | Self::Jump | Self::ZeroLengthCall | Self::Waypoint => {
                Transfer::Direct
            }
            Self::Call | Self::IndirectCall => Transfer::Call,
            Self::Return => Transfer::Return,
            Self::IndirectJump | Self::FarJump => Transfer::Indirect,
            Self::Trap | Self::GuestEntry => Transfer::Trap,
            Self::TrapReturn => Transfer::Resume,
        }
    }

    /// Whether leaving this way is a taken branch. Only a conditional exit depends on `atom`.
    #[inline]
    pub fn branches(self, atom: bool) -> bool {
        self as u8 + u8::from(atom) > Self::Conditional as u8
    }
}

/// What a classifier finds out about a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Shape {
    /// The distance from the block's end to the target of a direct or conditional exit.
    pub displacement: i32,
    pub bytes: u16,
    pub last_instruction_bytes: u8,
    pub instructions: u8,
    pub exit: Exit,
}

/// A run of instructions that is entered at the first and has no branch before the last.
#[derive(Clone, Copy, Debug)]
pub(super) struct Block {
    pub image: ImageId,
    pub file_offset: u64,
    pub section: u32,
    pub shape: Shape,
    /// Whether the exit's target is outside the section, and so differs between processes.
    pub leaves_section: bool,
}

const _: () = assert!(size_of::<Block>() == 32);

impl Block {
    pub fn location(&self) -> Location {
        self.location_at(0)
    }

    /// The place `distance` bytes from the block's start, in the same section.
    pub fn location_at(&self, distance: i64) -> Location {
        Location {
            image: self.image,
            offset: self.file_offset.wrapping_add_signed(distance),
        }
    }

    /// The distance to the last instruction.
    pub fn last(&self) -> i64 {
        self.end() - i64::from(self.shape.last_instruction_bytes)
    }

    /// The distance to the instruction after the block.
    pub fn end(&self) -> i64 {
        i64::from(self.shape.bytes)
    }

    /// The distance to the target of a direct or conditional exit.
    pub fn target(&self) -> i64 {
        self.end() + i64::from(self.shape.displacement)
    }
}
