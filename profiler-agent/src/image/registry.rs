//! The images that are in use, so that each file is opened and indexed once.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::rc::Rc;
use std::sync::Arc;

use foldhash::HashMap;

use super::elf::Elf;
use super::{FileKey, Image, MappedAt, Module, Source, hex, same_build};
use crate::text::printable;

/// An image that nothing maps is kept for this many sweeps, since the program may soon run again.
/// Not for longer: an open file keeps its file system from being unmounted.
const IDLE_SWEEPS: u8 = 2;

struct Slot {
    image: Rc<Image>,
    /// The size and modification time that the file had when it was opened.
    version: Option<(u64, i64, i64)>,
    idle_sweeps: u8,
}

/// All images.
pub struct Images {
    source: Source,
    slots: Vec<Option<Slot>>,
    free: Vec<u32>,
    by_key: HashMap<FileKey, u32>,
    unusable: BTreeMap<Arc<str>, &'static str>,
}

impl Images {
    /// Starts with none.
    pub fn new(source: Source) -> Self {
        Self {
            source,
            slots: Vec::new(),
            free: Vec::new(),
            by_key: HashMap::default(),
            unusable: BTreeMap::new(),
        }
    }

    /// The image of a file that a thread maps.
    pub fn resolve(&mut self, key: &FileKey, at: &MappedAt) -> Rc<Image> {
        let is_live = matches!(self.source, Source::Live);
        let known = self
            .by_key
            .get(key)
            .and_then(|&id| self.slots[id as usize].as_ref());
        // A file may have been overwritten in place, and a live one that one process could not
        // reach may be there for another.
        let is_current = |slot: &&Slot| {
            !is_live || slot.image.file.is_some() && version(&slot.image.file) == slot.version
        };
        if let Some(slot) = known.filter(is_current) {
            return Rc::clone(&slot.image);
        }
        let mut file = self.source.open(key, at);
        if let Some(slot) = known.filter(|slot| file.is_none() && slot.image.file.is_none()) {
            return Rc::clone(&slot.image);
        }

        let expected = self.source.expected_build_id(key);
        let mut elf = file.as_ref().and_then(Elf::parse);
        let mut problem = file.is_none().then_some("not found");
        if file.is_some()
            && !expected.is_empty()
            && !elf
                .as_ref()
                .is_some_and(|elf| same_build(&elf.build_id, expected))
        {
            (file, elf, problem) = (None, None, Some("another build"));
        }
        let module = Module {
            path: printable(if key.path.starts_with(b"//") {
                b"[anon]"
            } else {
                key.clean_path()
            }),
            build_id: hex(elf.as_ref().map_or(expected, |elf| &elf.build_id)),
            is_kernel: false,
            code_offset: elf.as_ref().map_or(0, Elf::code_offset),
        };
        if let Some(problem) = problem.filter(|_| !is_live && key.is_file()) {
            self.unusable.insert(module.path.clone(), problem);
        }

        let id = self.free.pop().unwrap_or_else(|| {
            self.slots.push(None);
            self.slots.len() as u32 - 1
        });
        let version = version(&file);
        let image = Rc::new(Image::new(id, module, file, elf, self.source.root(at)));
        self.slots[id as usize] = Some(Slot {
            image: Rc::clone(&image),
            version,
            idle_sweeps: 0,
        });
        self.by_key.insert(key.clone(), id);
        image
    }

    /// Takes a build ID that a recording gives after its header.
    pub fn expect_build(&mut self, path: &[u8], id: &[u8]) {
        if let Source::Recording { build_ids, .. } = &mut self.source {
            build_ids.insert(path.into(), id.into());
        }
    }

    /// The copy of the recorded kernel's code, if one was given.
    pub fn kcore(&self) -> Option<&std::path::Path> {
        match &self.source {
            Source::Recording { kcore, .. } => kcore.as_deref(),
            Source::Live => None,
        }
    }

    /// The image with `id`, unless it has been swept.
    pub fn get(&self, id: u32) -> Option<&Rc<Image>> {
        Some(&self.slots.get(id as usize)?.as_ref()?.image)
    }

    /// Every image that has not been swept.
    pub fn iter(&self) -> impl Iterator<Item = &Rc<Image>> {
        self.slots.iter().flatten().map(|slot| &slot.image)
    }

    /// Closes the images that nothing has mapped for a while, and passes their IDs to `forget`.
    pub fn sweep(&mut self, mut forget: impl FnMut(u32)) {
        for entry in &mut self.slots {
            let Some(slot) = entry else { continue };
            slot.idle_sweeps = if Rc::strong_count(&slot.image) == 1 {
                slot.idle_sweeps + 1
            } else {
                0
            };
            if slot.idle_sweeps > IDLE_SWEEPS {
                forget(slot.image.id);
                self.free.push(slot.image.id);
                *entry = None;
            }
        }
        self.by_key
            .retain(|_, id| self.slots[*id as usize].is_some());
    }

    /// The files of a recording that were needed and could not be used, each with the reason.
    pub fn unusable(&self) -> &BTreeMap<Arc<str>, &'static str> {
        &self.unusable
    }
}

fn version(file: &Option<File>) -> Option<(u64, i64, i64)> {
    let metadata = file.as_ref()?.metadata().ok()?;
    Some((metadata.len(), metadata.mtime(), metadata.mtime_nsec()))
}
