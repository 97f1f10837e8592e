//! The words about runtimes, which end the array of the [unwind tables](crate::unwind::tables).

use super::Entry;
use crate::unwind::tables::{RUNTIMES, Tables};

/// The offset of the thread pointer in a `task_struct`. It is 0 until a runtime has been seen.
pub const THREAD_POINTER: u32 = RUNTIMES;
/// A secret that keys depend on, so that no process can choose those of another.
pub const SEED: u32 = RUNTIMES + 1;
/// The slot of the process that was new last.
pub const LATEST: u32 = RUNTIMES + 2;

/// The global process ID of each slot, or 0.
pub const PROCESSES: u32 = RUNTIMES + 8;
const PROCESS_COUNT: u32 = 1024;
/// A process can be in any of this many neighbouring slots.
pub const WAYS: u32 = 4;
const ENTRIES: u32 = PROCESSES + PROCESS_COUNT;
/// The size of an [`Entry`].
pub const ENTRY_WORDS: u32 = size_of::<Entry>() as u32 / 8;

/// For each remainder of a global thread ID, a word that its runtime may keep as a hint.
const HINTS: u32 = ENTRIES + PROCESS_COUNT * ENTRY_WORDS;
const HINT_COUNT: u32 = 2048;

/// The keys of the code that has been sent. eBPF adds them, and the agent removes those that it lacks.
const SENT: u32 = HINTS + HINT_COUNT;
const SENT_COUNT: u32 = 16384;

/// How many words these are.
pub const WORDS: u32 = 8 + PROCESS_COUNT * (1 + ENTRY_WORDS) + HINT_COUNT + SENT_COUNT;

/// The slots in which a process can be.
#[inline(always)]
pub fn slots(tgid: u32) -> impl Iterator<Item = u32> {
    (0..WAYS).map(move |way| tgid % (PROCESS_COUNT / WAYS) * WAYS + way)
}

/// The slot of a process.
#[inline(always)]
pub fn slot(tables: &impl Tables, tgid: u32) -> Option<u32> {
    slots(tgid).find(|slot| tables.word(PROCESSES + slot) == Some(tgid.into()))
}

/// The first word of a slot's entry, which is 0 while the others change.
#[inline(always)]
pub fn entry_index(slot: u32) -> u32 {
    ENTRIES + slot % PROCESS_COUNT * ENTRY_WORDS
}

/// The word of a thread's hint.
#[inline(always)]
pub fn hint_index(tid: u32) -> u32 {
    HINTS + tid % HINT_COUNT
}

/// The two words in which a key can be.
#[inline(always)]
pub fn sent_indices(key: u64) -> [u32; 2] {
    [key >> 16, key >> 40].map(|bits| SENT + bits as u32 % SENT_COUNT)
}
