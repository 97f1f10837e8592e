//! Files that are written whole, and removed oldest first to stay under a size.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use prometheus::IntGauge;

use super::{Millis, layout};

/// A file takes whole blocks, and even an empty one takes an inode.
const BLOCK: u64 = 4096;
const UNFINISHED: &str = ".unfinished-";

/// Files that go together.
#[derive(Default)]
struct Item {
    paths: Vec<PathBuf>,
    bytes: u64,
    time: Millis,
}

pub struct Shelf {
    state_dir: PathBuf,
    /// In the order of writing.
    items: BTreeMap<u64, Item>,
    bytes: IntGauge,
}

fn on_disk(len: u64) -> u64 {
    len.max(1).next_multiple_of(BLOCK)
}

impl Shelf {
    /// Removes what a crash left unfinished in `folders`.
    pub fn new(state_dir: &Path, folders: &[&str], bytes: IntGauge) -> Self {
        for folder in folders.iter().map(|folder| state_dir.join(folder)) {
            let unfinished = |name: &str| name.starts_with(UNFINISHED).then(|| folder.join(name));
            for path in layout::list(&folder, unfinished).unwrap_or_default() {
                remove(&path);
            }
        }
        Self {
            state_dir: state_dir.to_owned(),
            items: BTreeMap::new(),
            bytes,
        }
    }

    /// Counts a file that is there as a part of the item `number`, which is of `time`.
    pub fn adopt(&mut self, number: u64, time: Millis, path: PathBuf) {
        let file = fs::symlink_metadata(self.state_dir.join(&path));
        let bytes = on_disk(file.map_or(0, |file| file.len()));
        let item = self.items.entry(number).or_default();
        item.paths.reserve_exact(1);
        item.paths.push(path);
        item.bytes += bytes;
        item.time = item.time.max(time);
        self.bytes.add(bytes as i64);
    }

    /// Removes old items until files of these `lengths` fit, and returns how many.
    pub fn make_room(&mut self, lengths: &[usize], limit: u64) -> Result<u64> {
        let needed = lengths.iter().map(|&len| on_disk(len as u64)).sum::<u64>();
        ensure!(
            needed <= limit,
            "it takes {needed} bytes, and the size limit is {limit}"
        );
        let mut removed = 0;
        while self.bytes.get() as u64 + needed > limit
            && let Some((&oldest, _)) = self.items.first_key_value()
        {
            self.remove(oldest);
            removed += 1;
        }
        Ok(removed)
    }

    /// Writes a file, which appears whole or not at all, even after a power cut.
    pub fn put(&mut self, number: u64, time: Millis, path: PathBuf, content: &[u8]) -> Result<()> {
        let full = self.state_dir.join(&path);
        let folder = full.parent().expect("it is in a folder");
        let write = || {
            (DirBuilder::new().recursive(true).mode(0o700)).create(folder)?;
            let mut file = (tempfile::Builder::new().prefix(UNFINISHED)).tempfile_in(folder)?;
            file.write_all(content)?;
            file.as_file().sync_data()?;
            Ok(file.persist(&full)?)
        };
        // The error itself would name the temporary file.
        write()
            .map_err(|error: std::io::Error| anyhow!(error.kind()))
            .with_context(|| format!("cannot write in {}", folder.display()))?;
        self.adopt(number, time, path);
        Ok(())
    }

    /// Removes the items from before `time`.
    pub fn expire(&mut self, time: Millis) {
        let old = self.items.iter().filter(|(_, item)| item.time < time);
        for number in old.map(|(&number, _)| number).collect::<Vec<_>>() {
            self.remove(number);
        }
    }

    /// Removes the oldest items beyond `count`.
    pub fn keep(&mut self, count: usize) {
        while self.items.len() > count
            && let Some((&oldest, _)) = self.items.first_key_value()
        {
            self.remove(oldest);
        }
    }

    pub fn remove(&mut self, number: u64) {
        if let Some(item) = self.items.remove(&number) {
            for path in item.paths.iter().rev() {
                remove(&self.state_dir.join(path));
            }
            self.bytes.sub(item.bytes as i64);
        }
    }
}

fn remove(path: &Path) {
    match fs::remove_file(path) {
        Err(error) if error.kind() != ErrorKind::NotFound => {
            log::warn!("cannot remove {}: {error}", path.display())
        }
        _ => {}
    }
}
