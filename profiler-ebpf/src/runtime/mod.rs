//! The frames of language runtimes, which the native stack does not show.
//!
//! The agent finds a runtime in a process's files, and puts an [`Entry`] for it in the [`tables`].
//! From then on a [`Walk`] asks that runtime's module for one frame after another. The module says
//! where the frame's [`Code`] has its texts; the walk hashes them into a key, and sends them as
//! [`Piece`]s if the agent does not have that key. So a name depends on no address, and is had even
//! if its code is freed or its process exits right after the sample.
//!
//! A new runtime is a module like [`python`], a [`Kind`], and an arm in [`Walk::step`].

pub mod python;
pub mod tables;
mod walk;

use bytemuck::{Pod, Zeroable};

pub use walk::{Host, MAX_STEPS, Runtime, Thread, Walk};

/// The most frames of a runtime in one sample. With the header, they make a mask.
pub const MAX_FRAMES: usize = 1022;
/// The room that a record needs for a [`Header`] and its frames, at any index that the mask leaves.
pub const MAX_WORDS: usize = (MAX_FRAMES + 2) * size_of::<Frame>() / 8;
/// How many texts describe a piece of code.
pub const TEXTS: usize = 3;
/// The most bytes in a [`Piece`].
pub const PIECE_BYTES: usize = 248;

/// Which runtime.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct Kind(u64);

impl Kind {
    /// CPython.
    pub const PYTHON: Self = Self(1);
}

/// What eBPF is told of the runtime of a process.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Entry {
    /// A digest of the other fields, which is not zero. Samples repeat it.
    pub identity: u64,
    /// The runtime.
    pub kind: Kind,
    /// The address from which it finds its threads.
    pub root: u64,
    /// The offsets in its structures, in a form of its own.
    pub layout: [u64; 7],
}

/// Why a walk ended.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, bytemuck::CheckedBitPattern)]
pub enum End {
    /// It has all the frames of the thread, which may be none.
    Root,
    /// There are more frames than are kept.
    Depth,
    /// A structure could not be read, or is not what it should be.
    Unreadable,
}

/// What ends the record of a sample whose process has an [`Entry`]. Its frames follow, leaf first.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Header {
    /// That of the entry.
    pub identity: u64,
    /// The number of frames.
    pub frames: u32,
    /// An [`End`].
    pub end: u32,
}

/// A frame of a runtime.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Frame {
    /// The key of its code, or 0 if it is only there for `is_entry`.
    pub key: u64,
    /// Where it is in its code, as the runtime counts.
    pub position: u32,
    /// Not zero if native code called it. The frames up to here run in one native frame.
    pub is_entry: u32,
}

/// Bytes in a process.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Text {
    /// Where they are.
    pub address: u64,
    /// How many.
    pub len: u64,
}

/// All that names a piece of code and its lines. None of it may change while a frame runs the code.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Code {
    /// Numbers, which the runtime packs as it likes.
    pub facts: u64,
    /// Goes into the key and nowhere else. It sets apart code whose name depends on more than this.
    pub salt: u64,
    /// The first [`TEXTS`] count. The length is a power of two, so that a mask bounds an index.
    pub texts: [Text; 4],
}

/// A part of a text of a [`Code`]. It goes through the same ring as the pages of stacks.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Piece {
    /// The key of the code.
    pub key: u64,
    /// Its facts.
    pub facts: u64,
    /// Its salt.
    pub salt: u64,
    /// How many pieces of the code come before this one.
    pub index: u16,
    /// The text that it is of.
    pub text: u16,
    /// How many of the bytes count, or [`Piece::UNREADABLE`].
    pub len: u16,
    /// Not zero if the code has no more.
    pub is_last: u16,
    /// The bytes, then zeros. There are more than a masked length can be.
    pub bytes: [u64; 32],
}

impl Piece {
    /// The length of a piece that was not in memory. It ends its text.
    pub const UNREADABLE: u16 = u16::MAX;

    /// What the key of this piece's code is before any piece is added.
    #[inline(always)]
    pub fn first_hash(&self, seed: u64) -> u64 {
        mix(mix(seed, self.facts), self.salt)
    }

    /// `hash` with this piece added. After the last, that is the key, which is never 0.
    #[inline(always)]
    pub fn add_to(&self, hash: u64) -> u64 {
        let start = mix(hash, u64::from(self.len) | u64::from(self.text) << 16);
        let words = self.bytes[..PIECE_BYTES / 8].iter();
        words.fold(start, |hash, &word| mix(hash, word)) | 1
    }
}

#[inline(always)]
fn mix(hash: u64, word: u64) -> u64 {
    let product = (hash ^ word).wrapping_mul(0xd6e8_feb8_6659_fd93);
    product ^ product >> 32
}

/// What a runtime's module found in one step.
pub enum Found {
    /// No frame yet.
    Nothing,
    /// A frame, whose code is at this address, or has none if that is 0.
    Frame {
        /// What the module can make a [`Code`] of.
        code: u64,
        /// See [`Frame`].
        position: u32,
        /// See [`Frame`].
        is_entry: bool,
    },
}
