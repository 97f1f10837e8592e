//! Finishes the stacks that eBPF could not, and loads the rules that they needed.
//!
//! The step itself is [`profiler_ebpf::unwind`], which eBPF runs too. `docs/stacks.md` has the
//! whole picture.

mod arm64;
pub(crate) mod cfi;
mod chunk;
mod go;
mod loader;
mod mappings;
mod reach;
mod store;

use std::cell::Cell;

use profiler_ebpf::annotation::MAX_USER_FRAMES;
pub use profiler_ebpf::unwind::End;
use profiler_ebpf::unwind::{Arch, Kind, Memory, Rule};

pub use store::Store;

use crate::image::Images;
use crate::process::{Mapping, Process, wall_time};
use crate::record::{Rest, Sample};
use loader::Loader;
use reach::Watched;

/// The causes of a truncated stack, with their labels.
pub const TRUNCATIONS: [(End, &str); 8] = [
    (End::Depth, "depth"),
    (End::NoRules, "no_rules"),
    (End::NoMapping, "no_mapping"),
    (End::BadFrame, "bad_frame"),
    (End::Unreadable, "unreadable"),
    (End::NoRoom, "no_room"),
    (End::Stale, "stale"),
    (End::Compat, "32_bit"),
];

/// The user half of a stack.
#[derive(Debug)]
pub struct Unwound<'a> {
    /// An address within the instruction of each frame, leaf first. Only the leaf can be unmapped.
    pub frames: Vec<(u64, Option<&'a Mapping>)>,
    /// Why there are no more.
    pub end: End,
    /// The process that they are of.
    pub process: &'a Process,
}

/// Unwinds the samples of one stream.
pub struct Unwinder {
    loader: Loader,
}

impl Unwinder {
    /// Keeps its rules in `store`, which eBPF may be reading.
    pub fn new(store: Store) -> Self {
        Self {
            loader: Loader::new(store),
        }
    }

    /// Checks the frames that `sample` has against the mappings of its `process`, and finds the rest.
    pub fn unwind<'a>(
        &mut self,
        sample: &Sample<'_>,
        process: &'a Process,
        images: &mut Images,
    ) -> Unwound<'a> {
        if let Some(time) = wall_time(sample) {
            images.sampled(sample.task, time);
        }
        let stack = &sample.user_stack;
        let mut unwound = Unwound {
            frames: Vec::with_capacity(stack.frames.len()),
            end: stack.end.unwrap_or(End::Root),
            process,
        };
        let mut verify = || {
            for address in crate::record::instructions(stack.frames) {
                let mapping = unwound.push(address, process)?;
                // The frame is right, since the step to it was. The step from it may not have been.
                if stack
                    .loaded
                    .is_some_and(|(_, as_of)| as_of < process.known_since.max(mapping.since))
                {
                    return Err(End::Stale);
                }
            }
            Ok(())
        };
        let mut pages_needed = None;
        match (verify(), stack.rest) {
            (Err(end), _) => unwound.end = end,
            (Ok(()), Some(rest)) if unwound.end == End::Compat => {
                unwound.walk_32_bit(&rest, process)
            }
            (Ok(()), Some(rest)) => {
                let copy = Watched {
                    copy: rest.copy,
                    missed: Cell::new(None),
                };
                let end = self.walk(&mut unwound, &rest, &copy, sample.task.tid, images);
                pages_needed = copy.pages_needed().filter(|_| end == End::Unreadable);
                unwound.end = if (unwound.end, end) == (End::NoRoom, End::Unreadable) {
                    End::NoRoom
                } else {
                    end
                };
            }
            (Ok(()), None) => {}
        }

        // A file without rules may be one that could not be opened before.
        let may_be_outdated = stack.rest.is_some()
            || matches!(unwound.end, End::Stale | End::NoMapping | End::NoRules);
        if let Some((key, _)) = stack.loaded.filter(|_| may_be_outdated) {
            let needed = unwound.frames.iter().filter_map(|(_, mapping)| *mapping);
            needed.clone().for_each(|mapping| {
                _ = mapping
                    .has_file()
                    .then(|| mapping.image(sample.task.tid, images))
            });
            // eBPF would follow frame pointers through those that no sample has been in yet.
            process.space.look_for_trampolines(sample.task.tid);
            self.loader.load_process(key, sample.time, process, needed);
            if let Some(pages) = pages_needed {
                self.loader.need_pages(key, pages);
            }
        }
        unwound
    }

    /// Says that the ID of an image is about to be reused.
    pub fn forget(&mut self, image: u32) {
        self.loader.forget(image);
    }

    fn walk<'a>(
        &mut self,
        unwound: &mut Unwound<'a>,
        rest: &Rest<'_>,
        copy: &Watched<'_>,
        tid: u32,
        images: &mut Images,
    ) -> End {
        let process = unwound.process;
        let (arch, mut cursor) = rest.start.cursor();
        loop {
            let stepped = unwound
                .push(cursor.instruction, process)
                .and_then(|mapping| {
                    let rule = self.rule(&arch, cursor.instruction, mapping, tid, images);
                    cursor.step(&arch, &rule, copy)
                });
            if let Err(end) = stepped {
                return end;
            }
        }
    }

    /// How to get from the frame at `address` to its caller.
    pub fn rule(
        &mut self,
        arch: &Arch,
        address: u64,
        mapping: &Mapping,
        tid: u32,
        images: &mut Images,
    ) -> Rule {
        if mapping.has_file() {
            let image = mapping.image(tid, images);
            self.loader
                .rule(arch, &image, mapping.offset_of(address), images)
        } else {
            if images.is_live() && arch.call_pushes {
                mapping.look_for_trampolines(tid);
            }
            mapping
                .trampolines()
                .map_or(Rule::of(Kind::FRAME_POINTER), |found| {
                    self.loader
                        .trampoline_rule(arch, found, address - mapping.start)
                })
        }
    }
}

impl<'a> Unwound<'a> {
    /// The leaf is certain. Any other address outside the code is not a frame.
    fn push(&mut self, address: u64, process: &'a Process) -> Result<&'a Mapping, End> {
        if self.frames.len() >= MAX_USER_FRAMES {
            return Err(End::Depth);
        }
        let mapping = process.space.find(address);
        if mapping.is_some() || self.frames.is_empty() {
            self.frames.push((address, mapping));
        }
        mapping.ok_or(End::NoMapping)
    }

    /// Follows i386 frame pointers through a copied stack, as the kernel does through a live one.
    fn walk_32_bit(&mut self, rest: &Rest<'_>, process: &'a Process) {
        let (arch, cursor) = rest.start.cursor();
        let (mut address, mut fp) = (
            cursor.instruction,
            cursor.registers[arch.fp as usize] as u32,
        );
        while self.push(address, process).is_ok()
            && arch.call_pushes
            && let Some(record) = rest.copy.read(fp.into())
        {
            let above = Some(record as u32).filter(|&next| next > fp);
            (address, fp) = ((record >> 32).wrapping_sub(1), above.unwrap_or(0));
        }
    }
}
