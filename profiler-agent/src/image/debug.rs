//! What was stripped from a file and kept elsewhere (GDB's manual, "Debugging Information in Separate
//! Files" and "Debugging information in a special section").

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{MemfdFlags, memfd_create};

use super::{Elf, Root, hex, same_build};
use crate::record::Cursor;

const DEBUG_ROOT: &str = "/usr/lib/debug";
/// A larger file is not read for its checksum.
const MAX_CHECKED_BYTES: u64 = 1 << 30;
/// MiniDebugInfo holds only a symbol table. It is cut at this size.
const MAX_MINI_BYTES: u64 = 64 << 20;

/// An ELF file with symbols or DWARF for the code of another.
#[derive(Debug)]
pub struct DebugFile {
    pub file: File,
    pub elf: Elf,
}

impl DebugFile {
    /// `file`, if it has this build ID.
    pub fn of_build(file: File, build_id: &[u8]) -> Option<Self> {
        let elf = Elf::parse(&file)?;
        (*elf.build_id == *build_id || same_build(&elf.build_id, build_id))
            .then_some(Self { file, elf })
    }

    /// The file at `path` under `root` or under the agent's own, if it has this build ID.
    pub fn at(root: &Root, path: &Path, build_id: &[u8]) -> Option<Self> {
        in_both(root, path).find_map(|file| Self::of_build(file, build_id))
    }

    /// The installed debug file for a build ID.
    pub fn by_build_id(root: &Root, build_id: &[u8]) -> Option<Self> {
        let text = hex(build_id);
        let (folder, name) = text.split_at_checked(2)?;
        let path = format!("{DEBUG_ROOT}/.build-id/{folder}/{name}.debug");
        Self::at(root, path.as_ref(), build_id)
    }

    /// The file that the `.gnu_debuglink` of the file at `path` names.
    pub fn by_link(root: &Root, path: &Path, file: &File, elf: &Elf) -> Option<Self> {
        let link = elf.section_data(file, b".gnu_debuglink")?;
        let name = Some(Cursor(&link).text()).filter(|name| !name.contains(&b'/'))?;
        let checksum = u32::from_le_bytes(*link.last_chunk()?);
        let folder = path.parent()?;
        let places: [PathBuf; 3] = [
            folder.into(),
            folder.join(".debug"),
            Path::new(DEBUG_ROOT).join(folder.strip_prefix("/").ok()?),
        ];
        let places = places.map(|place| place.join(OsStr::from_bytes(name)));
        let files = places.iter().flat_map(|place| in_both(root, place));
        files
            .filter_map(|file| Self::of_build(file, &elf.build_id))
            // A link may have the name of the stripped file itself.
            .filter(|debug| debug.elf.section(b".gnu_debuglink").is_none() || debug.elf.has_dwarf())
            .find(|debug| !elf.build_id.is_empty() || crc32(&debug.file) == Some(checksum))
    }

    /// The symbols in `.gnu_debugdata`, unpacked into a file in memory.
    pub fn mini(file: &File, elf: &Elf) -> Option<Self> {
        let packed = elf.section_data(file, b".gnu_debugdata")?;
        let mut file = File::from(memfd_create("symbols", MemfdFlags::CLOEXEC).ok()?);
        let unpacked = lzma_rust2::XzReader::new(&packed[..], false);
        io::copy(&mut unpacked.take(MAX_MINI_BYTES), &mut file).ok()?;
        let elf = Elf::parse(&file)?;
        Some(Self { file, elf })
    }
}

fn in_both<'a>(root: &Root, path: &'a Path) -> impl Iterator<Item = File> + use<'a> {
    let roots = [root.clone(), Root::default()].into_iter();
    roots.filter_map(|root| root.open(path))
}

fn crc32(mut file: &File) -> Option<u32> {
    let is_small = file.metadata().ok()?.len() <= MAX_CHECKED_BYTES;
    io::Seek::rewind(&mut file).ok().filter(|()| is_small)?;
    let mut reader = flate2::CrcReader::new(file.take(MAX_CHECKED_BYTES));
    io::copy(&mut reader, &mut io::sink()).ok()?;
    Some(reader.crc().sum())
}
