//! The ring buffer of a perf event (`perf_event_open(2)`, "MMAP layout").

use std::io;
use std::mem::offset_of;
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicU64, Ordering};

use perf_event_open_sys::bindings::perf_event_mmap_page as Page;
use rustix::mm::ProtFlags;
use rustix::param::page_size;

use super::{PerfEvent, SharedMemory};

/// An event with its ring and, for a trace PMU, its AUX area.
#[derive(Debug)]
pub struct Ring {
    // The kernel wants the AUX area unmapped first, and fields drop in this order.
    aux: Option<SharedMemory>,
    memory: SharedMemory,
    data_size: usize,
    event: PerfEvent,
}

impl Ring {
    /// Maps a ring of at least `size` bytes.
    pub fn map(event: PerfEvent, size: usize) -> io::Result<Self> {
        Self::map_with(event, size, |event, len| SharedMemory::map(event, len))
    }

    /// The same for a ring that lasts as long as the capture. If the agent is killed, it is closed
    /// before any AUX area. The other way round, a sample could still ask for a snapshot of a trace
    /// that has stopped, at which the kernel warns (`pt_event_snapshot_aux`).
    pub fn map_permanent(event: PerfEvent, size: usize) -> io::Result<Self> {
        Self::map_with(event, size, |event, len| SharedMemory::map_low(event, len))
    }

    fn map_with(
        event: PerfEvent,
        size: usize,
        map: fn(&PerfEvent, usize) -> io::Result<SharedMemory>,
    ) -> io::Result<Self> {
        let data_size = whole_pages(size);
        let memory = map(&event, page_size() + data_size)?;
        Ok(Self {
            aux: None,
            memory,
            data_size,
            event,
        })
    }

    /// Adds an AUX area of at least `size` bytes. It is read-only, which makes the PMU overwrite
    /// old trace, as AUX sampling requires.
    pub fn map_aux(&mut self, size: usize) -> io::Result<()> {
        self.map_aux_with(size, ProtFlags::READ)
    }

    /// The same for [`Self::drain_aux`]. It is writable, which makes the PMU stop when it is full.
    pub fn map_aux_stream(&mut self, size: usize) -> io::Result<()> {
        self.map_aux_with(size, ProtFlags::READ | ProtFlags::WRITE)
    }

    fn map_aux_with(&mut self, size: usize, access: ProtFlags) -> io::Result<()> {
        let (offset, size) = ((page_size() + self.data_size) as u64, whole_pages(size));
        self.field(offset_of!(Page, aux_offset))
            .store(offset, Ordering::Relaxed);
        self.field(offset_of!(Page, aux_size))
            .store(size as u64, Ordering::Relaxed);
        self.aux = Some(SharedMemory::map_at(0, &self.event, offset, size, access)?);
        Ok(())
    }

    /// Where the AUX area's endless stream ends. It is current only once the event is disabled.
    pub fn aux_head(&self) -> u64 {
        self.field(offset_of!(Page, aux_head))
            .load(Ordering::Acquire)
    }

    /// The AUX area, oldest byte first.
    pub fn copy_aux(&self) -> Vec<u8> {
        let (head, size) = (self.aux_head(), size_of_val(self.aux_words()));
        self.copy_aux_range(head..head + size as u64)
    }

    /// What the AUX area holds at these positions of its stream.
    pub fn copy_aux_range(&self, range: Range<u64>) -> Vec<u8> {
        let (words, len) = (self.aux_words(), range.end.saturating_sub(range.start));
        let (first, skipped) = (range.start / 8, range.start % 8);
        let mut bytes = Vec::with_capacity(len as usize + 16);
        for index in first..first + (skipped + len).div_ceil(8) {
            let word = &words[index as usize & (words.len() - 1)];
            bytes.extend(word.load(Ordering::Relaxed).to_ne_bytes());
        }
        bytes.drain(..skipped as usize);
        bytes.truncate(len as usize);
        bytes
    }

    fn aux_words(&self) -> &[AtomicU64] {
        self.aux.as_ref().map_or(&[], SharedMemory::words)
    }

    /// The event that owns the ring.
    pub fn event(&self) -> &PerfEvent {
        &self.event
    }

    /// Appends the unread records to `into`, and gives their room back to the kernel.
    pub fn drain(&mut self, into: &mut Vec<u8>) {
        let ends = [offset_of!(Page, data_head), offset_of!(Page, data_tail)];
        self.take(&self.memory, page_size(), ends, into);
    }

    /// The same for the area of [`Self::map_aux_stream`].
    pub fn drain_aux(&mut self, into: &mut Vec<u8>) {
        if let Some(aux) = &self.aux {
            let ends = [offset_of!(Page, aux_head), offset_of!(Page, aux_tail)];
            self.take(aux, 0, ends, into);
        }
    }

    /// Drains the ring that fills `memory` from `base` on, given the fields of its head and tail.
    fn take(&self, memory: &SharedMemory, base: usize, ends: [usize; 2], into: &mut Vec<u8>) {
        // Acquire pairs with the kernel's barrier before it publishes the head, and Release with its
        // check of the tail (`perf_output_put_handle` in kernel/events/ring_buffer.c).
        let (head, tail) = (
            self.field(ends[0]).load(Ordering::Acquire),
            self.field(ends[1]),
        );
        let (start, size) = (
            tail.load(Ordering::Relaxed),
            size_of_val(memory.words()) - base,
        );
        let len = head.wrapping_sub(start) as usize;
        let start = start as usize & (size - 1);
        let before_wrap = len.min(size - start);
        // SAFETY: the kernel does not write between the tail and the head of a writable ring.
        unsafe {
            into.extend_from_slice(memory.bytes(base + start, before_wrap));
            into.extend_from_slice(memory.bytes(base, len - before_wrap));
        }
        tail.store(head, Ordering::Release);
    }

    /// `time_shift`, `time_mult` and `time_zero`, if the kernel can convert the TSC to perf time.
    pub fn time_conversion(&self) -> Option<(u16, u32, u64)> {
        const CAP_USER_TIME_ZERO: u64 = 1 << 4;
        let read = |offset| self.field(offset).load(Ordering::Acquire);
        loop {
            let sequence = read(offset_of!(Page, lock)) as u32;
            let capabilities = read(offset_of!(Page, __bindgen_anon_1));
            let scale = read(offset_of!(Page, pmc_width));
            let zero = read(offset_of!(Page, time_zero));
            if sequence.is_multiple_of(2) && sequence == read(offset_of!(Page, lock)) as u32 {
                let known = capabilities & CAP_USER_TIME_ZERO != 0;
                return known.then_some(((scale >> 16) as u16, (scale >> 32) as u32, zero));
            }
        }
    }

    fn field(&self, offset: usize) -> &AtomicU64 {
        &self.memory.words()[offset / 8]
    }
}

impl AsFd for Ring {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.event.as_fd()
    }
}

fn whole_pages(size: usize) -> usize {
    size.max(page_size()).next_power_of_two()
}
