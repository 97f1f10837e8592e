//! The memory of the unwind tables.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use profiler_ebpf::unwind::tables::{Tables, WORDS};

use crate::sys::SharedMemory;

/// The tables that eBPF reads, or tables of the agent's own.
#[derive(Clone, Debug)]
pub struct Store(Arc<SharedMemory>);

impl Store {
    /// The size of the tables.
    pub const BYTES: usize = WORDS as usize * 8;

    /// Uses the mapping of the eBPF array, if there is one. Private memory is only paid for as it fills.
    pub fn new(shared: Option<SharedMemory>) -> std::io::Result<Self> {
        shared
            .map_or_else(|| SharedMemory::anonymous(Self::BYTES), Ok)
            .map(|memory| Self(memory.into()))
    }

    pub(crate) fn set(&self, index: u32, word: u64) {
        self.at(index).store(word, Ordering::Release);
    }

    /// [`Self::set`], but seen before any later write, as a warning to readers must be.
    pub(crate) fn announce(&self, index: u32, word: u64) {
        self.at(index).store(word, Ordering::SeqCst);
    }

    pub(crate) fn get(&self, index: u32) -> u64 {
        self.at(index).load(Ordering::Relaxed)
    }

    fn at(&self, index: u32) -> &AtomicU64 {
        &self.0.words()[index as usize]
    }
}

impl Tables for Store {
    fn word(&self, index: u32) -> Option<u64> {
        (index < WORDS).then(|| self.get(index))
    }
}
