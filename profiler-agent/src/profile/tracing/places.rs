//! What call stacks need to know about an address.

use foldhash::HashMap;

use super::owners::Thread;
use crate::profile::namer::Namer;
use crate::trace::pt::is_kernel;

const MAX_CACHED: usize = 1 << 18;

/// An address in a function.
#[derive(Clone, Copy)]
pub struct Place {
    pub function: u32,
    /// The frame that stands for the whole function.
    pub leaf: u32,
    pub is_start: bool,
    /// Whether it is known where the function starts.
    pub is_bounded: bool,
}

/// The kernel's function at `address`, and whether it starts there.
pub fn kernel_function(address: u64, namer: &mut Namer) -> (u32, bool) {
    let [before, at] = [address.wrapping_sub(1), address].map(|address| {
        let frame = namer.kernel_frame(address);
        namer.profile.frames[frame as usize].function
    });
    (at, at != before)
}

/// Names the addresses of one thread.
pub struct Places<'a> {
    pub cache: &'a mut Cache,
    pub thread: &'a Thread,
    pub namer: &'a mut Namer,
}

/// It holds indexes of one profile.
#[derive(Default)]
pub struct Cache {
    /// By the thread's serial number and the address.
    places: HashMap<(u64, u64), Place>,
    /// The leaf frame of each function, and whether that is its start.
    leaves: HashMap<u32, (u32, bool)>,
}

impl Places<'_> {
    #[inline]
    pub fn at(&mut self, address: u64) -> Place {
        match self.cache.places.get(&(self.thread.serial, address)) {
            Some(place) => *place,
            None => self.learn(address),
        }
    }

    /// The frame at `address`, and its function.
    pub fn frame(&mut self, address: u64) -> (u32, u32) {
        let frame = match is_kernel(address) {
            true => self.namer.kernel_frame(address),
            false => {
                let mapping = self.thread.space.find(address);
                self.namer
                    .mapped_frame(self.thread.task.tid, address, mapping)
            }
        };
        (frame, self.namer.profile.frames[frame as usize].function)
    }

    /// Whether `address` is where the kernel starts a program.
    pub fn is_entry_point(&mut self, address: u64) -> bool {
        self.thread.space.find(address).is_some_and(|mapping| {
            let image = mapping.image(self.thread.task.tid, &mut self.namer.images);
            let entry = image
                .elf()
                .filter(|elf| elf.entry != 0)
                .and_then(|elf| elf.offset(elf.entry));
            entry == Some(mapping.offset_of(address))
        })
    }

    /// Whether two functions are one that the compiler has split, as into `f` and `f.cold`.
    pub fn are_parts(&self, functions: [u32; 2]) -> bool {
        let [first, second] = functions.map(|function| {
            let name = self.namer.profile.function(function).0;
            name.trim_end_matches(" [clone .cold]")
                .trim_end_matches(".cold")
        });
        first == second
    }

    fn learn(&mut self, address: u64) -> Place {
        let mapping = self.thread.space.find(address);
        let image = mapping.map(|mapping| {
            let image = mapping.image(self.thread.task.tid, &mut self.namer.images);
            (image, mapping.offset_of(address))
        });
        let named = match &image {
            Some((image, offset)) => self.namer.function(image.id, *offset),
            None => is_kernel(address).then(|| kernel_function(address, self.namer)),
        };
        let (function, is_start) = named.unwrap_or_else(|| (self.frame(address).1, false));
        let (leaf, is_bounded) = self
            .cache
            .leaves
            .get(&function)
            .copied()
            .unwrap_or_else(|| {
                let within = image
                    .and_then(|(image, offset)| offset.checked_sub(image.function(offset).start?));
                let start = address.wrapping_sub(within.unwrap_or(0));
                let start = Some(start)
                    .filter(|&start| mapping.is_some_and(|mapping| start >= mapping.start));
                (
                    self.frame(start.unwrap_or(address)).0,
                    within.is_some() || is_kernel(address),
                )
            });
        self.cache.leaves.insert(function, (leaf, is_bounded));
        if self.cache.places.len() == MAX_CACHED {
            self.cache.places.clear();
        }
        let place = Place {
            function,
            leaf,
            is_start,
            is_bounded,
        };
        self.cache
            .places
            .insert((self.thread.serial, address), place);
        place
    }
}
