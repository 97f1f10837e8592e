//! Where the functions of an ELF file are. Their names stay in the file until they are asked for.

use std::fs::File;
use std::rc::Rc;

use object::LittleEndian as LE;
use object::elf::{self, Sym32, Sym64};
use object::read::elf::Sym;

use super::debug::DebugFile;
use super::elf::{Elf, SymbolTable, for_each, text_at};

/// Of several names for one function, this many are considered.
const MAX_ALIASES: usize = 8;
/// Functions are believed to be nested no deeper.
const MAX_NESTING: usize = 16;

#[derive(Clone, Copy, Debug)]
struct Symbol {
    /// A file offset.
    start: u32,
    size: u32,
    /// The offset of its name in the strings of `table`.
    name: u32,
    table: u8,
    is_local: bool,
    /// Whether `size` is only a limit, because the symbol has none.
    is_unsized: bool,
}

impl Symbol {
    fn holds(&self, offset: u64) -> bool {
        offset.wrapping_sub(self.start.into()) < self.size.into()
    }
}

#[derive(Debug, Default)]
pub struct Symbols {
    /// Sorted by start, and by size within one start.
    named: Vec<Symbol>,
    /// Those in which another starts.
    outer: Vec<Symbol>,
    /// The file of each table, unless it is the image's own, and the offset of its strings.
    tables: Vec<(Option<Rc<DebugFile>>, u64)>,
}

impl Symbols {
    /// Indexes the tables of a file, and the full table of its `debug` file.
    pub fn read(file: &File, elf: &Elf, debug: Option<Rc<DebugFile>>) -> Self {
        let mut symbols = Self::default();
        for table in &elf.symbol_tables {
            symbols.add(file, elf, elf, table);
            symbols.tables.push((None, table.strings_offset));
        }
        if let Some(debug) = debug
            && let Some(table) = debug.elf.full_symbol_table()
        {
            symbols.add(&debug.file, &debug.elf, elf, table);
            symbols
                .tables
                .push((Some(Rc::clone(&debug)), table.strings_offset));
        }
        symbols.sort();
        symbols
    }

    fn sort(&mut self) {
        self.named
            .sort_unstable_by_key(|symbol| (symbol.start, !symbol.is_unsized, symbol.size));
        self.named.shrink_to_fit();
        let outer = self.named.array_windows().filter(|[symbol, next]| {
            !symbol.is_unsized && symbol.start != next.start && symbol.holds(next.start.into())
        });
        self.outer = outer.map(|[symbol, _]| *symbol).collect();
    }

    /// The start of the innermost symbol whose size says that it holds `offset`.
    pub fn sized(&self, offset: u64) -> Option<u64> {
        let last = up_to(&self.named, offset).last();
        let outer = up_to(&self.outer, offset).iter().rev().take(MAX_NESTING);
        last.into_iter()
            .chain(outer)
            .find(|symbol| !symbol.is_unsized && symbol.holds(offset))
            .map(|symbol| symbol.start.into())
    }

    /// The start of the last symbol before `offset`, if nothing says that it has ended.
    pub fn open_ended(&self, offset: u64) -> Option<u64> {
        up_to(&self.named, offset)
            .last()
            .filter(|symbol| symbol.holds(offset))
            .map(|symbol| symbol.start.into())
    }

    /// The raw name of the function at `start`. Of aliases, it is the one that programs call.
    pub fn name(&self, file: &File, start: u64) -> Option<Vec<u8>> {
        let symbols = up_to(&self.named, start);
        let largest = symbols.last()?;
        let aliases = symbols.iter().rev().take(MAX_ALIASES).filter(|symbol| {
            u64::from(symbol.start) == start && (symbol.size == largest.size || largest.is_unsized)
        });
        let names = aliases.filter_map(|symbol| {
            let (debug, strings) = &self.tables[usize::from(symbol.table)];
            let file = debug.as_ref().map_or(file, |debug| &debug.file);
            let mut name = text_at(file, strings.checked_add(symbol.name.into())?)?;
            // A full table has versions in its names: `memcpy@@GLIBC_2.14`.
            name.truncate(memchr::memchr(b'@', &name).unwrap_or(name.len()));
            let underscores = name.iter().take_while(|&&byte| byte == b'_').count();
            (!name.is_empty()).then_some((symbol.is_local, underscores, name.len(), name))
        });
        names.min().map(|(.., name)| name)
    }

    /// Adds a table of `file`, which has the headers `own` and describes the code of `image`.
    fn add(&mut self, file: &File, own: &Elf, image: &Elf, table: &SymbolTable) {
        let (index, entries) = (self.tables.len() as u8, table.entries.clone());
        if own.is_64_bit {
            for_each(file, entries, |entry: &Sym64<LE>| {
                self.named.extend(symbol(entry, own, image, table, index))
            });
        } else {
            for_each(file, entries, |entry: &Sym32<LE>| {
                self.named.extend(symbol(entry, own, image, table, index))
            });
        }
    }
}

fn symbol(
    entry: &impl Sym<Endian = LE>,
    own: &Elf,
    image: &Elf,
    table: &SymbolTable,
    index: u8,
) -> Option<Symbol> {
    let (mut address, size): (u64, u64) = (entry.st_value(LE).into(), entry.st_size(LE).into());
    let section = own.sections.get(usize::from(entry.st_shndx(LE)));
    let is_function = match entry.st_type() {
        elf::STT_FUNC | elf::STT_GNU_IFUNC => !entry.is_undefined(LE),
        // Assembly may give no type. Local ones are labels, or Arm's mapping symbols such as `$x`.
        elf::STT_NOTYPE => !entry.is_local() && section.is_some_and(|section| section.is_code),
        _ => false,
    };
    if own.machine == elf::EM_ARM {
        // The lowest bit marks Thumb code.
        address &= !1;
    }
    // Assembly may give no size. Where every function is listed, it ends at the next.
    let limit = section
        .filter(|_| table.is_complete)
        .map_or(1, |section| section.addresses.end.saturating_sub(address));
    let extent = Some(if size == 0 { limit } else { size });
    let extent = extent.filter(|&extent| is_function && extent != 0)?;
    Some(Symbol {
        start: image.offset(address)?.try_into().ok()?,
        size: extent.try_into().unwrap_or(u32::MAX),
        name: entry.st_name(LE),
        table: index,
        is_local: entry.is_local(),
        is_unsized: size == 0,
    })
}

/// Those that start at or before `offset`.
fn up_to(symbols: &[Symbol], offset: u64) -> &[Symbol] {
    &symbols[..symbols.partition_point(|symbol| u64::from(symbol.start) <= offset)]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_the_innermost_of_overlapping_symbols() {
        let mut random = fastrand::Rng::with_seed(9);
        for _ in 0..300 {
            let symbol = |_| Symbol {
                start: random.u32(..100),
                size: random.u32(1..40),
                name: 0,
                table: 0,
                is_local: false,
                is_unsized: random.u8(..5) == 0,
            };
            let mut symbols = Symbols {
                named: (0..12).map(symbol).collect(),
                ..Symbols::default()
            };
            symbols.sort();
            for offset in 0..150 {
                let holders = symbols.named.iter();
                let holders = holders.filter(|symbol| !symbol.is_unsized && symbol.holds(offset));
                let expected = holders.map(|symbol| symbol.start.into()).max();
                assert_eq!(symbols.sized(offset), expected, "{offset} in {symbols:?}");
            }
        }
    }
}
