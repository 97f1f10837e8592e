//! The headers of an ELF file: where its parts are.

use std::borrow::Cow;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use object::elf::{self, FileHeader32, FileHeader64};
use object::read::elf::{FileHeader, ProgramHeader, SectionHeader};
use object::{
    CompressedData, FileKind, LittleEndian as LE, Object, ObjectSection, ReadCache, ReadRef,
};
use profiler_ebpf::unwind::Arch;

/// Larger sections are not read whole.
const MAX_SECTION_BYTES: u64 = 1 << 30;
/// Longer names are cut.
pub const MAX_NAME: usize = 4096;

// A sparse file can claim any size at no cost to its maker.
const MAX_NOTE_BYTES: u64 = 16 << 10;
const MAX_SEGMENTS: usize = 256;
const MAX_SECTIONS: usize = 1 << 14;

/// A `PT_LOAD` segment.
#[derive(Clone, Copy, Debug)]
struct Segment {
    address: u64,
    offset: u64,
    size: u64,
    is_code: bool,
}

/// A symbol table and its strings.
#[derive(Clone, Debug)]
pub struct SymbolTable {
    pub entries: Range<u64>,
    pub strings_offset: u64,
    /// False for `.dynsym`, which leaves out the functions that are not exported.
    pub is_complete: bool,
}

/// A section's header.
#[derive(Clone, Debug)]
pub struct Section {
    /// Its name.
    pub name: Box<[u8]>,
    /// Its ELF addresses.
    pub addresses: Range<u64>,
    /// Its file offsets.
    pub offsets: Range<u64>,
    /// Whether it holds instructions.
    pub is_code: bool,
}

/// The headers of an ELF file. Ranges are file offsets unless they say otherwise.
#[derive(Debug, Default)]
pub struct Elf {
    /// Its class.
    pub is_64_bit: bool,
    /// `e_machine`.
    pub machine: u16,
    /// The ELF address of its entry point, or 0.
    pub entry: u64,
    /// Its build ID, or nothing.
    pub build_id: Box<[u8]>,
    pub(super) symbol_tables: Vec<SymbolTable>,
    pub(super) sections: Vec<Section>,
    /// The ELF address and the range of `.eh_frame_hdr`.
    pub(super) eh_frame_hdr: Option<(u64, Range<u64>)>,
    segments: Vec<Segment>,
    is_go: bool,
}

impl Elf {
    pub(super) fn parse(file: &File) -> Option<Self> {
        let data = &ReadCache::new(file);
        match FileKind::parse(data).ok()? {
            FileKind::Elf32 => Self::parse_as::<FileHeader32<LE>>(data),
            FileKind::Elf64 => Self::parse_as::<FileHeader64<LE>>(data),
            _ => None,
        }
    }

    /// The architecture, if its stacks can be unwound.
    pub fn arch(&self) -> Option<Arch> {
        match (self.machine, self.is_64_bit) {
            (elf::EM_X86_64, true) => Some(Arch::X86_64),
            (elf::EM_AARCH64, true) => Some(Arch::AARCH64),
            _ => None,
        }
    }

    /// Whether Go's linker made it, or a part of it.
    pub fn is_go(&self) -> bool {
        self.is_go
    }

    /// The section called `name`.
    pub fn section(&self, name: &[u8]) -> Option<&Section> {
        self.sections.iter().find(|section| *section.name == *name)
    }

    /// The file offset of the page in which its first executable segment starts.
    pub(super) fn code_offset(&self) -> u64 {
        let code = self.segments.iter().find(|segment| segment.is_code);
        code.map_or(0, |segment| segment.offset & !0xfff)
    }

    /// The size of a pointer.
    pub(super) fn word_size(&self) -> u64 {
        if self.is_64_bit { 8 } else { 4 }
    }

    /// `.symtab`.
    pub(super) fn full_symbol_table(&self) -> Option<&SymbolTable> {
        self.symbol_tables.iter().find(|table| table.is_complete)
    }

    pub(super) fn has_dwarf(&self) -> bool {
        self.stored(b".debug_info").is_some()
    }

    /// A section that has content. Older tools mark a compressed one by a `z` in its name.
    fn stored(&self, name: &[u8]) -> Option<&Section> {
        self.section(name)
            .or_else(|| self.section(&[b".zdebug", name.strip_prefix(b".debug")?].concat()))
            .filter(|section| !section.offsets.is_empty())
    }

