//! The headers of an ELF file: where its parts are.

use std::fs::File;
use std::ops::Range;

use object::elf::{self, FileHeader32, FileHeader64};
use object::read::elf::{FileHeader, ProgramHeader, SectionHeader};
use object::{FileKind, LittleEndian as LE, ReadCache, ReadRef};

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

/// All ranges are file offsets.
#[derive(Debug, Default)]
pub struct Elf {
    pub is_64_bit: bool,
    pub build_id: Box<[u8]>,
    pub symbol_tables: Vec<SymbolTable>,
    /// Each section's range of ELF addresses, by index.
    pub sections: Vec<Range<u64>>,
    /// The ELF address and the range of `.eh_frame_hdr`.
    pub eh_frame_hdr: Option<(u64, Range<u64>)>,
    segments: Vec<Segment>,
}

impl Elf {
    pub fn parse(file: &File) -> Option<Self> {
        let data = &ReadCache::new(file);
        match FileKind::parse(data).ok()? {
            FileKind::Elf32 => Self::parse_as::<FileHeader32<LE>>(data),
            FileKind::Elf64 => Self::parse_as::<FileHeader64<LE>>(data),
            _ => None,
        }
    }

    /// The file offset of an ELF address.
    pub fn offset(&self, address: u64) -> Option<u64> {
        let segment = self
            .segments
            .iter()
            .find(|segment| address.wrapping_sub(segment.address) < segment.size)?;
        segment.offset.checked_add(address - segment.address)
    }

    fn parse_as<'a, Header: FileHeader<Endian = LE>>(data: impl ReadRef<'a>) -> Option<Self> {
        let header = Header::parse(data)
            .ok()
            .filter(|header| header.is_little_endian())?;
        let range = |(offset, size): (u64, u64)| offset..offset.saturating_add(size);
        let mut parsed = Self {
            is_64_bit: header.is_class_64(),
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
        for section in sections {
            parsed.sections.push(range((
                section.sh_addr(LE).into(),
                section.sh_size(LE).into(),
            )));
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
