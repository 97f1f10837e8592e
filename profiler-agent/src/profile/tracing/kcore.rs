//! The code of a recorded kernel at any time: a copy of `/proc/kcore`, and the patches to it.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use object::LittleEndian as LE;
use object::elf::{FileHeader64, PT_LOAD};
use object::read::ReadCache;
use object::read::elf::{FileHeader, ProgramHeader};

/// What a patch did to one byte. Code that is new had no byte before, and code that is freed has
/// none after.
struct Change {
    /// The number of patches before it.
    index: usize,
    old: Option<u8>,
    new: Option<u8>,
}

struct Segment {
    address: u64,
    size: u64,
    offset: u64,
}

pub struct Kcore {
    file: File,
    segments: Vec<Segment>,
    /// The time of each patch.
    times: Vec<u64>,
    changes: BTreeMap<u64, Vec<Change>>,
}

impl Kcore {
    /// Opens the file, or the one in a folder such as the `kcore_dir` of `perf record --kcore`.
    pub fn open(path: &Path) -> Result<Self> {
        let file = File::open(match path.is_dir() {
            true => path.join("kcore"),
            false => path.to_owned(),
        })?;
        let data = &ReadCache::new(&file);
        let headers = FileHeader64::<LE>::parse(data)
            .and_then(|header| header.program_headers(LE, data))
            .ok()
            .context("it is not a 64-bit ELF file")?;
        let loads = headers.iter().filter(|header| header.p_type(LE) == PT_LOAD);
        let segments: Vec<_> = loads
            .map(|header| Segment {
                address: header.p_vaddr(LE),
                size: header.p_filesz(LE),
                offset: header.p_offset(LE),
            })
            .collect();
        ensure!(!segments.is_empty(), "it holds no code");
        Ok(Self {
            file,
            segments,
            times: Vec::new(),
            changes: BTreeMap::new(),
        })
    }

    /// Takes the next patch, in time order.
    pub fn patch(&mut self, time: u64, address: u64, old: &[u8], new: &[u8]) {
        for at in 0..old.len().max(new.len()) {
            let changes = self.changes.entry(address.wrapping_add(at as u64));
            changes.or_default().push(Change {
                index: self.times.len(),
                old: old.get(at).copied(),
                new: new.get(at).copied(),
            });
        }
        self.times.push(time);
    }

    /// The number of patches made by `time`.
    pub fn version(&self, time: u64) -> usize {
        self.times.partition_point(|&patched| patched <= time)
    }

    /// Copies the code at `address` as it was after `version` patches, and returns its length.
    ///
    /// Patches say what they replaced, so it does not matter when the copy was made.
    pub fn read(&self, version: usize, address: u64, into: &mut [u8]) -> usize {
        let (end, mut length) = (address.saturating_add(into.len() as u64), 0);
        for segment in &self.segments {
            let first = segment.address.max(address);
            let last = segment.address.saturating_add(segment.size).min(end);
            if first < last {
                let (start, end) = ((first - address) as usize, (last - address) as usize);
                let offset = segment.offset.wrapping_add(first - segment.address);
                if let Ok(read @ 1..) = self.file.read_at(&mut into[start..end], offset) {
                    length = length.max(start + read);
                }
            }
        }
        for (at, changes) in self.changes.range(address..end) {
            let byte = match changes.partition_point(|change| change.index < version) {
                0 => changes[0].old,
                made => changes[made - 1].new,
            };
            if let Some(byte) = byte {
                into[(at - address) as usize] = byte;
                length = length.max((at - address) as usize + 1);
            }
        }
        length
    }
}
