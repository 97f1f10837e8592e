//! The rules that are loaded, as one array of words that the agent maps and writes.
//!
//! ```text
//! process ─► mapping ─► file and offset ─► chunk ─► row ─► rule
//! ```
//!
//! Rules belong to files, so processes share them. The agent publishes a chunk with a single word,
//! after its rows. Before it reuses anything it changes [`EPOCH`], or the key of a process's slot,
//! and a walk that saw either change is not believed.

use core::hint::black_box;

use super::{Kind, Rule};

/// Changes before rows or rules are overwritten.
pub const EPOCH: u32 = 0;
/// The bits that a user address can have.
pub const ADDRESS_MASK: u32 = 1;

/// A counter for each remainder of a global process ID, which eBPF raises at exec and at exit.
const GENERATIONS: u32 = 8;
const GENERATION_COUNT: u32 = 4096;

/// The [`process_key`] of each slot, or 0.
pub const PROCESS_KEYS: u32 = GENERATIONS + GENERATION_COUNT;
const PROCESS_COUNT: u32 = 512;
/// For each slot, how many pages its stacks have been found to need, or 0.
pub const PAGES_NEEDED: u32 = PROCESS_KEYS + PROCESS_COUNT;
/// Each slot holds the time as of which it is right, then [`MAPPINGS`] starts, sorted and padded with
/// [`NO_START`], then as many [`mapping_word`]s.
const PROCESSES: u32 = PAGES_NEEDED + PROCESS_COUNT;
/// The most mappings in a slot. Only those that were sampled are there.
pub const MAPPINGS: u32 = 64;
/// The start of an unused mapping.
pub const NO_START: u64 = u64::MAX >> 1;
const PROCESS_WORDS: u32 = 1 + 2 * MAPPINGS;

/// A [`chunk_key`] and, below it, the index of the chunk's first row.
pub const CHUNKS: u32 = PROCESSES + PROCESS_COUNT * PROCESS_WORDS;
/// The number of words at [`CHUNKS`].
pub const CHUNK_COUNT: u32 = 8192;
/// Rules are loaded for this many bytes of a file at a time.
pub const CHUNK_BYTES: u64 = 1 << CHUNK_BITS;
const CHUNK_BITS: u32 = 15;
/// The bits of a chunk's word that are its first row.
pub const FIRST_ROW_MASK: u64 = (1 << 24) - 1;

/// Distinct rules, of three words each.
pub const RULES: u32 = CHUNKS + CHUNK_COUNT;
/// How many there can be.
pub const RULE_COUNT: u32 = 8192;

/// Two rows to a word. A chunk begins with its number of rows. Each row has the offset in the chunk
/// from which it applies in its upper half, and a rule's index in its lower.
pub const ROWS: u32 = RULES + 3 * RULE_COUNT;
/// How many there can be.
pub const ROW_COUNT: u32 = 1 << 19;

/// The [words about runtimes](crate::runtime::tables).
pub const RUNTIMES: u32 = ROWS + ROW_COUNT / 2;

/// The size of the tables.
pub const WORDS: u32 = RUNTIMES + crate::runtime::tables::WORDS;

/// A key can be in any of this many neighbouring slots.
pub const WAYS: u32 = 4;
/// The file of memory that has none, in which frame pointers are followed.
pub const ANONYMOUS: u32 = 0;
/// File numbers are below this.
pub const FILE_COUNT: u32 = 1 << 20;
const PAGE_BITS: u32 = 12;
/// A mapping's length and file offset are below this.
pub const MAX_EXTENT: u64 = 1 << (22 + PAGE_BITS);

/// The word that counts the generations of a global process ID.
#[inline(always)]
pub fn generation_index(tgid: u32) -> u32 {
    GENERATIONS + tgid % GENERATION_COUNT
}

/// The first slot in which a process can be.
#[inline(always)]
pub fn process_set(key: u64) -> u32 {
    (key >> 32) as u32 % (PROCESS_COUNT / WAYS) * WAYS
}