    /// The whole content of a section, decompressed.
    pub(super) fn section_data(&self, file: &File, name: &[u8]) -> Option<Vec<u8>> {
        self.small_section_data(file, name, MAX_SECTION_BYTES)
    }

    /// The same, unless that is more than `limit` bytes.
    pub(super) fn small_section_data(
        &self,
        file: &File,
        name: &[u8],
        limit: u64,
    ) -> Option<Vec<u8>> {
        let name = &self.stored(name)?.name;
        let data = &ReadCache::new(file);
        let parsed = object::File::parse(data).ok()?;
        let section = parsed.section_by_name_bytes(name)?;
        let range = section.compressed_file_range().ok()?;
        let largest = limit.min(file.metadata().ok()?.len());
        if range.compressed_size > largest || range.uncompressed_size > limit {
            return None;
        }
        let mut bytes = vec![0; range.compressed_size as usize];
        file.read_exact_at(&mut bytes, range.offset).ok()?;
        let stored = CompressedData {
            format: range.format,
            data: &bytes,
            uncompressed_size: range.uncompressed_size,
        };
        Some(match stored.decompress().ok()? {
            Cow::Owned(decompressed) => decompressed,
            Cow::Borrowed(_) => bytes,
        })
    }

    /// The pointer at an ELF address. A linker may leave it zero, for a relocation to fill in.
    pub(super) fn pointer(&self, file: &File, address: u64) -> Option<u64> {
        match number_at(file, self.offset(address)?, self.word_size())? {
            0 => self.relocation(file, address)?.1,
            pointer => Some(pointer),
        }
    }

    /// The symbol's index and the addend of the dynamic relocation for an ELF address.
    pub(super) fn relocation(&self, file: &File, address: u64) -> Option<(u64, Option<u64>)> {
        let names = [".rela.plt", ".rel.plt", ".rela.dyn", ".rel.dyn", ".rela"];
        names.iter().find_map(|name| {
            let (table, mut found) = (self.section(name.as_bytes())?.offsets.clone(), None);
            if self.is_64_bit {
                for_each(file, table, |entry: &elf::Rela64<LE>| {
                    if entry.r_offset.get(LE) == address {
                        let addend = entry.r_addend.get(LE) as u64;
                        found = Some((entry.r_sym(LE, false).into(), Some(addend)));
                    }
                });
            } else {
                for_each(file, table, |entry: &elf::Rel32<LE>| {
                    if u64::from(entry.r_offset.get(LE)) == address {
                        found = Some((entry.r_sym(LE).into(), None));
                    }
                });
            }
            found
        })
    }

    /// The ELF address of a file offset.
    pub fn address(&self, offset: u64) -> Option<u64> {
        self.segments.iter().find_map(|segment| {
            let distance = offset.checked_sub(segment.offset)?;
            (distance < segment.size).then(|| segment.address.wrapping_add(distance))
        })
    }

    /// The file offset of an ELF address.
    pub fn offset(&self, address: u64) -> Option<u64> {
        self.rest_of_segment(address).map(|rest| rest.start)
    }

    /// The file offsets from an ELF address to the end of its segment.
    pub(super) fn rest_of_segment(&self, address: u64) -> Option<Range<u64>> {
        let segment = self
            .segments
            .iter()
            .find(|segment| address.wrapping_sub(segment.address) < segment.size)?;
        let end = segment.offset.checked_add(segment.size)?;
        Some(segment.offset + (address - segment.address)..end)
    }

