//! The files of processes on this machine, which may have exited or moved on since their sample.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rustix::fs::{fstatfs, major, minor};

use super::{FileKey, Found, MappedAt, VDSO, copy_vdso, own_vdso, without_deleted};
use crate::image::root::{Root, Roots};

/// How far the time of a write can be behind the clock: two ticks at the lowest `CONFIG_HZ`.
pub const STAMP_LAG: Duration = Duration::from_millis(20);

const OVERLAYFS_SUPER_MAGIC: u32 = 0x794c_7630;
/// Those of btrfs and bcachefs, whose subvolumes have devices of their own.
const SUBVOLUME_MAGICS: [u32; 2] = [0x9123_683e, 0xca45_1a4e];

/// The file that `key` describes.
pub fn find_live(key: &FileKey, at: &MappedAt, roots: &mut Roots) -> Option<Found> {
    if key.is_vdso() {
        let copy = if *key.path == *VDSO {
            own_vdso()
        } else {
            copy_vdso(at.tid, at.range.clone())
        };
        return Some(Found::new(copy?, Root::default())).filter(|found| key.fits(found));
    }
    if !key.is_file() {
        return None;
    }
    let root = roots.of(at.tid);
    let under = |root: &Root| root.open(key.as_path()).filter(|file| is_same(key, file));
    let (tid, start, end) = (at.tid, at.range.start, at.range.end);
    // These survive an unlink. The first takes CAP_SYS_ADMIN, and a mapping that is still in one piece.
    let links = [
        format!("/proc/{tid}/map_files/{start:x}-{end:x}"),
        format!("/proc/{tid}/exe"),
    ];
    let file = links
        .iter()
        .find_map(|link| through_link(key, link))
        .or_else(|| under(root.as_ref()?))
        .or_else(|| under(&Root::default()));
    let (file, root) = match file {
        Some(file) => (file, root.unwrap_or_default()),
        None => roots.search(under)?,
    };
    Some(Found::new(file, root))
}

fn through_link(key: &FileKey, link: &str) -> Option<File> {
    let file = Root::default().open(link.as_ref())?;
    // A file that an overlay has copied up keeps the inode of the original, and most kernels record
    // that of the copy. Linux 6.8 to 6.15 record its path within the layer.
    let is_copied_up = || {
        let target = fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd()));
        file_system(&file) == Some(OVERLAYFS_SUPER_MAGIC)
            && target.is_ok_and(|target| {
                without_deleted(target.as_os_str().as_bytes()).ends_with(key.clean_path())
            })
    };
    (is_same(key, &file) || is_copied_up()).then_some(file)
}

fn is_same(key: &FileKey, file: &File) -> bool {
    let hides_device = |magic| magic == OVERLAYFS_SUPER_MAGIC || SUBVOLUME_MAGICS.contains(&magic);
    file.metadata().is_ok_and(|found| {
        key.has_inode(found.ino())
            && ((major(found.dev()), minor(found.dev())) == key.device
                || file_system(file).is_some_and(hides_device))
    })
}

fn file_system(file: &File) -> Option<u32> {
    Some(fstatfs(file).ok()?.f_type as u32)
}

/// What changes when a file is written.
#[derive(Clone, Copy, Debug)]
pub struct Version {
    len: u64,
    modified: SystemTime,
    /// Unlike `modified`, it cannot be set back. An unlink changes it too, so then it says nothing.
    changed: Option<SystemTime>,
}

impl Version {
    pub fn of(file: &File) -> Option<Self> {
        let file = file.metadata().ok()?;
        let changed = Duration::new(file.ctime().max(0) as u64, file.ctime_nsec() as u32);
        Some(Self {
            len: file.len(),
            modified: file.modified().ok()?,
            changed: UNIX_EPOCH
                .checked_add(changed)
                .filter(|_| file.nlink() != 0),
        })
    }

    /// Whether `file` still is as it was.
    pub fn holds_for(&self, file: &File) -> bool {
        Self::of(file).is_some_and(|now| {
            (now.len, now.modified) == (self.len, self.modified)
                && (now.changed.is_none() || now.changed == self.changed)
        })
    }

    /// Whether the file may have had other content at `time`: it was overwritten since, or it is a
    /// new file under an old inode. A time in the future is of another clock, and says nothing.
    pub fn may_be_newer_than(&self, time: SystemTime) -> bool {
        let written = self.changed.unwrap_or(self.modified);
        (time - STAMP_LAG..SystemTime::now() + STAMP_LAG).contains(&written)
    }
}
