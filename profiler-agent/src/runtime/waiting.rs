//! Takes eBPF's walk from the agent, on a thread that began to wait before its process was known.

use std::cell::RefCell;
use std::fs::File;
use std::os::unix::fs::FileExt;

use bytemuck::Zeroable;
use foldhash::HashMap;
use profiler_ebpf::runtime::tables::{SEED, entry_index};
use profiler_ebpf::runtime::{End, Entry, Frame, Header, Host, MAX_FRAMES, MAX_STEPS, Piece, Walk};
use profiler_ebpf::unwind::Memory;
use profiler_ebpf::unwind::tables::Tables;

use super::codes::Codes;

const BLOCK_BYTES: usize = 4096;
/// The most that one walk reads.
const MAX_BLOCKS: usize = 1024;

/// The frames that the thread has now. They are only right if it does not run meanwhile.
pub fn walk(tid: u32, entry: &Entry, codes: &mut Codes) -> Option<(Header, Vec<Frame>)> {
    // Only a tracer can read the thread pointer. glibc keeps this list just above `pthread_self`.
    let pointer = crate::sys::robust_list(tid).ok().filter(|&at| at != 0)?;
    let open = |name| File::open(format!("/proc/{tid}/{name}")).ok();
    let host = Remote {
        memory: open("mem")?,
        page_map: open("pagemap")?,
        blocks: RefCell::default(),
        entry,
        codes: RefCell::new(codes),
    };
    let (mut walk, mut frames, mut end) = (Walk::zeroed(), Vec::new(), End::Depth);
    let identity = walk.start(&host, 0, tid, pointer)?;
    for _ in 0..MAX_STEPS {
        match walk.step(&host) {
            Ok(Some(_)) if frames.len() == MAX_FRAMES => break,
            Ok(frame) => frames.extend(frame),
            Err(reason) => {
                end = reason;
                break;
            }
        }
    }
    let header = Header {
        identity,
        frames: frames.len() as u32,
        end: end as u32,
    };
    // The names that did not fit would be unknown.
    (host.blocks.borrow().len() < MAX_BLOCKS).then_some((header, frames))
}

/// Another process, with tables that have its entry in the first slot and remember nothing.
struct Remote<'a> {
    memory: File,
    page_map: File,
    blocks: RefCell<HashMap<u64, Option<Vec<u8>>>>,
    entry: &'a Entry,
    codes: RefCell<&'a mut Codes>,
}

impl Remote<'_> {
    /// Like eBPF, this reads only what is resident: a page fault could wait for any file system.
    fn block(&self, address: u64) -> Option<Vec<u8>> {
        let (mut flags, page) = ([0; 8], address / rustix::param::page_size() as u64);
        self.page_map.read_exact_at(&mut flags, page * 8).ok()?;
        (u64::from_ne_bytes(flags) >> 63 != 0).then_some(())?;
        let mut bytes = vec![0; BLOCK_BYTES];
        self.memory.read_exact_at(&mut bytes, address).ok()?;
        Some(bytes)
    }

    fn copy(&self, mut address: u64, mut into: &mut [u8]) -> Option<()> {
        let mut blocks = self.blocks.borrow_mut();
        while !into.is_empty() {
            (blocks.len() < MAX_BLOCKS).then_some(())?;
            let offset = address as usize % BLOCK_BYTES;
            let start = address - offset as u64;
            let block = blocks.entry(start).or_insert_with(|| self.block(start));
            let part = into.split_off_mut(..into.len().min(BLOCK_BYTES - offset))?;
            part.copy_from_slice(&block.as_ref()?[offset..][..part.len()]);
            address = address.checked_add(part.len() as u64)?;
        }
        Some(())
    }
}

impl Memory for Remote<'_> {
    fn read(&self, address: u64) -> Option<u64> {
        let mut word = [0; 8];
        self.copy(address, &mut word)?;
        Some(u64::from_ne_bytes(word))
    }
}

impl Tables for Remote<'_> {
    fn word(&self, index: u32) -> Option<u64> {
        if index == SEED {
            return Some(self.codes.borrow().seed());
        }
        let words: &[u64] = bytemuck::cast_slice(std::slice::from_ref(self.entry));
        let word = words.get(index.wrapping_sub(entry_index(0)) as usize);
        Some(word.copied().unwrap_or(0))
    }
}

impl Host for Remote<'_> {
    fn read_bytes(&self, address: u64, len: u64, into: &mut [u64; 32]) -> bool {
        let into = &mut bytemuck::bytes_of_mut(into)[..len as usize];
        self.copy(address, into).is_some()
    }

    fn set_word(&self, _: u32, _: u64) {}

    fn send(&self, piece: &Piece) -> bool {
        self.codes.borrow_mut().add(piece);
        true
    }
}
