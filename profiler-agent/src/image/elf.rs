//! The headers of an ELF file: where its parts are.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use object::elf::{self, FileHeader32, FileHeader64};
use object::read::elf::{FileHeader, ProgramHeader, SectionHeader};
use object::{FileKind, LittleEndian as LE, Object, ObjectSection, ReadCache, ReadRef};
use profiler_ebpf::unwind::Arch;

/// Larger sections are not read whole.
const MAX_SECTION_BYTES: u64 = 1 << 30;

/// A `PT_LOAD` segment.
#[derive(Clone, Copy, Debug)]
struct Segment {
    address: u64,
    offset: u64,
    size: u64,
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

    /// The whole content of a section, decompressed.
    pub(super) fn section_data(&self, file: &File, name: &[u8]) -> Option<Vec<u8>> {
        self.section(name)
            .filter(|section| section.offsets.end - section.offsets.start <= MAX_SECTION_BYTES)?;
        let data = &ReadCache::new(file);
        let parsed = object::File::parse(data).ok()?;
        let stored = parsed.section_by_name_bytes(name)?.compressed_data().ok();
        Some(
            stored
                .filter(|stored| stored.uncompressed_size <= MAX_SECTION_BYTES)?
                .decompress()
                .ok()?
                .into_owned(),
        )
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
        for segment in header.program_headers(LE, data).ok()? {
            let (address, (offset, size)) = (segment.p_vaddr(LE).into(), segment.file_range(LE));
            match segment.p_type(LE) {
                elf::PT_LOAD => parsed.segments.push(Segment {
                    address,
                    offset,
                    size,
                }),
                elf::PT_GNU_EH_FRAME => {
                    parsed.eh_frame_hdr = Some((address, range((offset, size))))
                }
                elf::PT_NOTE if parsed.build_id.is_empty() => {
                    let notes = segment.notes(LE, data).ok().flatten().into_iter().flatten();
                    parsed.build_id = build_id(notes).unwrap_or_default().into();
                }
                _ => {}
            }
        }
        // A program runs without section headers, so damaged ones only cost its symbols.
        let sections = header.section_headers(LE, data).unwrap_or_default();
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
