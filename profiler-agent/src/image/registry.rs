//! The images that are in use, so that each file is opened and indexed once.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::SystemTime;

use foldhash::{HashMap, HashSet};

use super::locate::{Found, Version, find_live, find_recorded};
use super::root::Roots;
use super::{Elf, FileKey, Image, MappedAt, Module, Root, Source, hex};
use crate::record::TaskId;
use crate::text::printable;

/// An image that nothing maps is kept for this many sweeps, since the program may soon run again.
/// Not for longer: an open file keeps its file system from being unmounted.
const IDLE_SWEEPS: u8 = 2;

struct Slot {
    image: Rc<Image>,
    /// What a live file was when it was opened.
    version: Option<Version>,
    has_changed: Cell<bool>,
    idle_sweeps: u8,
}

/// All images.
pub struct Images {
    source: Source,
    /// The root of a recording.
    symfs: Root,
    roots: Roots,
    /// The processes whose root has been looked at since the last sweep.
    seen: HashSet<u32>,
    sample_time: Option<SystemTime>,
    slots: Vec<Option<Slot>>,
    free: Vec<u32>,
    by_key: HashMap<FileKey, u32>,
    unusable: BTreeMap<Arc<str>, &'static str>,
}

impl Images {
    /// Starts with none.
    pub fn new(source: Source) -> Self {
        let symfs = match &source {
            Source::Recording { symfs, .. } => symfs.as_deref().and_then(Root::at),
            Source::Live => None,
        };
        Self {
            source,
            symfs: symfs.unwrap_or_default(),
            roots: Roots::new(),
            seen: HashSet::default(),
            sample_time: None,
            slots: Vec::new(),
            free: Vec::new(),
            by_key: HashMap::default(),
            unusable: BTreeMap::new(),
        }
    }

    /// Says whose live sample it is for which files are about to be needed, and when it was taken.
    pub fn sampled(&mut self, task: TaskId, time: SystemTime) {
        self.sample_time = Some(time);
        // Even if its files are known: its container's next program may be gone before it is looked for.
        if self.seen.insert(task.pid) {
            self.roots.of(task.tid);
        }
    }

    /// Whether the processes are those of `/proc`.
    pub fn is_live(&self) -> bool {
        matches!(self.source, Source::Live)
    }

    /// The root under which the paths of a thread are, unless it is gone.
    pub fn root_of(&mut self, tid: u32) -> Option<Root> {
        match self.source {
            Source::Live => self.roots.of(tid),
            Source::Recording { .. } => Some(self.symfs.clone()),
        }
    }

    /// The image of a file that a thread maps.
    pub fn resolve(&mut self, key: &FileKey, at: &MappedAt) -> Rc<Image> {
        let known = self.by_key.get(key).and_then(|&id| self.get(id)).cloned();
        // A live file that one process could not reach may be there for another.
        let is_final = |image: &&Rc<Image>| match self.source {
            Source::Live => image.is_readable() && self.is_unchanged(image),
            Source::Recording { .. } => true,
        };
        if let Some(image) = known.as_ref().filter(is_final) {
            return Rc::clone(image);
        }
        let (found, version) = self.find(key, at).unzip();
        if let Some(image) = known.filter(|image| found.is_none() && !image.is_readable()) {
            return image;
        }

        let (file, elf, root) = found.map_or_else(Default::default, |found| {
            (Some(found.file), found.elf, found.root)
        });
        let expected = self.source.expected_build_id(key);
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
        let id = self.free.pop().unwrap_or_else(|| {
            self.slots.push(None);
            self.slots.len() as u32 - 1
        });
        let image = Rc::new(Image::new(id, module, file, elf, root));
        self.slots[id as usize] = Some(Slot {
            image: Rc::clone(&image),
            version: version.flatten(),
            has_changed: Cell::new(false),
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

    /// Whether all that has been read from `image` so far is of the file that was mapped. Files are
    /// read lazily and can be overwritten at any time, so this is to be asked after reading.
    pub fn is_unchanged(&self, image: &Image) -> bool {
        if let Some(slot) = self.slot(image.id)
            && let (Some(version), Some(file)) = (&slot.version, &image.file)
            && !version.holds_for(file)
        {
            slot.has_changed.set(true);
        }
        !self.was_changed(image)
    }

    /// Whether [`Self::is_unchanged`] has ever denied it. This costs no system call.
    pub fn was_changed(&self, image: &Image) -> bool {
        self.slot(image.id)
            .is_some_and(|slot| slot.has_changed.get())
    }

    /// The image with `id`, unless it has been swept.
    pub fn get(&self, id: u32) -> Option<&Rc<Image>> {
        Some(&self.slot(id)?.image)
    }

    /// Every image that has not been swept.
    pub fn iter(&self) -> impl Iterator<Item = &Rc<Image>> {
        self.slots.iter().flatten().map(|slot| &slot.image)
    }

    /// Closes the images that nothing has mapped for a while, and passes their IDs to `forget`.
    pub fn sweep(&mut self, mut forget: impl FnMut(u32)) {
        self.seen.clear();
        self.roots.sweep();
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

    fn slot(&self, id: u32) -> Option<&Slot> {
        self.slots.get(id as usize)?.as_ref()
    }

    fn find(&mut self, key: &FileKey, at: &MappedAt) -> Option<(Found, Option<Version>)> {
        let Source::Recording { symfs, .. } = &self.source else {
            let found = find_live(key, at, &mut self.roots)?;
            // A memfd that is not ELF is a JIT's, which writes to it all the time.
            let is_fixed = key.is_file() && (found.elf.is_some() || !key.is_memfd());
            let version = Version::of(&found.file).filter(|_| is_fixed);
            let is_too_new = version
                .zip(self.sample_time)
                .is_some_and(|(version, time)| version.may_be_newer_than(time));
            return (!is_too_new).then_some((found, version));
        };
        let build_id = self.source.expected_build_id(key);
        match find_recorded(key, build_id, symfs.as_deref(), &self.symfs) {
            Ok(found) => Some((found, None)),
            Err(problem) => {
                if key.is_file() && !key.is_memfd() {
                    self.unusable.insert(printable(key.clean_path()), problem);
                }
                None
            }
        }
    }
}
