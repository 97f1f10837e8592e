//! Finds a symbol by its name, without indexing the file.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use object::LittleEndian as LE;
use object::elf::Sym64;
use object::read::elf::Sym;

use super::Image;
use super::elf::{Elf, for_each, number_at, text_at};

/// A longer chain of one hash bucket is damaged.
const MAX_CHAIN: u64 = 256;

impl Image {
    /// The ELF addresses of a symbol that a 64-bit file exports. It takes a few small reads.
    pub fn exported(&self, name: &str) -> Option<Range<u64>> {
        let (file, elf) = self.with_64_bit_symbols()?;
        let table = elf.symbol_tables.iter().find(|table| !table.is_complete)?;
        // The GNU hash table: four counts, a Bloom filter, the buckets, and each symbol's hash.
        let start = elf.section(b".gnu.hash")?.offsets.start;
        let word = |index: u64| number_at(file, start.checked_add(4 * index)?, 4);
        let (buckets, first_hashed, filter_words) = (word(0)?, word(1)?, word(2)?);
        let hash = u64::from(object::elf::gnu_hash(name.as_bytes()));
        let first_bucket = 4 + 2 * filter_words;
        let first = word(first_bucket + hash.checked_rem(buckets)?)?;
        for index in first..first + MAX_CHAIN {
            let chained = word(first_bucket + buckets + index.checked_sub(first_hashed)?)?;
            if chained | 1 == hash | 1 {
                let mut found = None;
                let size = size_of::<Sym64<LE>>() as u64;
                let entry = table.entries.start.checked_add(index * size)?;
                for_each(file, entry..entry.checked_add(size)?, |symbol| {
                    found = defined_as(file, table.strings_offset, symbol, name)
                });
                if found.is_some() {
                    return found;
                }
            }
            if chained & 1 != 0 {
                break;
            }
        }
        None
    }

    /// The same for each of `names`, which may also be in the file's full symbol table.
    pub fn symbols<const N: usize>(&self, names: [&str; N]) -> [Option<Range<u64>>; N] {
        let exported = names.map(|name| self.exported(name));
        // A file that exports the first exports all that it has.
        match exported.first() {
            Some(None) => self.in_full_table(names).unwrap_or(exported),
            _ => exported,
        }
    }

    fn in_full_table<const N: usize>(&self, names: [&str; N]) -> Option<[Option<Range<u64>>; N]> {
        const MAX_STRINGS_BYTES: u64 = 64 << 20;
        let (file, elf) = self.with_64_bit_symbols()?;
        let table = elf.full_symbol_table()?;
        let strings = elf.small_section_data(file, b".strtab", MAX_STRINGS_BYTES)?;
        let mut found = [const { None }; N];
        for_each(file, table.entries.clone(), |symbol: &Sym64<LE>| {
            let text = strings.get(symbol.st_name(LE) as usize..).unwrap_or(&[]);
            let is_named =
                |name: &&str| matches!(text.strip_prefix(name.as_bytes()), Some([0, ..]));
            if let Some(index) = names.iter().position(is_named) {
                found[index] = addresses(symbol).or(found[index].take());
            }
        });
        Some(found)
    }

    /// At most `limit` of the bytes at some file offsets.
    pub fn bytes(&self, offsets: Range<u64>, limit: u64) -> Option<Vec<u8>> {
        let mut bytes = vec![0; offsets.end.checked_sub(offsets.start)?.min(limit) as usize];
        let read = self.file.as_ref()?.read_exact_at(&mut bytes, offsets.start);
        read.ok().map(|()| bytes)
    }

    fn with_64_bit_symbols(&self) -> Option<(&File, &Elf)> {
        self.file
            .as_ref()
            .zip(self.elf().filter(|elf| elf.is_64_bit))
    }
}

fn defined_as(file: &File, strings: u64, symbol: &Sym64<LE>, name: &str) -> Option<Range<u64>> {
    let text = text_at(file, strings.checked_add(symbol.st_name(LE).into())?)?;
    addresses(symbol).filter(|_| text == name.as_bytes())
}

fn addresses(symbol: &Sym64<LE>) -> Option<Range<u64>> {
    let start = symbol.st_value(LE);
    (!symbol.is_undefined(LE)).then(|| start..start.saturating_add(symbol.st_size(LE)))
}
