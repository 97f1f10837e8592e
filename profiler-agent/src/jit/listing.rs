//! Follows one untrusted file as it grows, is rewritten or is replaced.

use std::fs::{File, Metadata};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::Arc;
use std::time::SystemTime;

use foldhash::HashMap;

use super::format::Format;
use super::table::{Name, Table};
use crate::text::printable;

/// What lies beyond this is not read.
const MAX_FILE_BYTES: u64 = 1 << 30;
/// How much is read at a time. A longer line ends the file.
const PIECE_BYTES: usize = 256 << 10;
/// This much of what was read last tells a file that grew from one that was written anew.
const TAIL_BYTES: u64 = 256;
const MAX_CACHED_NAMES: usize = 4096;

/// What a file must be to count as that of a process.
#[derive(Clone, Copy, Debug)]
pub struct Trust {
    /// The user that may own it besides root, or `None` for any.
    pub owner: Option<u32>,
    /// One that was last written before this is an earlier process's.
    pub since: SystemTime,
}

#[derive(Debug)]
pub struct Listing {
    format: Format,
    file: Option<File>,
    /// Its device and inode.
    identity: (u64, u64),
    /// Its length and time when it was last read.
    version: Option<(u64, SystemTime)>,
    /// Where the next entry begins.
    position: u64,
    /// The last bytes that were taken, and where they begin.
    tail: (u64, Vec<u8>),
    pub table: Table,
    names: HashMap<Name, Arc<str>>,
}

impl Listing {
    pub fn new(format: Format) -> Self {
        Self {
            format,
            file: None,
            identity: (0, 0),
            version: None,
            position: 0,
            tail: (0, Vec::new()),
            table: Table::default(),
            names: HashMap::default(),
        }
    }

    /// Reads what is new. `file` is what its path leads to now; one that was unlinked is kept.
    pub fn update(&mut self, file: Option<File>, trust: Trust) -> Option<()> {
        if let Some(file) = file
            && let Ok(found) = file.metadata()
            && (found.dev(), found.ino()) != self.identity
            && is_owned(&found, trust)
        {
            *self = Self::new(self.format);
            (self.file, self.identity) = (Some(file), (found.dev(), found.ino()));
        }
        let now = self.file.as_ref()?.metadata().ok()?;
        let (len, modified) = (now.len(), now.modified().ok()?);
        if self.version.replace((len, modified)) == Some((len, modified)) {
            return None;
        }
        if self.bytes(self.tail.0, self.tail.1.len()).as_ref() != Some(&self.tail.1) {
            self.position = 0;
            self.table.clear();
            self.names.clear();
        }
        if modified >= trust.since {
            self.read_entries(len.min(MAX_FILE_BYTES));
        } else if self.format == Format::Map {
            // Python appends to what it finds.
            self.position = len;
        }
        let end = self.position.min(len);
        let start = end.saturating_sub(TAIL_BYTES);
        self.tail = (start, self.bytes(start, (end - start) as usize)?);
        Some(())
    }

    /// The function that holds `address`, and the offset in it.
    pub fn function(&mut self, address: u64) -> Option<(Arc<str>, u64)> {
        let (name, offset) = self.table.find(address)?;
        if let Some(text) = self.names.get(&name) {
            return Some((text.clone(), offset));
        }
        let position = name.position.into();
        let bytes = self.bytes(position, name.len.into());
        let text = printable(&bytes.filter(|bytes| Name::new(position, bytes) == name)?);
        if self.names.len() >= MAX_CACHED_NAMES {
            self.forget_names();
        }
        self.names.insert(name, text.clone());
        Some((text, offset))
    }

    pub fn forget_names(&mut self) {
        self.names = HashMap::default();
    }

    fn bytes(&self, position: u64, len: usize) -> Option<Vec<u8>> {
        let mut bytes = vec![0; len];
        let read = self.file.as_ref()?.read_exact_at(&mut bytes, position);
        read.ok().map(|()| bytes)
    }

    fn read_entries(&mut self, end: u64) -> Option<()> {
        while self.position < end {
            let start = self.position;
            let piece = self.bytes(start, PIECE_BYTES.min((end - start) as usize))?;
            while let Some(rest) = piece.get((self.position - start) as usize..)
                && let Some(len) = self.format.entry(rest, self.position, &mut self.table)
            {
                self.position += len;
            }
            (self.position != start).then_some(())?;
        }
        Some(())
    }
}

/// Anyone can create a file in `/tmp`, and so could put words in another user's profile.
fn is_owned(file: &Metadata, trust: Trust) -> bool {
    let uid = file.uid();
    let is_owned = uid == 0 || trust.owner.is_none_or(|owner| owner == uid);
    if !is_owned {
        static ONCE: std::sync::Once = std::sync::Once::new();
        ONCE.call_once(|| log::warn!("a file of JIT names is ignored, because user {uid} owns it"));
    }
    is_owned
}
