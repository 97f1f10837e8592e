//! The executable mappings of a process.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;

use super::Trampolines;
use crate::image::{FileKey, Image, Images, MappedAt};
use crate::record::Mmap;

/// More executable mappings than this are not followed. It is the default of `vm.max_map_count`.
const MAX_MAPPINGS: usize = 65_530;

/// A file that was not found is looked for again after at most this many frames in it.
const MAX_MISSES: u32 = 256;

/// A file, which is opened when code in it is first sampled.
#[derive(Debug)]
struct MappedFile {
    key: FileKey,
    image: RefCell<Option<Rc<Image>>>,
    /// How often it has been needed without being found.
    misses: Cell<u32>,
    /// What anonymous memory turned out to hold, and from which address.
    trampolines: OnceCell<Option<(u64, Trampolines)>>,
}

/// A range of addresses that maps part of a file.
#[derive(Clone, Debug)]
pub struct Mapping {
    /// The first address.
    pub start: u64,
    /// The address past the last.
    pub end: u64,
    /// The file offset that `start` maps.
    pub offset: u64,
    /// Since when these addresses have had this code. Unwind rules from before then are not for it.
    pub since: u64,
    file: Rc<MappedFile>,
}

impl Mapping {
    /// The mapped file, which is looked for through the thread `tid`. What one thread could not reach,
    /// perhaps because it was gone, is tried again less and less often.
    pub fn image(&self, tid: u32, images: &mut Images) -> Rc<Image> {
        let MappedFile {
            key, image, misses, ..
        } = &*self.file;
        let mut image = image.borrow_mut();
        image.take_if(|image| images.was_changed(image));
        if image.as_ref().is_some_and(|image| !image.is_readable()) {
            misses.set(misses.get().wrapping_add(1));
            image.take_if(|_| misses.get().is_power_of_two() || misses.get() % MAX_MISSES == 0);
        }
        let at = MappedAt {
            tid,
            range: self.start..self.end,
        };
        Rc::clone(image.get_or_insert_with(|| images.resolve(key, &at)))
    }

    /// The mapped file, once it has been found or the search has been all but given up. A program
    /// that was written just before it ran is often not there for its first sample.
    pub fn settled_image(&self) -> Option<Rc<Image>> {
        const PATIENCE: u32 = 4096;
        let image = self.file.image.borrow().clone();
        image.filter(|image| image.is_readable() || self.file.misses.get() >= PATIENCE)
    }

    /// What the kernel said of the file.
    pub fn key(&self) -> &FileKey {
        &self.file.key
    }

    /// Looks whether this anonymous memory of the live thread `tid` holds trampolines.
    pub fn look_for_trampolines(&self, tid: u32) {
        let read = || Some((self.start, Trampolines::read(tid, self.start..self.end)?));
        self.file.trampolines.get_or_init(read);
    }

    /// Those that were found.
    pub fn trampolines(&self) -> Option<Trampolines> {
        let (start, trampolines) = (*self.file.trampolines.get()?)?;
        (start == self.start).then_some(trampolines)
    }

    /// False for anonymous memory.
    pub fn has_file(&self) -> bool {
        self.file.key.has_image()
    }

    /// Whether a JIT may have put the code there: it is not that of an ELF file. `image` is its own.
    pub fn may_be_generated(&self, image: &Image) -> bool {
        image.elf().is_none()
            && (image.is_readable() || !self.has_file() || self.file.key.is_memfd())
    }

    /// Whether it is of a live process's file, and no record told of it.
    pub fn is_listed(&self) -> bool {
        self.since == 0 && self.has_file()
    }

    /// The file offset that `address` maps.
    pub fn offset_of(&self, address: u64) -> u64 {
        address.wrapping_sub(self.start).wrapping_add(self.offset)
    }
}

/// Mappings by their start. A forked child shares them until either process changes them.
#[derive(Clone, Debug, Default)]
pub struct AddressSpace(Rc<BTreeMap<u64, Mapping>>);

impl AddressSpace {
    /// The mapping that holds `address`.
    pub fn find(&self, address: u64) -> Option<&Mapping> {
        self.0
            .range(..=address)
            .next_back()
            .map(|(_, mapping)| mapping)
            .filter(|mapping| address < mapping.end)
    }