    fn parse_as<'a, Header: FileHeader<Endian = LE>>(data: impl ReadRef<'a>) -> Option<Self> {
        let header = Header::parse(data)
            .ok()
            .filter(|header| header.is_little_endian())?;
        let range = |(offset, size): (u64, u64)| offset..offset.saturating_add(size);
        let mut parsed = Self {
            is_64_bit: header.is_class_64(),
            machine: header.e_machine(LE),
            entry: header.e_entry(LE).into(),
            ..Self::default()
        };
        header
            .phnum(LE, data)
            .ok()
            .filter(|&count| count <= MAX_SEGMENTS)?;
        for segment in header.program_headers(LE, data).ok()? {
            let (address, (offset, size)) = (segment.p_vaddr(LE).into(), segment.file_range(LE));
            match segment.p_type(LE) {
                elf::PT_LOAD => parsed.segments.push(Segment {
                    address,
                    offset,
                    size,
                    is_code: segment.p_flags(LE) & elf::PF_X != 0,
                }),
                elf::PT_GNU_EH_FRAME => {
                    parsed.eh_frame_hdr = Some((address, range((offset, size))))
                }
                elf::PT_NOTE if parsed.build_id.is_empty() && size <= MAX_NOTE_BYTES => {
                    let notes = segment.notes(LE, data).ok().flatten().into_iter().flatten();
                    parsed.build_id = build_id(notes).unwrap_or_default().into();
                }
                _ => {}
            }
        }
        // A program runs without section headers, so damaged ones only cost its symbols.
        let count = header
            .shnum(LE, data)
            .ok()
            .filter(|&count| count <= MAX_SECTIONS);
        let sections = count
            .and_then(|_| header.section_headers(LE, data).ok())
            .unwrap_or_default();
        let names = header
            .shstrndx(LE, data)
            .ok()
            .and_then(|index| sections.get(index as usize));
        let names = names
            .filter(|names| names.sh_size(LE).into() < 1 << 24)
            .and_then(|names| names.data(LE, data).ok());
        for section in sections {
            let name = names
                .and_then(|names| names.get(section.sh_name(LE) as usize..))
                .unwrap_or_default();
            parsed.sections.push(Section {
                name: crate::record::Cursor(&name[..name.len().min(64)])
                    .text()
                    .into(),
                addresses: range((section.sh_addr(LE).into(), section.sh_size(LE).into())),
                offsets: range(section.file_range(LE).unwrap_or_default()),
                is_code: section.sh_flags(LE).into() & u64::from(elf::SHF_EXECINSTR) != 0,
            });
            let kind = section.sh_type(LE);
            if let (elf::SHT_SYMTAB | elf::SHT_DYNSYM, Some(entries), Some(strings)) = (
                kind,
                section.file_range(LE),
                sections.get(section.sh_link(LE) as usize),
            ) && parsed.symbol_tables.len() < 2
            {
                let (strings_offset, is_complete) =
                    (strings.sh_offset(LE).into(), kind == elf::SHT_SYMTAB);
                parsed.symbol_tables.push(SymbolTable {
                    entries: range(entries),
                    strings_offset,
                    is_complete,
                });
            }
        }
        parsed.is_go = [&b".go.buildinfo"[..], b".gopclntab"]
            .iter()
            .any(|name| parsed.section(name).is_some());
        Some(parsed)
    }
}

/// The build ID among `notes`.
pub fn build_id<'a, Header: FileHeader<Endian = LE>>(
    notes: impl Iterator<Item = object::Result<object::read::elf::Note<'a, Header>>>,
) -> Option<&'a [u8]> {
    let mut notes = notes.map_while(Result::ok);
    let note = notes
        .find(|note| note.name() == elf::ELF_NOTE_GNU && note.n_type(LE) == elf::NT_GNU_BUILD_ID)?;
    Some(note.desc())
}

/// The number of `size` bytes at `offset`.
pub fn number_at(file: &File, offset: u64, size: u64) -> Option<u64> {
    let mut bytes = [0; 8];
    file.read_exact_at(&mut bytes[..size as usize], offset)
        .ok()?;
    Some(u64::from_le_bytes(bytes))
}

/// The text from `offset` to the next NUL, unless it is empty.
pub fn text_at(file: &File, offset: u64) -> Option<Vec<u8>> {
    let mut buffer = [0; MAX_NAME];
    file.read_at(&mut buffer, offset).ok()?;
    Some(crate::record::Cursor(&buffer).text().to_vec()).filter(|text| !text.is_empty())
}

/// Visits a table in the file, a piece at a time, up to its end or to the file's.
pub fn for_each<Entry: object::Pod>(file: &File, range: Range<u64>, mut visit: impl FnMut(&Entry)) {
    /// A sparse file can claim a table of any size at no cost to its maker.
    const MAX_ENTRIES: u64 = 1 << 24;
    const PIECE: u64 = 2048;
    let size = size_of::<Entry>();
    let count = (range.end.saturating_sub(range.start) / size as u64).min(MAX_ENTRIES);
    let mut words = vec![0u64; PIECE as usize * size / 8];
    for first in (0..count).step_by(PIECE as usize) {
        let bytes =
            &mut bytemuck::cast_slice_mut(&mut words)[..PIECE.min(count - first) as usize * size];
        if file
            .read_exact_at(bytes, range.start + first * size as u64)
            .is_err()
        {
            return;
        }
        object::pod::slice_from_all_bytes(bytes)
            .unwrap_or_default()
            .iter()
            .for_each(&mut visit);
    }
}
