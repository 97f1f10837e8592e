//! The files of a recording, which may be of another machine or from before an upgrade.

use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::{FileKey, Found, own_vdso};
use crate::image::{Root, hex, same_build};

/// The first candidate that is the recorded file, or why there is none. `root` is that of `symfs`.
pub fn find_recorded(
    key: &FileKey,
    build_id: &[u8],
    symfs: Option<&Path>,
    root: &Root,
) -> Result<Found, &'static str> {
    let mut problem = "not found";
    if !key.has_image() {
        return Err(problem);
    }
    let path = key.as_path();
    let mut places =
        Vec::from_iter(symfs.map(|at| at.join(path.strip_prefix("/").unwrap_or(path))));
    // With `symfs` the recording is from elsewhere, so only a build ID vouches for a file of this machine.
    if key.is_file() && (symfs.is_none() || !build_id.is_empty()) {
        places.push(path.into());
    }
    places.extend(in_perf_cache(key, build_id));
    let vdso = std::iter::once_with(|| (key.is_vdso() && !build_id.is_empty()).then(own_vdso)?);
    let files = places.iter().map(|place| Root::default().open(place));
    for file in files.chain(vdso).flatten() {
        let found = Found::new(file, root.clone());
        let actual = found.elf.as_ref().map_or(&[][..], |elf| &elf.build_id);
        if !key.fits(&found) || !build_id.is_empty() && !same_build(actual, build_id) {
            problem = "another build";
        } else if build_id.is_empty() && symfs.is_none() && !is_same_inode(key, &found) {
            problem = "another inode, and no build ID to check";
        } else {
            return Ok(found);
        }
    }
    Err(problem)
}

fn is_same_inode(key: &FileKey, found: &Found) -> bool {
    let inode = found.file.metadata().map(|file| file.ino());
    // A linker deletes its output first, and often gets the same inode again.
    let generation = crate::sys::inode_generation(found.file.as_fd());
    let is_reused = key.generation != 0 && generation.is_ok_and(|now| now != key.generation);
    key.inode == 0 || inode.is_ok_and(|inode| key.has_inode(inode)) && !is_reused
}

/// Where `perf record` and `perf archive` leave a copy of the file with `build_id`.
fn in_perf_cache(key: &FileKey, build_id: &[u8]) -> Vec<PathBuf> {
    let cache = std::env::var_os("PERF_BUILDID_DIR")
        .map(PathBuf::from)
        .or_else(|| Some(std::env::home_dir()?.join(".debug")));
    let id = hex(build_id);
    let (Some(cache), Some((head, tail))) = (cache, id.split_at_checked(2)) else {
        return Vec::new();
    };
    let entry = cache.join(".build-id").join(head).join(tail);
    // In an old cache, the entry is the file and not a folder.
    vec![
        entry.join(if key.is_vdso() { "vdso" } else { "elf" }),
        entry,
    ]
}
