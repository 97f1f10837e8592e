//! Where the sections of the block graph lie in one address space.

use super::block::Isa;
use super::{BlockGraph, CodeMemory, Location};

/// A longer mapping is cut into several sections, so that an offset in one fits 32 bits.
const MAX_SECTION_BYTES: u64 = 1 << 30;

/// A section at its runtime address.
#[derive(Clone, Copy, Debug)]
pub(super) struct View {
    pub base: u64,
    pub bytes: u32,
    pub at: Location,
    pub isa: Isa,
    pub section: u32,
}

impl View {
    /// Asks `memory` what is at `address`.
    pub fn at(
        address: u64,
        isa: Isa,
        graph: &mut BlockGraph,
        memory: &mut impl CodeMemory,
    ) -> Option<Self> {
        let mapping = memory.mapping(address)?;
        if !(mapping.start..mapping.end).contains(&address) {
            return None;
        }
        let skipped = (address - mapping.start) / MAX_SECTION_BYTES * MAX_SECTION_BYTES;
        let base = mapping.start + skipped;
        let bytes = (mapping.end - base).min(MAX_SECTION_BYTES) as u32;
        let at = Location {
            image: mapping.image,
            offset: mapping.offset.checked_add(skipped)?,
        };
        Some(Self {
            base,
            bytes,
            at,
            isa,
            section: graph.section(at, bytes, isa),
        })
    }

    #[inline]
    pub fn holds(&self, address: u64) -> bool {
        address.wrapping_sub(self.base) < u64::from(self.bytes)
    }

    /// Names the place of `address` in a way that is the same in every process.
    #[inline]
    pub fn key(&self, address: u64) -> u64 {
        u64::from(self.section) << 32 | (address - self.base)
    }

    /// Whether the image goes on after the section, as when `mprotect` has split a mapping.
    pub fn is_continued(&self, memory: &mut impl CodeMemory) -> bool {
        let end = self.base + u64::from(self.bytes);
        memory.mapping(end).is_some_and(|next| {
            next.image == self.at.image
                && next.start.wrapping_sub(next.offset) == self.base.wrapping_sub(self.at.offset)
        })
    }
}

/// The views that one call to a decoder has needed.
pub(super) struct Views {
    seen: Vec<View>,
    /// For each 16 KiB of addresses, modulo the length, the index of the view last found there.
    guesses: [u8; 256],
}

impl Views {
    pub fn new() -> Self {
        Self {
            seen: Vec::new(),
            guesses: [0; 256],
        }
    }

    pub fn clear(&mut self) {
        self.seen.clear();
    }

    /// Returns the view that holds `address`, if that takes no search.
    #[inline]
    pub fn guess(&self, address: u64) -> Option<&View> {
        let view = self.seen.get(usize::from(self.guesses[slot(address)]));
        view.filter(|view| view.holds(address))
    }

    /// Returns the view that holds `address`.
    pub fn find(&mut self, address: u64) -> Option<View> {
        if self.guess(address).is_none() {
            let index = self.seen.iter().position(|view| view.holds(address))?;
            self.guesses[slot(address)] = index as u8;
        }
        self.guess(address).copied()
    }

    /// Whether `view` can be added. A section can be in only one place at a time.
    pub fn has_room_for(&self, view: &View) -> bool {
        let is_other = |seen: &View| seen.section != view.section;
        self.seen.len() <= usize::from(u8::MAX) && self.seen.iter().all(is_other)
    }

    pub fn add(&mut self, view: View) {
        self.seen.push(view);
    }
}

#[inline]
fn slot(address: u64) -> usize {
    usize::from((address >> 14) as u8)
}
