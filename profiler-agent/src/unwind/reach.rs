//! Finds out how much of a stack should have been handed over. Some programs, rustc among them, have
//! single frames that are larger than what eBPF sends at first.

use std::cell::Cell;

use profiler_ebpf::annotation::{MAX_STACK_PAGES, STACK_PAGE_BYTES};
use profiler_ebpf::unwind::Memory;

use crate::record::StackCopy;

/// Room for the frames above the one that was missed, and for misses further down.
const SPARE_PAGES: u64 = 32;

/// A copy of a stack that notes the last address that it lacked.
pub struct Watched<'a> {
    pub copy: StackCopy<'a>,
    pub missed: Cell<Option<u64>>,
}

impl Watched<'_> {
    /// How many pages would have reached that address, unless it is on another stack.
    pub fn pages_needed(&self) -> Option<u64> {
        let StackCopy::Pages([first, ..]) = self.copy else {
            return None;
        };
        let pages = self.missed.get()?.checked_sub(first.address)? / STACK_PAGE_BYTES as u64;
        (pages < MAX_STACK_PAGES.into()).then_some(pages + SPARE_PAGES)
    }
}

impl Memory for Watched<'_> {
    fn read(&self, address: u64) -> Option<u64> {
        let word = self.copy.read(address);
        if word.is_none() {
            self.missed.set(Some(address));
        }
        word
    }
}
