//! The table of functions that Go's runtime needs, and that stripping therefore leaves (pclntab).
//!
//! The layouts are `pcHeader`, `_func` and `moduledata` of Go's `runtime/symtab.go` and `runtime2.go`.
//! The table is sorted, so it is searched in the file and nothing is kept.

mod list;

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use super::elf::{Elf, for_each, number_at, text_at};

/// The magic numbers, each named after the first release that has it.
const GO_1_16: u32 = 0xffff_fffa;
const GO_1_18: u32 = 0xffff_fff0;
const GO_1_20: u32 = 0xffff_fff1;

/// The position of `text` in `moduledata`, in words.
const MODULE_TEXT: u64 = 22;
/// A function's table of frame sizes is read up to this size.
const MAX_PCSP_BYTES: usize = 32 << 10;

/// Where the parts of a program's table are, as file offsets.
#[derive(Debug)]
pub struct GoTable {
    magic: u32,
    /// The unit of steps of the program counter.
    quantum: u64,
    /// The size of each half of an entry of `functions`.
    field: u64,
    count: u64,
    /// What to add to an entry's address to get a file offset.
    bias: u64,
    names: u64,
    values: u64,
    functions: u64,
    /// The code that it describes.
    pub text: Range<u64>,
}

/// A function that Go compiled or assembled.
#[derive(Debug)]
pub struct GoFunction {
    /// Its name.
    pub name: Vec<u8>,
    /// Its file offsets, without padding.
    pub range: Range<u64>,
    /// Whether stacks end in it (`TOPFRAME`). Go 1.16 does not say.
    pub is_top_frame: bool,
    /// Whether it sets the stack pointer in a way that `frame_sizes` misses (`SPWRITE`).
    pub writes_sp: bool,
    /// Whether it was written in assembly (`ASM`). Go says so from 1.18.
    pub is_assembly: bool,
    /// How far the stack pointer is below its value at entry, in each stretch of the code.
    pub frame_sizes: Vec<(Range<u64>, i32)>,
}

impl GoTable {
    pub(super) fn find(file: &File, elf: &Elf) -> Option<Self> {
        if let Some(section) = [&b".gopclntab"[..], b".data.rel.ro.gopclntab"]
            .iter()
            .find_map(|name| elf.section(name))
        {
            return Self::parse(file, elf, section.addresses.start);
        }
        // A C linker merges it into this section of a position-independent program.
        let section = elf.section(b".data.rel.ro").filter(|_| elf.is_go())?;
        let (mut address, mut table) = (section.addresses.start, None);
        for_each(file, section.offsets.clone(), |word: &[u8; 8]| {
            if table.is_none() && matches!(word, [_, 0xff, 0xff, 0xff, 0, 0, 1 | 4, 4 | 8]) {
                table = Self::parse(file, elf, address);
            }
            address = address.wrapping_add(8);
        });
        table
    }

    fn parse(file: &File, elf: &Elf, address: u64) -> Option<Self> {
        let start = elf.offset(address)?;
        let (magic, word) = (number_at(file, start, 4)? as u32, elf.word_size());
        let header = |index: u64| number_at(file, start + 8 + index * word, word);
        let part = |index| {
            let offset = header(index)?;
            start.checked_add(offset).filter(|_| offset < 1 << 32)
        };
        let (first_part, field, text) = match magic {
            GO_1_16 => (2, word, 0),
            GO_1_18 | GO_1_20 => {
                // Go 1.26 no longer has it in the header.
                let place = match elf.section(b".go.module") {
                    Some(module) => module.addresses.start.wrapping_add(MODULE_TEXT * word),
                    None => address.wrapping_add(8 + 2 * word),
                };
                (3, 4, elf.pointer(file, place)?)
            }
            _ => return None,
        };
        let mut table = Self {
            magic,
            quantum: number_at(file, start + 6, 1)?,
            field,
            count: header(0).filter(|&count| count < 1 << 24)?,
            bias: 0,
            names: part(first_part)?,
            values: part(first_part + 3)?,
            functions: part(first_part + 4)?,
            text: 0..0,
        };
        let first = table.start(file, 0)?;
        table.bias = elf.offset(text.checked_add(first)?)?.wrapping_sub(first);
        table.text = table.start(file, 0)?..table.start(file, table.count)?;
        Some(table).filter(|table| table.text.end < 1 << 32)
    }

    /// The functions that start within `range`, and the one before them, in order.
    pub(super) fn functions<'a>(
        &'a self,
        file: &'a File,
        range: Range<u64>,
    ) -> impl Iterator<Item = GoFunction> + 'a {
        let (mut low, mut high) = (0, self.count);
        while high - low > 1 {
            let middle = low.midpoint(high);
            match self.start(file, middle) {
                Some(start) if start <= range.start => low = middle,
                _ => high = middle,
            }
        }
        // No two functions share a byte, which bounds the work on a damaged table.
        (low..self.count)
            .take(range.end.saturating_sub(range.start) as usize + 1)
            .map_while(move |index| {
                let extent = self.start(file, index)?..self.start(file, index + 1)?;
                (extent.start < range.end && extent.start <= extent.end).then_some((index, extent))
            })
            .filter_map(|(index, extent)| self.function(file, index, extent))
    }

    fn start(&self, file: &File, index: u64) -> Option<u64> {
        number_at(file, self.functions + 2 * index * self.field, self.field)
            .map(|address| address.wrapping_add(self.bias))
    }

    /// `None` also for C code that Go's linker listed, which has no frame sizes.
    fn function(&self, file: &File, index: u64, extent: Range<u64>) -> Option<GoFunction> {
        let place = self.functions + (2 * index + 1) * self.field;
        let place = number_at(file, place, self.field).filter(|&place| place < 1 << 32)?;
        let mut fields = [0u32; 10];
        file.read_at(
            bytemuck::cast_slice_mut(&mut fields),
            self.functions + place + self.field,
        )
        .ok()?;
        let (name, pcsp) = (fields[0], Some(fields[3]).filter(|&pcsp| pcsp != 0)?);
        let flags = fields[if self.magic == GO_1_20 { 9 } else { 8 }] >> 8;

        let most = (extent.end - extent.start).saturating_mul(4).max(16);
        let mut bytes = vec![0; MAX_PCSP_BYTES.min(most as usize)];
        file.read_at(&mut bytes, self.values + u64::from(pcsp))
            .ok()?;
        let frame_sizes = values(&bytes, extent.clone(), self.quantum);
        Some(GoFunction {
            name: text_at(file, self.names + u64::from(name))?,
            range: extent.start..frame_sizes.last()?.0.end,
            is_top_frame: flags & 1 != 0,
            writes_sp: flags & 2 != 0,
            is_assembly: flags & 4 != 0,
            frame_sizes,
        })
    }
}

/// Decodes pairs of varints: a zigzag change of the value, and the length that it holds for.
fn values(bytes: &[u8], extent: Range<u64>, quantum: u64) -> Vec<(Range<u64>, i32)> {
    let mut bytes = gimli::EndianSlice::new(bytes, gimli::LittleEndian);
    let mut varint = || u32::try_from(gimli::leb128::read::unsigned(&mut bytes).ok()?).ok();
    let (mut stretches, mut start, mut value) = (Vec::new(), extent.start, -1i32);
    while let (Some(change @ 1..), Some(len)) = (varint(), varint()) {
        value = value.wrapping_add((change >> 1) as i32 ^ -((change & 1) as i32));
        let end = extent
            .end
            .min(start.saturating_add(u64::from(len) * quantum));
        stretches.extend((start < end).then_some((start..end, value)));
        start = end;
    }
    stretches
}
