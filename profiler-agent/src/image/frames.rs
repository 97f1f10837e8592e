//! A file's call frame information, which is read a function at a time.

use std::cell::RefCell;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use gimli::{
    BaseAddresses, CieOrFde, DebugFrame, EhFrame, EndianSlice, FrameDescriptionEntry, LittleEndian,
    UnwindSection,
};
use memmap2::MmapMut;

use super::elf::{Elf, for_each};
use crate::record::Cursor;

/// Larger sections are ignored.
const MAX_SECTION_BYTES: u64 = 1 << 30;
/// The limit for a section that must be read whole, while sampling.
pub const MAX_WHOLE_BYTES: u64 = 16 << 20;
const PAGE: usize = 4096;

/// How gimli reads a section.
pub type Bytes<'a> = EndianSlice<'a, LittleEndian>;

/// A function's frame description entry (FDE), with its section.
pub struct Description<'a> {
    /// The entry.
    pub entry: FrameDescriptionEntry<Bytes<'a>>,
    /// The section that it is in.
    pub section: Section<'a>,
    /// What its addresses are relative to.
    pub bases: &'a BaseAddresses,
    /// The function's file offsets.
    pub range: Range<u64>,
}

/// A section of call frame information.
#[derive(Clone, Copy)]
pub enum Section<'a> {
    /// `.eh_frame`.
    Eh(EhFrame<Bytes<'a>>),
    /// `.debug_frame`.
    Debug(DebugFrame<Bytes<'a>>),
}

#[derive(Clone, Copy, Debug)]
struct Entry {
    /// The function's file offset.
    start: u32,
    /// The offset of its FDE. Those from the size of `.eh_frame` on are in `.debug_frame`.
    fde: u32,
}

/// Where each function's FDE is.
#[derive(Debug, Default)]
pub struct Frames {
    /// Sorted by start.
    entries: Vec<Entry>,
    /// The file offsets of `.eh_frame`.
    eh_frame: Range<u64>,
    bases: BaseAddresses,
    /// It is rare and may be compressed, so it is kept whole.
    debug_frame: Vec<u8>,
    /// The offsets of the functions that have been asked for, by their position in `entries`.
    ranges: RefCell<foldhash::HashMap<usize, Option<Range<u64>>>>,
}

impl Frames {
    pub(super) fn read(
        file: &File,
        elf: &Elf,
        debug_frame: impl FnOnce() -> Option<Vec<u8>>,
    ) -> Self {
        let mut frames = Self::default();
        if frames.read_header(file, elf).is_none() {
            frames.entries.clear();
            frames.scan_eh_frame(file, elf);
        }
        // Go's is large, and says less than its own table.
        if !elf.is_go() {
            frames.scan_debug_frame(debug_frame().unwrap_or_default(), elf);
        }
        frames.entries.sort_by_key(|entry| entry.start);
        frames.entries.dedup_by_key(|entry| entry.start);
        frames.entries.shrink_to_fit();
        frames
    }

    /// Whether no function has rules.
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// The start of the first function with rules that starts after `offset`.
    pub fn start_after(&self, offset: u64) -> Option<u64> {
        self.entries
            .get(self.position_after(offset))
            .map(|entry| entry.start.into())
    }

    /// The offsets of the last function with rules that starts at or before `offset`.
    pub(super) fn last_before(&self, file: &File, elf: &Elf, offset: u64) -> Option<Range<u64>> {
        let read = || {
            let mut last = None;
            self.visit(file, elf, offset..offset.saturating_add(1), |function| {
                last = Some(function.range.clone())
            });
            last
        };
        self.ranges
            .borrow_mut()
            .entry(self.position_after(offset).checked_sub(1)?)
            .or_insert_with(read)
            .clone()
    }

    /// Visits the functions that start within `range`, and the one before them, in order.
    pub(super) fn visit(
        &self,
        file: &File,
        elf: &Elf,
        range: Range<u64>,
        mut visit: impl FnMut(&Description<'_>),
    ) {
        let entries = &self.entries[self.position_after(range.start).saturating_sub(1)
            ..self.position_after(range.end.saturating_sub(1))];
        let eh_frame_len = self.eh_frame.end - self.eh_frame.start;
        let Some(mut copy) =
            PartialCopy::new(file, self.eh_frame.clone()).filter(|_| !entries.is_empty())
        else {
            return;
        };
        for entry in entries {
            copy.load_fde(entry.fde as usize);
        }
        for &Entry { start, fde } in entries {
            let (section, entry) = match u64::from(fde).checked_sub(eh_frame_len) {
                None => {
                    let section = eh_frame(&copy.bytes, elf);
                    (
                        Section::Eh(section),
                        section.fde_from_offset(
                            &self.bases,
                            (fde as usize).into(),
                            EhFrame::cie_from_offset,
                        ),
                    )
                }
                Some(fde) => {
                    let section = debug_frame(&self.debug_frame, elf);
                    (
                        Section::Debug(section),
                        section.fde_from_offset(
                            &self.bases,
                            (fde as usize).into(),
                            DebugFrame::cie_from_offset,
                        ),
                    )
                }
            };
            if let Ok(entry) = entry {
                let range = start.into()..entry.len().saturating_add(start.into());
                visit(&Description {
                    entry,
                    section,
                    bases: &self.bases,
                    range,
                });
            }
        }
    }

    fn position_after(&self, offset: u64) -> usize {
        self.entries
            .partition_point(|entry| u64::from(entry.start) <= offset)
    }

    /// Reads the search table of `.eh_frame_hdr` (LSB 5.0, 10.6.2), in the one encoding that linkers use.
    fn read_header(&mut self, file: &File, elf: &Elf) -> Option<()> {
        let (address, range) = elf.eh_frame_hdr.clone()?;
        let mut header = [0; 12];
        file.read_exact_at(&mut header, range.start)
            .ok()
            .filter(|()| header[..4] == [1, 0x1b, 0x03, 0x3b])?;
        let mut fields = Cursor(&header[4..]);
        let (distance, count) = (fields.u32().ok()? as i32, fields.u32().ok()?);
        let section = address.wrapping_add(4).wrapping_add_signed(distance.into());
        self.place_eh_frame(section, elf.rest_of_segment(section)?);

        let table = range.start.checked_add(12)?;
        let table = table..range.end.min(table.saturating_add(8 * u64::from(count)));
        for_each(
            file,
            table,
            |pair: &[object::I32<object::LittleEndian>; 2]| {
                let [start, fde] = pair.map(|distance| {
                    address.wrapping_add_signed(distance.get(object::LittleEndian).into())
                });
                let fde = Some(fde.wrapping_sub(section))
                    .filter(|&fde| fde < self.eh_frame.end - self.eh_frame.start);
                self.entries
                    .extend(fde.and_then(|fde| entry(elf, start, fde)));
            },
        );
        Some(())
    }

    /// A static program has no search table.
    fn scan_eh_frame(&mut self, file: &File, elf: &Elf) -> Option<()> {
        let section = elf.section(b".eh_frame")?;
        self.place_eh_frame(section.addresses.start, section.offsets.clone());
        let mut copy = PartialCopy::new(file, self.eh_frame.clone())?;
        copy.load(0..MAX_WHOLE_BYTES as usize);
        self.scan(&eh_frame(&copy.bytes, elf), 0, elf);
        Some(())
    }

    fn scan_debug_frame(&mut self, bytes: Vec<u8>, elf: &Elf) {
        let before = self.entries.len();
        self.scan(
            &debug_frame(&bytes, elf),
            self.eh_frame.end - self.eh_frame.start,
            elf,
        );
        if self.entries.len() > before {
            self.debug_frame = bytes;
        }
    }

    fn scan<'a, S: UnwindSection<Bytes<'a>>>(&mut self, section: &S, first_fde: u64, elf: &Elf) {
        let mut entries = section.entries(&self.bases);
        while let Ok(Some(found)) = entries.next() {
            if let CieOrFde::Fde(partial) = found
                && let Ok(fde) = partial.parse(S::cie_from_offset)
                // The linker leaves the entries of functions that it dropped at address 0.
                && fde.initial_address() != 0
                && fde.len() != 0
            {
                self.entries.extend(entry(
                    elf,
                    fde.initial_address(),
                    first_fde + fde.offset() as u64,
                ));
            }
        }
    }

    fn place_eh_frame(&mut self, address: u64, offsets: Range<u64>) {
        self.eh_frame = offsets.start
            ..offsets
                .end
                .min(offsets.start.saturating_add(MAX_SECTION_BYTES));
        self.bases = BaseAddresses::default().set_eh_frame(address);
    }
}

fn entry(elf: &Elf, address: u64, fde: u64) -> Option<Entry> {
    Some(Entry {
        start: elf.offset(address)?.try_into().ok()?,
        fde: fde.try_into().ok()?,
    })
}

fn eh_frame<'a>(bytes: &'a [u8], elf: &Elf) -> EhFrame<Bytes<'a>> {
    let mut section = EhFrame::new(bytes, LittleEndian);
    section.set_address_size(if elf.is_64_bit { 8 } else { 4 });
    section.set_vendor(vendor(elf));
    section
}

