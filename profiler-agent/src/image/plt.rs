//! The entries of procedure linkage tables, which have no symbols. Each jumps through a slot, and the
//! slot's relocation says where to.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use object::elf::{EM_386, EM_AARCH64, EM_X86_64};

use super::elf::{Elf, Section, number_at, text_at};

/// The sections that hold them.
pub const SECTIONS: [&[u8]; 4] = [b".plt", b".plt.sec", b".plt.got", b".iplt"];

/// What an entry leads to.
pub enum Target {
    /// The symbol with this name.
    Symbol(Vec<u8>),
    /// What the resolver of an indirect function chooses. This is the resolver's file offset.
    Resolver(u64),
}

/// The file offsets of the entry that holds `offset`.
pub fn entry(file: &File, elf: &Elf, offset: u64) -> Option<Range<u64>> {
    let section = section(elf, offset)?;
    let mut code = [0; 96];
    file.read_at(&mut code, section.offsets.start).ok()?;
    let (header, size) = match (elf.machine, code) {
        (EM_AARCH64, _) => {
            // Only the header, which calls the dynamic linker, saves registers.
            let words = code.as_chunks().0.iter();
            let mut words = words.map(|word| u32::from_le_bytes(*word));
            let header = if words.clone().take(2).any(|word| word == 0xa9bf_7bf0) {
                32
            } else {
                0
            };
            // Branch protection makes entries longer than the four words that end in `br x17`.
            let is_short = words.nth(header as usize / 4 + 3) == Some(0xd61f_0220);
            (header, if is_short { 16 } else { 24 })
        }
        // A jump and a two-byte `nop`, or the same with a `bnd` prefix.
        (EM_X86_64 | EM_386, [0xff, _, _, _, _, _, 0x66, 0x90, ..] | [0xf2, 0xff, ..]) => (0, 8),
        (EM_X86_64 | EM_386, _) => (0, 16),
        _ => return None,
    };
    let first = section.offsets.start + header;
    Some(match offset.checked_sub(first) {
        Some(distance) => offset - distance % size..offset - distance % size + size,
        None => section.offsets.start..first,
    })
}

/// Where the `entry` at these file offsets leads.
pub fn target(file: &File, elf: &Elf, entry: Range<u64>) -> Option<Target> {
    let mut code = vec![0; (entry.end - entry.start) as usize];
    file.read_at(&mut code, entry.start).ok()?;
    let address = elf.address(entry.start)?;
    let slot = match elf.machine {
        EM_AARCH64 => arm_slot(&code, address)?,
        _ => x86_slot(&code, address, elf)?,
    };
    let (symbol, addend) = elf.relocation(file, slot)?;
    if symbol == 0 {
        let resolver = addend.or_else(|| elf.pointer(file, slot))?;
        return elf.offset(resolver).map(Target::Resolver);
    }
    let table = elf.symbol_tables.iter().find(|table| !table.is_complete)?;
    let size = if elf.is_64_bit { 24 } else { 16 };
    let name = number_at(file, table.entries.start.checked_add(symbol * size)?, 4)?;
    text_at(file, table.strings_offset.checked_add(name)?).map(Target::Symbol)
}

fn section(elf: &Elf, offset: u64) -> Option<&Section> {
    let mut sections = SECTIONS.iter().filter_map(|name| elf.section(name));
    sections.find(|section| section.offsets.contains(&offset))
}

/// An indirect `jmp`, perhaps after an `endbr` and with a `bnd` prefix.
fn x86_slot(code: &[u8], address: u64, elf: &Elf) -> Option<u64> {
    let mut at = if code.starts_with(&[0xf3, 0x0f, 0x1e]) {
        4
    } else {
        0
    };
    at += usize::from(code[at] == 0xf2);
    let [0xff, mode, a, b, c, d, ..] = code[at..] else {
        return None;
    };
    let base = match mode {
        0x25 if elf.machine == EM_X86_64 => address.wrapping_add(at as u64 + 6),
        0x25 => 0,
        // From `ebx`, which holds the address of the global offset table.
        0xa3 => {
            let table = elf.section(b".got.plt").or(elf.section(b".got"))?;
            table.addresses.start
        }
        _ => return None,
    };
    Some(base.wrapping_add_signed(i32::from_le_bytes([a, b, c, d]).into()))
}

/// `adrp x16, page` and `ldr x17, [x16, offset]`.
fn arm_slot(code: &[u8], address: u64) -> Option<u64> {
    let words: Vec<_> = (code.as_chunks().0.iter())
        .map(|word| u32::from_le_bytes(*word))
        .collect();
    let (index, &[adrp, ldr]) = words.array_windows().enumerate().find(|(_, [adrp, ldr])| {
        adrp & 0x9f00_001f == 0x9000_0010 && ldr & 0xffc0_03ff == 0xf940_0211
    })?;
    let pages = i64::from((adrp << 8) as i32 >> 13) << 2 | i64::from(adrp >> 29 & 3);
    let page = (address.wrapping_add(4 * index as u64) & !0xfff).wrapping_add_signed(pages << 12);
    Some(page.wrapping_add(u64::from(ldr >> 10 & 0xfff) * 8))
}
