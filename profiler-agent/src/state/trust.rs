//! What other users could do to a path.

use std::fs::{self, File};
use std::io::{ErrorKind, Read};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rustix::fs::Mode;

/// As many as the kernel follows.
const MAX_LINKS: u32 = 40;
const MAX_SECRET_BYTES: u64 = 64 << 10;

/// Fails if anyone but root and this user could make the absolute `path` lead elsewhere. What does
/// not exist yet passes.
pub fn check_way_to(path: &Path) -> Result<()> {
    check(path, true, &mut 0)
}

fn check(path: &Path, is_end: bool, links: &mut u32) -> Result<()> {
    if let Some(parent) = path.parent() {
        check(parent, false, links)?;
    }
    // Without a trailing slash, which would follow a link.
    let path = path.components().as_path();
    let metadata = match fs::symlink_metadata(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        metadata => metadata?,
    };
    let (owner, shown) = (metadata.uid(), path.display());
    ensure!(
        owner == 0 || owner == rustix::process::geteuid().as_raw(),
        "{shown} belongs to user {owner}, who could swap what is in it"
    );
    if metadata.is_symlink() {
        *links += 1;
        ensure!(*links <= MAX_LINKS, "its symbolic links form a loop");
        return check(&path.with_file_name(fs::read_link(path)?), is_end, links);
    }
    let mode = Mode::from_raw_mode(metadata.mode());
    ensure!(
        is_end || mode.contains(Mode::SVTX) || !mode.intersects(Mode::WGRP | Mode::WOTH),
        "other users can write to {shown}, and so could swap what is in it"
    );
    Ok(())
}

/// Reads a file that holds a secret, unless every user could.
pub fn read_secret(path: &Path) -> Result<Vec<u8>> {
    let read = || {
        let real = path.canonicalize()?;
        let allows = |path: &Path, bit| {
            fs::metadata(path).is_ok_and(|file| Mode::from_raw_mode(file.mode()).contains(bit))
        };
        let mut folders = real.ancestors().skip(1);
        ensure!(real.is_file(), "it is not a file");
        ensure!(
            !(allows(&real, Mode::ROTH) && folders.all(|folder| allows(folder, Mode::XOTH))),
            "every user can read it; chmod 600 it"
        );
        let mut secret = Vec::new();
        let length = (File::open(&real)?.take(MAX_SECRET_BYTES + 1)).read_to_end(&mut secret)?;
        ensure!(length as u64 <= MAX_SECRET_BYTES, "it is over 64 KiB");
        Ok(secret)
    };
    read().with_context(|| format!("cannot use {}", path.display()))
}
