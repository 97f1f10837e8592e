//! Where the functions of an ELF file are. Their names stay in the file until they are asked for.

use std::fs::File;
use std::os::unix::fs::FileExt;

use object::LittleEndian as LE;
use object::elf::{self, Sym32, Sym64};
use object::read::elf::Sym;

use super::elf::{Elf, SymbolTable, for_each};
use crate::record::Cursor;

/// Longer names are cut.
const MAX_NAME: usize = 4096;
/// Of several names for one function, this many are considered.
const MAX_ALIASES: usize = 8;

#[derive(Clone, Copy, Debug)]
struct Symbol {
    start: u64,
    size: u32,
    /// The offset of its name in the strings of `table`.
    name: u32,
    table: u8,
    is_local: bool,
    /// Whether `size` is only a limit, because the symbol has none.
    is_unsized: bool,
}

#[derive(Debug, Default)]
pub struct Symbols {
    /// Sorted by start, and by size within one start.
    named: Vec<Symbol>,
    strings_offsets: Vec<u64>,
}

impl Symbols {
    pub fn read(file: &File, elf: &Elf) -> Self {
        let mut symbols = Self::default();
        for table in &elf.symbol_tables {
            if elf.is_64_bit {
                symbols.add::<Sym64<LE>>(file, elf, table);
            } else {
                symbols.add::<Sym32<LE>>(file, elf, table);
            }
            symbols.strings_offsets.push(table.strings_offset);
        }
        symbols
            .named
            .sort_unstable_by_key(|symbol| (symbol.start, !symbol.is_unsized, symbol.size));
        symbols.named.shrink_to_fit();
        symbols
    }

    /// The start of the function that holds `offset`, given the last start before it that has unwind rules.
    pub fn start(&self, offset: u64, unwound: Option<u64>) -> Option<u64> {
        let Some(symbol) =
            self.named[..self.named.partition_point(|symbol| symbol.start <= offset)].last()
        else {
            return unwound;
        };
        let another_began = unwound > Some(symbol.start);
        if offset - symbol.start < symbol.size.into() && !(symbol.is_unsized && another_began) {
            Some(symbol.start)
        } else {
            unwound.filter(|_| another_began)
        }
    }

    /// The raw name of the function at `start`. Of aliases, it is the one that programs call.
    pub fn name(&self, file: &File, start: u64) -> Option<Vec<u8>> {
        let aliases = &self.named[self.named.partition_point(|symbol| symbol.start < start)..];
        let names = aliases
            .iter()
            .take_while(|symbol| symbol.start == start)
            .take(MAX_ALIASES)
            .filter_map(|symbol| {
                let mut buffer = [0; MAX_NAME];
                let offset = self.strings_offsets[usize::from(symbol.table)]
                    .checked_add(symbol.name.into())?;
                let len = file.read_at(&mut buffer, offset).ok()?;
                let name = Cursor(&buffer[..len]).text();
                let underscores = name.iter().take_while(|&&byte| byte == b'_').count();
                (!name.is_empty())
                    .then(|| (symbol.is_local, underscores, name.len(), name.to_vec()))
            });
        names.min().map(|(.., name)| name)
    }

    fn add<Entry: Sym<Endian = LE>>(&mut self, file: &File, elf: &Elf, table: &SymbolTable) {
        let index = self.strings_offsets.len() as u8;
        for_each(file, table.entries.clone(), |entry: &Entry| {
            let (address, size): (u64, u64) = (entry.st_value(LE).into(), entry.st_size(LE).into());
            if let (elf::STT_FUNC | elf::STT_GNU_IFUNC, false) =
                (entry.st_type(), entry.is_undefined(LE))
                && let Some(start) = elf.offset(address)
            {
                // Assembly may give no size. Where every function is listed, it ends at the next.
                let section = elf
                    .sections
                    .get(usize::from(entry.st_shndx(LE)))
                    .filter(|_| table.is_complete);
                let limit =
                    section.map_or(1, |section| section.addresses.end.saturating_sub(address));
                self.named.push(Symbol {
                    start,
                    size: u32::try_from(if size == 0 { limit } else { size }).unwrap_or(u32::MAX),
                    name: entry.st_name(LE),
                    table: index,
                    is_local: entry.is_local(),
                    is_unsized: size == 0,
                });
            }
        });
    }
}
