//! Source lines and inlined functions, from DWARF. Its sections are read whole, so this is for a
//! finished profile.

use std::ffi::OsStr;
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use gimli::{DwarfSections, EndianSlice, LittleEndian, SectionId};

use super::debug::DebugFile;
use super::{Bytes, Elf, Image, debuginfod, demangle};
use crate::record::Cursor;
use crate::text::printable;

/// A longer chain of inlined calls is damage.
const MAX_INLINED: usize = 256;

/// A place in the source.
#[derive(Clone, Debug)]
pub struct SourceLine {
    /// The function that it is in.
    pub function: Option<Arc<str>>,
    /// Its file.
    pub file: Option<Arc<str>>,
    /// Its line, or 0.
    pub line: u32,
}

impl Image {
    /// Whether it or its debug file has DWARF.
    pub fn has_dwarf(&self) -> bool {
        self.elf.as_ref().is_some_and(Elf::has_dwarf)
            || self.debug_file().is_some_and(|debug| debug.elf.has_dwarf())
    }

    /// The places of the code at each of `offsets`, from the innermost inlined function to the one
    /// that was called. `None` if there is no DWARF.
    pub fn source_lines(&self, offsets: &[u64]) -> Option<Vec<Vec<SourceLine>>> {
        let own = self.elf.as_ref()?;
        let debug = (!own.has_dwarf()).then(|| self.debug_file()).flatten();
        let (file, elf) = match &debug {
            Some(debug) => (&debug.file, &debug.elf),
            None => (self.file.as_ref()?, own),
        };
        let main = elf.has_dwarf().then(|| sections(file, elf))??;
        let shared = self.supplement(file, elf);
        let shared = shared.and_then(|shared| sections(&shared.file, &shared.elf));
        let dwarf = main.borrow_with_sup(shared.as_ref(), |bytes| {
            EndianSlice::new(bytes, LittleEndian)
        });
        let context = addr2line::Context::from_dwarf(dwarf).ok()?;
        let lines = |&offset| lines(&context, own.address(offset)?);
        Some(
            offsets
                .iter()
                .map(lines)
                .map(Option::unwrap_or_default)
                .collect(),
        )
    }

    /// The file into which `dwz` moved what several files share.
    fn supplement(&self, file: &File, elf: &Elf) -> Option<DebugFile> {
        let link = elf.section_data(file, b".gnu_debugaltlink")?;
        let path = Cursor(&link).text();
        let build_id = link.get(path.len() + 1..).filter(|id| !id.is_empty())?;
        let path = Path::new(&*self.module.path).with_file_name(OsStr::from_bytes(path));
        DebugFile::at(&self.root, &path, build_id)
            .or_else(|| DebugFile::by_build_id(&self.root, build_id))
            .or_else(|| debuginfod::fetch(build_id, debuginfod::DEBUG_FILE))
    }
}

fn sections(file: &File, elf: &Elf) -> Option<DwarfSections<Vec<u8>>> {
    DwarfSections::load(|id| {
        use SectionId::*;
        let is_unused = matches!(
            id,
            DebugLoc | DebugLocLists | DebugMacinfo | DebugMacro | DebugNames | DebugTypes
        );
        let bytes = (!is_unused).then(|| elf.section_data(file, id.name().as_bytes()));
        Ok::<_, ()>(bytes.flatten().unwrap_or_default())
    })
    .ok()
}

fn lines(context: &addr2line::Context<Bytes<'_>>, address: u64) -> Option<Vec<SourceLine>> {
    let mut frames = context.find_frames(address).skip_all_loads().ok()?;
    let mut lines = Vec::new();
    while let Some(frame) = frames.next().ok().filter(|_| lines.len() < MAX_INLINED)? {
        let place = frame.location.as_ref();
        lines.push(SourceLine {
            function: frame.function.map(|function| demangle(&function.name)),
            file: place.and_then(|place| Some(printable(place.file?.as_bytes()))),
            line: place.and_then(|place| place.line).unwrap_or(0),
        });
    }
    Some(lines)
}
