//! Finds the file behind a mapping.

use std::ffi::OsStr;
use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use foldhash::HashMap;
use rustix::fs::{MemfdFlags, memfd_create};

use super::Root;

pub const VDSO: &[u8] = b"[vdso]";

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

impl FileKey {
    /// Whether this is a file, and not anonymous memory, which the kernel calls `//anon`.
    pub(super) fn is_file(&self) -> bool {
        self.path.starts_with(b"/") && !self.path.starts_with(b"//")
    }

    /// Whether there is an image behind it: a file or the vDSO.
    pub fn has_image(&self) -> bool {
        self.is_file() || *self.path == *VDSO
    }

    /// The path without the kernel's note that the file was unlinked.
    pub(super) fn clean_path(&self) -> &[u8] {
        self.path.strip_suffix(b" (deleted)").unwrap_or(&self.path)
    }
}

impl Source {
    /// The build ID that the file must have, or nothing.
    pub(super) fn expected_build_id<'a>(&'a self, key: &'a FileKey) -> &'a [u8] {
        match self {
            Self::Recording { build_ids, .. } if key.build_id.is_empty() => {
                build_ids.get(&key.path).map_or(&[], |id| id)
            }
            _ => &key.build_id,
        }
    }

    /// The root under which the paths of a thread's mappings are.
    pub(super) fn root(&self, at: &MappedAt) -> Root {
        match self {
            Self::Live => Root::at(format!("/proc/{}/root", at.tid).as_ref()).unwrap_or_default(),
            Self::Recording { symfs, .. } => {
                symfs.as_deref().and_then(Root::at).unwrap_or_default()
            }
        }
    }

    pub(super) fn open(&self, key: &FileKey, at: &MappedAt) -> Option<File> {
        let path = Path::new(OsStr::from_bytes(&key.path));
        let under = |root: &Path| root.join(path.strip_prefix("/").unwrap_or(path));
        match self {
            // A 32-bit process has another vDSO, which lies below 4 GiB.
            Self::Live if &*key.path == VDSO => {
                own_vdso().filter(|_| at.range.start > u32::MAX.into())
            }
            Self::Live if key.is_file() => {
                let MappedAt {
                    tid,
                    range: Range { start, end },
                } = at;
                // The first survives an unlink, and the last an exit. An overlay may change the
                // device and the upper bits of the inode.
                let places = [
                    format!("/proc/{tid}/map_files/{start:x}-{end:x}").into(),
                    under(format!("/proc/{tid}/root").as_ref()),
                    path.into(),
                ];
                places
                    .iter()
                    .find_map(|place| open_regular(place, |inode| inode as u32 == key.inode as u32))
            }
            Self::Recording { symfs, .. } if &*key.path == VDSO => {
                let copy = symfs
                    .as_ref()
                    .and_then(|root| open_regular(&under(root), |_| true));
                copy.or_else(|| own_vdso().filter(|_| !self.expected_build_id(key).is_empty()))
            }
            Self::Recording { symfs, .. } if key.is_file() => {
                open_regular(&under(symfs.as_deref().unwrap_or("/".as_ref())), |_| true)
            }
            _ => None,
        }
    }
}

fn open_regular(path: &Path, is_right_inode: impl Fn(u64) -> bool) -> Option<File> {
    Root::default()
        .open(path)
        .filter(|file| file.metadata().is_ok_and(|file| is_right_inode(file.ino())))
}

/// A copy of the vDSO, which is the same in every 64-bit process.
fn own_vdso() -> Option<File> {
    let maps = std::fs::read("/proc/self/maps").ok()?;
    let vdso = crate::record::mappings(&maps).find(|mapping| mapping.path == VDSO)?;
    let mut bytes = vec![0; vdso.len as usize];
    File::open("/proc/self/mem")
        .ok()?
        .read_exact_at(&mut bytes, vdso.start)
        .ok()?;
    let mut copy = File::from(memfd_create("vdso", MemfdFlags::CLOEXEC).ok()?);
    copy.write_all(&bytes).ok().map(|()| copy)
}