fn debug_frame<'a>(bytes: &'a [u8], elf: &Elf) -> DebugFrame<Bytes<'a>> {
    let mut section = DebugFrame::new(bytes, LittleEndian);
    section.set_address_size(if elf.is_64_bit { 8 } else { 4 });
    section.set_vendor(vendor(elf));
    section
}

/// arm64 has an instruction of its own for pointer authentication.
fn vendor(elf: &Elf) -> gimli::Vendor {
    if elf.machine == object::elf::EM_AARCH64 {
        gimli::Vendor::AArch64
    } else {
        gimli::Vendor::Default
    }
}

/// A section of which only some pages have been read. The others take no memory.
struct PartialCopy<'a> {
    file: &'a File,
    offset: u64,
    bytes: MmapMut,
    loaded: foldhash::HashSet<usize>,
}

impl<'a> PartialCopy<'a> {
    fn new(file: &'a File, range: Range<u64>) -> Option<Self> {
        let bytes = MmapMut::map_anon((range.end - range.start) as usize).ok()?;
        Some(Self {
            file,
            offset: range.start,
            bytes,
            loaded: Default::default(),
        })
    }

    fn load(&mut self, range: Range<usize>) {
        let len = self.bytes.len();
        for page in (range.start / PAGE..range.end.min(len).div_ceil(PAGE))
            .filter(|&page| self.loaded.insert(page))
        {
            // What cannot be read stays zero, which parses as nothing.
            let _ = self.file.read_at(
                &mut self.bytes[page * PAGE..len.min((page + 1) * PAGE)],
                self.offset + (page * PAGE) as u64,
            );
        }
    }

    /// Loads an entry, and returns the word after its length.
    fn load_entry(&mut self, offset: usize) -> Option<u32> {
        /// No function needs more, so a longer entry is damage.
        const MAX_ENTRY_BYTES: u32 = 1 << 20;
        self.load(offset..offset + 8);
        let mut fields = Cursor(self.bytes.get(offset..)?);
        let (len, next) = (fields.u32().ok()?.min(MAX_ENTRY_BYTES), fields.u32().ok()?);
        self.load(offset..offset + 4 + len as usize);
        Some(next)
    }

    /// An FDE begins with the distance back to the entry that it shares with others.
    fn load_fde(&mut self, offset: usize) -> Option<u32> {
        let distance = self.load_entry(offset)?;
        self.load_entry((offset + 4).checked_sub(distance as usize)?)
    }
}
