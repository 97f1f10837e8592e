//! How to get from a frame to its caller's, at one instruction.

use bytemuck::{Pod, Zeroable};

/// The way that a [`Rule`] finds the canonical frame address (CFA), or why it does not.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct Kind(u8);

impl Kind {
    /// Nothing is known of this code.
    pub const UNKNOWN: Self = Self(0);
    /// This is the thread's outermost frame.
    pub const ROOT: Self = Self(1);
    /// `CFA = base + cfa_offset`.
    pub const OFFSET: Self = Self(2);
    /// `CFA = *(base + cfa_offset) + addend`, in a function that realigns its stack.
    pub const INDIRECT: Self = Self(3);
    /// The trampoline that a signal handler returns to.
    pub const SIGNAL: Self = Self(4);
    /// Code without rules, which is followed only if its frame pointer points up its own stack.
    pub const FRAME_POINTER: Self = Self(5);
    /// Code that is known to keep frame pointers, even from one stack to another, as Go's does.
    pub const FRAME_CHAIN: Self = Self(6);
}

/// Where the caller's value of a register is.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct Saved(pub u8);

impl Saved {
    /// Still in the register.
    pub const UNCHANGED: Self = Self(0);
    /// At an offset from the CFA.
    pub const AT_CFA: Self = Self(1);
    /// At an offset from the frame pointer.
    pub const AT_FP: Self = Self(2);
    /// Nowhere that can be followed.
    pub const LOST: Self = Self(3);
}

/// One row of call frame information, cut down to the registers that unwinding needs.
#[repr(C, align(8))]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct Rule {
    /// How the other fields are used.
    pub kind: Kind,
    /// The register that the CFA is found through.
    pub base: u8,
    /// The register that holds the return address, or [`Rule::ON_STACK`].
    pub return_register: u8,
    /// The frame pointer's [`Saved`] in the lower four bits, and the extra register's in the upper.
    pub saved: u8,
    /// See [`Kind`].
    pub cfa_offset: i32,
    /// See [`Kind`].
    pub addend: i32,
    /// The return address's offset from the CFA.
    pub return_offset: i32,
    /// The offset of the saved frame pointer.
    pub fp_offset: i32,
    /// The offset of the saved extra register.
    pub extra_offset: i32,
}

impl Rule {
    /// The `return_register` of a return address that is in memory.
    pub const ON_STACK: u8 = u8::MAX;

    /// A rule that has only a kind.
    pub const fn of(kind: Kind) -> Self {
        Self {
            kind,
            base: 0,
            return_register: 0,
            saved: 0,
            cfa_offset: 0,
            addend: 0,
            return_offset: 0,
            fp_offset: 0,
            extra_offset: 0,
        }
    }
}