    /// The mappings, in ascending order.
    pub fn iter(&self) -> impl Iterator<Item = &Mapping> {
        self.0.values()
    }

    /// Whether nothing is mapped.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Looks at all anonymous memory of a live thread, if it has Python.
    pub fn look_for_trampolines(&self, tid: u32) {
        let is_python =
            |mapping: &Mapping| memchr::memmem::find(&mapping.file.key.path, b"python3");
        if self.iter().any(|mapping| is_python(mapping).is_some()) {
            let anonymous = self.iter().filter(|mapping| !mapping.has_file());
            anonymous.for_each(|mapping| mapping.look_for_trampolines(tid));
        }
    }

    pub(super) fn overlapping(&self, range: &Range<u64>) -> impl Iterator<Item = &Mapping> {
        let before_end = self.0.range(..range.end).rev().map(|(_, known)| known);
        before_end.take_while(|known| known.end > range.start)
    }

    /// Adds those parts of a mapping at which nothing is known to be.
    pub(super) fn insert_if_free(&mut self, mmap: &Mmap<'_>) {
        let end = mmap.start.saturating_add(mmap.len);
        let known: Vec<_> = self.overlapping(&(mmap.start..end)).cloned().collect();
        self.insert(mmap);
        known.into_iter().for_each(|known| {
            let since = known.since;
            self.place(known, since);
        });
    }

    /// Adds a mapping over whatever was there. Returns whether that replaced other code.
    pub(super) fn insert(&mut self, mmap: &Mmap<'_>) -> bool {
        let (start, end) = (mmap.start, mmap.start.saturating_add(mmap.len));
        if start == end {
            return false;
        }
        let key = FileKey::of(mmap);
        let new = Mapping {
            start,
            end,
            offset: mmap.offset,
            since: if key.has_image() { mmap.time } else { 0 },
            file: Rc::new(MappedFile {
                key,
                image: RefCell::default(),
                misses: Cell::new(0),
                trampolines: OnceCell::new(),
            }),
        };
        self.place(new, mmap.time)
    }

    fn place(&mut self, mut new: Mapping, time: u64) -> bool {
        let Mapping { start, end, .. } = new;
        let mappings = Rc::make_mut(&mut self.0);
        let mut replaced = false;
        while let Some(old) = mappings
            .range(..end)
            .next_back()
            .map(|(_, old)| old.clone())
            .filter(|old| old.end > start)
        {
            let is_file = old.file.key.inode != 0 || !old.file.key.build_id.is_empty();
            replaced |=
                old.file.key != new.file.key || is_file && old.offset_of(start) != new.offset;
            // A JIT keeps changing the protection of its pages, which makes them no different.
            let had_rules = old.has_file() || old.trampolines().is_some();
            new.since = new.since.max(if had_rules { time } else { old.since });
            mappings.remove(&old.start);
            if old.end > end {
                mappings.insert(
                    end,
                    Mapping {
                        start: end,
                        offset: old.offset_of(end),
                        ..old.clone()
                    },
                );
            }
            if old.start < start {
                mappings.insert(old.start, Mapping { end: start, ..old });
            }
        }
        if mappings.len() < MAX_MAPPINGS {
            mappings.insert(start, new);
        }
        replaced
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_address_has_its_latest_mapping() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut space, mut model) = (AddressSpace::default(), [None; 80]);
            for inode in 1..20 {
                let (start, len, offset) = (random.u64(..60), random.u64(..20), random.u64(..1000));
                let mmap = Mmap {
                    pid: None,
                    time: 0,
                    start,
                    len,
                    offset,
                    path: b"/a",
                    device: (0, 0),
                    inode,
                    generation: 0,
                    build_id: &[],
                };
                let (parent, parent_model) = (space.clone(), model);
                let covered = (start..start + len).any(|address| model[address as usize].is_some());
                assert_eq!(space.insert(&mmap), covered);
                (0..len)
                    .for_each(|step| model[(start + step) as usize] = Some((inode, offset + step)));
                for (space, model) in [(&space, model), (&parent, parent_model)] {
                    let found = (0..80).map(|address| {
                        space
                            .find(address)
                            .map(|map| (map.file.key.inode, map.offset_of(address)))
                    });
                    assert!(found.eq(model));
                }
            }
        }
    }
}
