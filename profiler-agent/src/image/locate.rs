//! Finds the file behind a mapping, and never another.

mod live;
mod recorded;

use std::ffi::OsStr;
use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use foldhash::HashMap;
use rustix::fs::{MemfdFlags, memfd_create};

pub use live::STAMP_LAG;
pub(super) use live::{Version, find_live};
pub(super) use recorded::find_recorded;

use super::{Elf, Root};
use crate::record::Mmap;

const VDSO: &[u8] = b"[vdso]";
/// perf's name for the vDSO of a 32-bit process, which the kernel calls `[vdso]` too.
const VDSO_32: &[u8] = b"[vdso32]";

/// Where the profiled programs ran.
#[derive(Debug)]
pub enum Source {
    /// Here, just now.
    Live,
    /// Perhaps elsewhere, or before an upgrade.
    Recording {
        /// The folder that stands for the recorded machine's root.
        symfs: Option<PathBuf>,
        /// A copy of the recorded kernel's code, in the format of `/proc/kcore`.
        kcore: Option<PathBuf>,
        /// The build ID of each path, where the recording has it.
        build_ids: HashMap<Box<[u8]>, Box<[u8]>>,
    },
}

/// What a mapping says about its file.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct FileKey {
    /// The path in the process's mount namespace, or a name such as `[vdso]`.
    pub path: Box<[u8]>,
    /// The major and minor number of its device, or zeros.
    pub device: (u32, u32),
    /// Its inode, or 0.
    pub inode: u64,
    /// What tells the files apart that have had this inode, or 0.
    pub generation: u32,
    /// Its build ID, or nothing.
    pub build_id: Box<[u8]>,
}

/// A thread that maps a file, and where.
#[derive(Clone, Debug)]
pub struct MappedAt {
    /// The thread.
    pub tid: u32,
    /// The mapping's addresses.
    pub range: Range<u64>,
}

/// A file that was looked for.
pub(super) struct Found {
    pub file: File,
    pub elf: Option<Elf>,
    /// The root that its path is under.
    pub root: Root,
}

impl Found {
    fn new(file: File, root: Root) -> Self {
        let elf = Elf::parse(&file);
        Self { file, elf, root }
    }
}

impl FileKey {
    /// The file of `mmap`.
    pub fn of(mmap: &Mmap<'_>) -> Self {
        let is_32_bit_vdso = mmap.path == VDSO && mmap.start <= u32::MAX.into();
        Self {
            path: if is_32_bit_vdso { VDSO_32 } else { mmap.path }.into(),
            device: mmap.device,
            inode: mmap.inode,
            generation: mmap.generation,
            build_id: mmap.build_id.into(),
        }
    }

    /// Whether this is a file, and not anonymous memory, which the kernel calls `//anon`.
    pub(super) fn is_file(&self) -> bool {
        self.path.starts_with(b"/") && !self.path.starts_with(b"//")
    }

    /// Whether there is an image behind it: a file or the vDSO.
    pub fn has_image(&self) -> bool {
        self.is_file() || self.is_vdso()
    }

    /// The path as a user knows it.
    pub(super) fn clean_path(&self) -> &[u8] {
        match &*self.path {
            VDSO_32 => VDSO,
            path => without_deleted(path),
        }
    }

    /// Whether it is memory with a name, which no path leads to.
    pub fn is_memfd(&self) -> bool {
        self.path.starts_with(b"/memfd:")
    }

    fn is_vdso(&self) -> bool {
        matches!(&*self.path, VDSO | VDSO_32)
    }

    /// False for the vDSO of the other word size.
    fn fits(&self, found: &Found) -> bool {
        let is_64_bit = found.elf.as_ref().map(|elf| elf.is_64_bit);
        !self.is_vdso() || is_64_bit == Some(*self.path == *VDSO)
    }

    fn as_path(&self) -> &Path {
        Path::new(OsStr::from_bytes(self.clean_path()))
    }

    /// An overlay may change the upper bits.
    fn has_inode(&self, inode: u64) -> bool {
        inode as u32 == self.inode as u32
    }
}

impl Source {
    /// The build ID that the file must have, or nothing.
    pub(super) fn expected_build_id<'a>(&'a self, key: &'a FileKey) -> &'a [u8] {
        match self {
            // A 32-bit recorder knows one vDSO only.
            Self::Recording { build_ids, .. } if key.build_id.is_empty() => build_ids
                .get(&key.path)
                .or_else(|| build_ids.get(VDSO).filter(|_| key.is_vdso()))
                .map_or(&[], |id| id),
            _ => &key.build_id,
        }
    }
}

/// Drops the kernel's note that a file was unlinked.
fn without_deleted(path: &[u8]) -> &[u8] {
    path.strip_suffix(b" (deleted)").unwrap_or(path)
}

/// A copy of the agent's vDSO, which is the same in every 64-bit process.
fn own_vdso() -> Option<File> {
    let maps = std::fs::read("/proc/self/maps").ok()?;
    let vdso = crate::record::mappings(&maps).find(|mapping| mapping.path == VDSO)?;
    copy_vdso("self", vdso.start..vdso.start + vdso.len)
}

fn copy_vdso(task: impl std::fmt::Display, range: Range<u64>) -> Option<File> {
    const MAX_BYTES: u64 = 1 << 20;
    let mut bytes = vec![0; (range.end - range.start).min(MAX_BYTES) as usize];
    File::open(format!("/proc/{task}/mem"))
        .ok()?
        .read_exact_at(&mut bytes, range.start)
        .ok()?;
    let mut copy = File::from(memfd_create("vdso", MemfdFlags::CLOEXEC).ok()?);
    copy.write_all(&bytes).ok().map(|()| copy)
}