/// The first word of a process's slot.
#[inline(always)]
pub fn process_index(slot: u32) -> u32 {
    PROCESSES + slot * PROCESS_WORDS
}

/// Packs a mapping of whole pages.
pub fn mapping_word(len: u64, file: u32, offset: u64) -> u64 {
    u64::from(file) << 44 | (len >> PAGE_BITS) << 22 | offset >> PAGE_BITS
}

/// Names the chunk that holds `offset`, in the bits above [`FIRST_ROW_MASK`].
#[inline(always)]
pub fn chunk_key(file: u32, offset: u64) -> u64 {
    u64::from(file) << 44 | (offset >> CHUNK_BITS & 0xf_ffff) << 24
}

/// The first word in which a chunk can be.
#[inline(always)]
pub fn chunk_set(key: u64) -> u32 {
    let hash = ((key >> 24).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as u32;
    CHUNKS + hash % (CHUNK_COUNT / WAYS) * WAYS
}

/// Read access to the tables.
pub trait Tables {
    /// The word at `index`.
    fn word(&self, index: u32) -> Option<u64>;

    /// Names a global process ID until its next exec or exit.
    #[inline(always)]
    fn process_key(&self, tgid: u32) -> Option<u64> {
        Some(u64::from(tgid) << 32 | self.word(generation_index(tgid))? & 0xffff_ffff)
    }

    /// The slot of the process with `key`.
    #[inline(always)]
    fn process(&self, key: u64) -> Option<u32> {
        (0..WAYS)
            .map(|way| process_set(key) + way)
            .find(|&slot| self.word(PROCESS_KEYS + slot) == Some(key))
    }

    /// The rule for `address` in the process of `slot`.
    #[inline(always)]
    fn rule_at(&self, slot: u32, address: u64) -> Option<Rule> {
        let mut index = process_index(slot) + 1;
        for step in (0..MAPPINGS.ilog2()).rev() {
            index += if_at_most(
                self.word(index + (1 << step))?,
                address & NO_START,
                1 << step,
            );
        }
        let (distance, word) = (
            address.wrapping_sub(self.word(index)?),
            self.word(index + MAPPINGS)?,
        );
        let field = |shift: u32| (word >> shift << PAGE_BITS) % MAX_EXTENT;
        match (word >> 44) as u32 {
            _ if distance >= field(22) => None,
            ANONYMOUS => Some(Rule::of(Kind::FRAME_POINTER)),
            file => self.rule_in(file, field(0) + distance),
        }
    }

    /// The rule for `offset` in `file`.
    #[inline(always)]
    fn rule_in(&self, file: u32, offset: u64) -> Option<Rule> {
        let key = chunk_key(file, offset);
        let chunk = (0..WAYS).find_map(|way| {
            self.word(chunk_set(key) + way)
                .filter(|word| word & !FIRST_ROW_MASK == key)
        })?;
        let row = |index: u32| Some((self.word(ROWS + index / 2)? >> (index % 2 * 32)) as u32);
        let header = (chunk & FIRST_ROW_MASK) as u32;
        let (mut first, mut count) = (header + 1, row(header)?);
        for _ in 0..CHUNK_BITS {
            let half = count / 2;
            first += if_at_most(
                (row(first.wrapping_add(half))? >> 16).into(),
                offset % CHUNK_BYTES,
                half,
            );
            count -= half;
        }
        let rule = RULES + 3 * (row(first)? & 0xffff);
        Some(bytemuck::cast([
            self.word(rule)?,
            self.word(rule + 1)?,
            self.word(rule + 2)?,
        ]))
    }
}

/// `then` if `a <= b`, else 0, for numbers below 2^63. It has no branch, since the verifier would
/// walk every path through a binary search.
#[inline(always)]
fn if_at_most(a: u64, b: u64, then: u32) -> u32 {
    then & !black_box((b.wrapping_sub(a) as i64 >> 63) as u32)
}
