//! Memory that the kernel maps into the agent.

use std::io;
use std::os::fd::AsFd;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use rustix::mm::{MapFlags, ProtFlags, mmap, mmap_anonymous, munmap};

/// A shared mapping of a perf event or an eBPF array. The kernel may write it at any time.
#[derive(Debug)]
pub struct SharedMemory {
    start: NonNull<u8>,
    len: usize,
}

// SAFETY: the mapping belongs to the process, not to a thread.
unsafe impl Send for SharedMemory {}
// SAFETY: shared references reach the memory through atomics alone.
unsafe impl Sync for SharedMemory {}

impl SharedMemory {
    /// Maps the first `len` bytes of `fd` for reading and writing.
    pub fn map(fd: impl AsFd, len: usize) -> io::Result<Self> {
        Self::map_at(0, fd, 0, len, ProtFlags::READ | ProtFlags::WRITE)
    }

    /// The same, below the mappings whose place the kernel chooses. When a process dies, its
    /// mappings are closed from the lowest up.
    pub(super) fn map_low(fd: impl AsFd, len: usize) -> io::Result<Self> {
        static NEXT: AtomicUsize = AtomicUsize::new(1 << 32);
        Self::map_at(
            NEXT.fetch_add(len, Ordering::Relaxed),
            fd,
            0,
            len,
            ProtFlags::READ | ProtFlags::WRITE,
        )
    }

    /// Maps `len` bytes of zeros that nothing else writes.
    pub fn anonymous(len: usize) -> io::Result<Self> {
        // SAFETY: the kernel picks the address, so no existing memory is replaced.
        let start = unsafe {
            mmap_anonymous(
                ptr::null_mut(),
                len,
                ProtFlags::READ | ProtFlags::WRITE,
                MapFlags::PRIVATE,
            )
        }?;
        Ok(Self::own(start, len))
    }

    fn own(start: *mut std::ffi::c_void, len: usize) -> Self {
        Self {
            start: NonNull::new(start.cast()).expect("mmap does not return null"),
            len,
        }
    }

    /// `hint` is an address to try first, or 0.
    pub(super) fn map_at(
        hint: usize,
        fd: impl AsFd,
        offset: u64,
        len: usize,
        access: ProtFlags,
    ) -> io::Result<Self> {
        // SAFETY: without MAP_FIXED, no existing memory is replaced.
        let start = unsafe {
            mmap(
                ptr::without_provenance_mut(hint),
                len,
                access,
                MapFlags::SHARED,
                fd,
                offset,
            )
        }?;
        Ok(Self::own(start, len))
    }

    /// The memory as words.
    pub fn words(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is page-aligned and lives as long as `self`; atomics allow other writers.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr().cast(), self.len / 8) }
    }

    /// Copies `words` in, starting at the word `index`.
    pub fn store(&self, index: usize, words: &[u64]) {
        for (slot, &word) in self.words()[index..][..words.len()].iter().zip(words) {
            slot.store(word, Ordering::Release);
        }
    }

    /// A range as plain bytes.
    ///
    /// # Safety
    ///
    /// The kernel must not write the range while the slice lives.
    pub(super) unsafe fn bytes(&self, offset: usize, len: usize) -> &[u8] {
        assert!(offset <= self.len && len <= self.len - offset);
        // SAFETY: the range is inside the mapping, and the caller rules out writers.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr().add(offset), len) }
    }
}

impl Drop for SharedMemory {
    fn drop(&mut self) {
        // SAFETY: every reference into the mapping borrows `self`, so none is left.
        let _ = unsafe { munmap(self.start.as_ptr().cast(), self.len) };
    }
}
