//! Every function of an image with its name, for finding one by name.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use object::LittleEndian as LE;
use object::elf::{self, Sym32, Sym64};
use object::read::elf::Sym;

use super::elf::{Elf, MAX_NAME, SymbolTable, for_each, number_at, text_at};
use super::{Image, Module, Root, hex};
use crate::record::Cursor;
use crate::text::printable;

/// Libraries define far fewer versions.
const MAX_VERSIONS: usize = 1024;

/// One name of a function.
#[derive(Clone, Debug)]
pub struct Listed<'a> {
    /// The name as it is stored, without a version.
    pub name: &'a [u8],
    /// Its version, or nothing.
    pub version: &'a [u8],
    /// Its ELF addresses. They are empty if the size is not given.
    pub addresses: Range<u64>,
    /// Whether the code there only chooses the function (`STT_GNU_IFUNC`).
    pub is_indirect: bool,
}

struct Entry {
    address: u64,
    size: u32,
    name: u32,
    index: u32,
    is_indirect: bool,
}

impl Image {
    /// The image of an open file. It is in no registry, so its ID means nothing.
    pub fn of_file(file: File, path: &Path) -> Self {
        let elf = Elf::parse(&file);
        let module = Module {
            path: printable(path.as_os_str().as_encoded_bytes()),
            build_id: hex(elf.as_ref().map_or(&[], |elf| &elf.build_id)),
            is_kernel: false,
            code_offset: elf.as_ref().map_or(0, Elf::code_offset),
        };
        Self::new(u32::MAX, module, Some(file), elf, Root::default())
    }

    /// The file offsets of each section that is loaded, and whether it holds instructions.
    pub fn loaded_sections(&self) -> impl Iterator<Item = (Range<u64>, bool)> {
        let sections = self.elf.iter().flat_map(|elf| &elf.sections);
        sections
            .filter(|section| section.addresses.start != 0)
            .map(|section| (section.offsets.clone(), section.is_code))
    }

    /// Visits each function of each table that it has, so most come more than once.
    pub fn list_functions(&self, mut visit: impl FnMut(&Listed<'_>)) {
        let (Some(file), Some(elf)) = (&self.file, &self.elf) else {
            return;
        };
        if let Some(go) = self.go() {
            go.list(file, |name, offset| {
                if let Some(address) = elf.address(offset) {
                    visit(&Listed {
                        name,
                        version: b"",
                        addresses: address..address,
                        is_indirect: false,
                    });
                }
            });
        }
        for table in &elf.symbol_tables {
            list(file, elf, table, &mut visit);
        }
        if let Some(debug) = self.symbol_file(file, elf)
            && let Some(table) = debug.elf.full_symbol_table()
        {
            list(&debug.file, &debug.elf, table, &mut visit);
        }
    }
}

fn list(file: &File, elf: &Elf, table: &SymbolTable, visit: &mut impl FnMut(&Listed<'_>)) {
    let (mut entries, mut index) = (Vec::new(), 0);
    let mut add = |found: Option<Entry>| {
        entries.extend(found.map(|found| Entry { index, ..found }));
        index += 1;
    };
    let range = table.entries.clone();
    if elf.is_64_bit {
        for_each(file, range, |symbol: &Sym64<LE>| add(entry(symbol, elf)));
    } else {
        for_each(file, range, |symbol: &Sym32<LE>| add(entry(symbol, elf)));
    }
    // So that the strings are read once, from start to end.
    entries.sort_unstable_by_key(|entry| entry.name);
    let versions = (!table.is_complete).then(|| Versions::read(file, elf, table));
    let versions = versions.flatten().unwrap_or_default();
    let mut strings = Window::new(file);
    for entry in entries {
        let text = strings.text(table.strings_offset.saturating_add(entry.name.into()));
        // A full table has versions in its names: `memcpy@@GLIBC_2.14`.
        let (name, version) = text.split_at(memchr::memchr(b'@', text).unwrap_or(text.len()));
        let version = version.rsplit(|&byte| byte == b'@').next();
        visit(&Listed {
            name,
            version: versions.of(entry.index).or(version).unwrap_or_default(),
            addresses: entry.address..entry.address.saturating_add(entry.size.into()),
            is_indirect: entry.is_indirect,
        });
    }
}

fn entry(symbol: &impl Sym<Endian = LE>, elf: &Elf) -> Option<Entry> {
    let section = elf.sections.get(usize::from(symbol.st_shndx(LE)));
    let size: u64 = symbol.st_size(LE).into();
    let is_function = match symbol.st_type() {
        elf::STT_FUNC | elf::STT_GNU_IFUNC => true,
        // Assembly may give no type, but neither has a table in the code or a mark such as `_etext`.
        elf::STT_NOTYPE => !symbol.is_local() && size != 0,
        _ => false,
    };
    (is_function && section?.is_code).then(|| Entry {
        address: symbol.st_value(LE).into(),
        size: size.try_into().unwrap_or(u32::MAX),
        name: symbol.st_name(LE),
        index: 0,
        is_indirect: symbol.st_type() == elf::STT_GNU_IFUNC,
    })
}

/// The versions of dynamic symbols (LSB 5.0, 10.7).
#[derive(Default)]
struct Versions {
    numbers: Vec<u16>,
    names: foldhash::HashMap<u16, Vec<u8>>,
}

impl Versions {
    fn read(file: &File, elf: &Elf, table: &SymbolTable) -> Option<Self> {
        let mut versions = Self::default();
        let mut at = elf.section(b".gnu.version_d")?.offsets.start;
        for _ in 0..MAX_VERSIONS {
            let field = |offset, size| number_at(file, at.checked_add(offset)?, size);
            let (number, next) = (field(4, 2)? as u16, field(16, 4)?);
            let name = table.strings_offset.checked_add(field(field(12, 4)?, 4)?)?;
            // The first is the file's own name.
            if number > elf::VER_NDX_GLOBAL {
                versions.names.insert(number, text_at(file, name)?);
            }
            if next == 0 {
                break;
            }
            at = at.checked_add(next)?;
        }
        let numbers = elf.section(b".gnu.version")?.offsets.clone();
        for_each(file, numbers, |number: &elf::Versym<LE>| {
            (versions.numbers).push(number.0.get(LE) & elf::VERSYM_VERSION)
        });
        Some(versions)
    }

    fn of(&self, index: u32) -> Option<&[u8]> {
        Some(self.names.get(self.numbers.get(index as usize)?)?)
    }
}

/// Reads a file in large pieces, for a reader that mostly moves forward.
pub(super) struct Window<'a> {
    file: &'a File,
    start: u64,
    bytes: Vec<u8>,
}

impl<'a> Window<'a> {
    const BYTES: usize = 8 * MAX_NAME;

    pub fn new(file: &'a File) -> Self {
        Self {
            file,
            start: 0,
            bytes: Vec::new(),
        }
    }

    /// The [`MAX_NAME`] bytes at `offset`, with zeros for those past the file's end.
    pub fn bytes(&mut self, offset: u64) -> &[u8] {
        let distance = offset.wrapping_sub(self.start);
        if distance.saturating_add(MAX_NAME as u64) > self.bytes.len() as u64 {
            self.bytes.resize(Self::BYTES, 0);
            let len = self.file.read_at(&mut self.bytes, offset).unwrap_or(0);
            self.bytes[len..].fill(0);
            self.start = offset;
        }
        &self.bytes[offset.wrapping_sub(self.start) as usize..][..MAX_NAME]
    }

    /// The text from `offset` to the next NUL.
    pub fn text(&mut self, offset: u64) -> &[u8] {
        Cursor(self.bytes(offset)).text()
    }
}
