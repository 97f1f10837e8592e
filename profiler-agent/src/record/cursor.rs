//! Bounds-checked reading of little-endian fields.

use std::fmt;

/// A record or header that cannot be what it claims to be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Malformed {
    /// A field runs past the end.
    TooShort,
    /// A sample names an event that was never described.
    UnknownEvent(u64),
    /// A sample has fields that no known kernel writes.
    UnknownLayout,
}

impl fmt::Display for Malformed {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::TooShort => write!(out, "a record is shorter than its fields"),
            Self::UnknownEvent(id) => write!(out, "a sample has the unknown event ID {id}"),
            Self::UnknownLayout => {
                write!(out, "a sample has fields that this version does not know")
            }
        }
    }
}

impl std::error::Error for Malformed {}

/// The bytes that are still to be read.
#[derive(Clone, Copy, Debug)]
pub struct Cursor<'a>(pub &'a [u8]);

impl<'a> Cursor<'a> {
    /// Reads `len` bytes.
    pub fn bytes(&mut self, len: u64) -> Result<&'a [u8], Malformed> {
        self.0.split_off(..len as usize).ok_or(Malformed::TooShort)
    }

    /// Reads `count` words of 8 bytes.
    pub fn words(&mut self, count: u64) -> Result<&'a [[u8; 8]], Malformed> {
        Ok(self.bytes(count.saturating_mul(8))?.as_chunks().0)
    }

    /// Reads a `u32`.
    pub fn u32(&mut self) -> Result<u32, Malformed> {
        self.array().map(u32::from_le_bytes)
    }

    /// Reads a `u64`.
    pub fn u64(&mut self) -> Result<u64, Malformed> {
        self.array().map(u64::from_le_bytes)
    }

    /// The text from here to the first NUL, or to the end.
    pub fn text(self) -> &'a [u8] {
        &self.0[..memchr::memchr(0, self.0).unwrap_or(self.0.len())]
    }

    pub(super) fn array<const N: usize>(&mut self) -> Result<[u8; N], Malformed> {
        let (head, rest) = self.0.split_first_chunk().ok_or(Malformed::TooShort)?;
        self.0 = rest;
        Ok(*head)
    }
}
