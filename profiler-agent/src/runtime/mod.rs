//! Names the frames of language runtimes, and puts them among the native ones.
//!
//! eBPF does the walking: see [`profiler_ebpf::runtime`]. A new runtime is a module like [`python`]
//! that implements [`Runtime`], and a line in [`RUNTIMES`]. `docs/python.md` has the whole picture.

mod codes;
mod loops;
mod place;
mod processes;
mod python;
mod running;
mod source;
mod waiting;

use std::ops::Range;
use std::rc::{Rc, Weak};
use std::sync::Arc;

use foldhash::HashMap;
use profiler_ebpf::runtime::{self as shared, Frame, Kind, Piece, TEXTS};

pub use codes::{Code, Position};
pub use place::Place;
pub use processes::check_kernel;
pub use running::register_running;

use crate::image::{Image, Images};
use crate::process::Mapping;
use crate::record::{Sample, Start};
use crate::unwind::{End, Store, Unwound};
use codes::Codes;
use place::Native;
use processes::Registry;

const RUNTIMES: &[&dyn Runtime] = &[&python::Python];

/// The part of a runtime that runs in the agent.
trait Runtime {
    /// How the names of its usual files begin, after any `lib`.
    fn file_stem(&self) -> &'static str;

    /// The interpreter in `image`, if it has one. This is asked of every sampled file, so no is cheap.
    fn recognize(&self, image: &Image) -> Option<Interpreter>;

    /// Makes sense of what eBPF sent about a piece of code. `source` reads a file of the process.
    fn function(
        &self,
        facts: u64,
        texts: &[Vec<u8>; TEXTS],
        source: &mut dyn FnMut(&[u8]) -> Option<Vec<u8>>,
    ) -> Function;

    /// The line of a frame in that code, or 0.
    fn line(&self, facts: u64, texts: &[Vec<u8>; TEXTS], position: u32) -> u32;
}

/// A function of a runtime.
#[derive(Debug)]
pub struct Function {
    /// Its qualified name.
    pub name: Arc<str>,
    /// Its source file.
    pub file: Arc<str>,
    /// Whether it is the runtime's own device, which no stack shows.
    pub is_hidden: bool,
}

/// A runtime in a file of code.
#[derive(Debug)]
pub struct Interpreter {
    /// Its name and version.
    pub title: String,
    /// How its frames are read, or why they cannot be.
    pub support: Result<Support, &'static str>,
    /// The file offsets of the native function in which its frames run.
    loops: Vec<Range<u64>>,
}

/// What becomes the [`shared::Entry`] of a process.
#[derive(Clone, Copy, Debug)]
pub struct Support {
    kind: Kind,
    /// An ELF address.
    root: u64,
    layout: [u64; 7],
}

impl Interpreter {
    /// That of `image`, if it has one.
    pub fn of(image: &Image) -> Option<Self> {
        recognize(image).map(|(_, interpreter)| interpreter)
    }
}

type Recognized = (&'static dyn Runtime, Interpreter);

fn recognize(image: &Image) -> Option<Recognized> {
    RUNTIMES
        .iter()
        .find_map(|&runtime| Some((runtime, runtime.recognize(image)?)))
}

/// What became of a sample that was taken in an interpreter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// It has the runtime's frames.
    Named,
    /// It has only the innermost of them.
    Depth,
    /// It was taken before the agent had seen its process.
    NewProcess,
    /// The version or build is not one that can be read.
    Unsupported,
    /// eBPF reads no user memory.
    UnwoundByAgent,
    /// The runtime has no frames for the thread.
    NoThread,
    /// One of the runtime's structures could not be read.
    Unreadable,
    /// A name did not reach the agent.
    NameLost,
}

impl Outcome {
    /// Each, in order, with its label.
    pub const ALL: [(Self, &str); 8] = [
        (Self::Named, "named"),
        (Self::Depth, "depth"),
        (Self::NewProcess, "new_process"),
        (Self::Unsupported, "unsupported"),
        (Self::UnwoundByAgent, "unwound_by_agent"),
        (Self::NoThread, "no_thread"),
        (Self::Unreadable, "unreadable"),
        (Self::NameLost, "name_lost"),
    ];
}

/// The user half of a stack, leaf first, with the frames of a runtime in it.
pub struct Mixed {
    /// Those of both kinds.
    pub frames: Vec<Place<Position>>,
    /// Whether the runtime had more frames than are kept, so that the stack ends early.
    pub is_cut: bool,
}

/// An interpreter, and where a process has it.
struct Loaded<'a> {
    recognized: Rc<Recognized>,
    image: Rc<Image>,
    mapping: &'a Mapping,
}

/// The runtimes of the processes of one stream.
pub struct Runtimes {
    /// By image ID, which is reused.
    images: HashMap<u32, (Weak<Image>, Option<Rc<Recognized>>)>,
    registry: Registry,
    codes: Codes,
    /// The refusals that the log has told of.
    explained: Vec<(String, &'static str)>,
    /// The entry that the last sample lacked, if that is why it had no frames.
    missed: Option<shared::Entry>,
}

impl Runtimes {
    /// eBPF reads `store`.
    pub fn new(store: Store) -> Self {
        Self {
            images: HashMap::default(),
            registry: Registry::new(store.clone()),
            codes: Codes::new(store),
            explained: Vec::new(),
            missed: None,
        }
    }

    /// Takes a part of a name.
    pub fn add(&mut self, piece: &Piece) {
        self.codes.add(piece);
    }

    /// Mixes the runtime's frames of a live `sample` with those of `user`, or says why it has none.
    /// Returns `None` if it was not running the code of a runtime.
    pub fn mix(
        &mut self,
        sample: &Sample<'_>,
        user: &Unwound<'_>,
        images: &mut Images,
    ) -> Option<Result<Mixed, Outcome>> {
        self.missed = None;
        let (stack, tid) = (&sample.user_stack, sample.task.tid);
        let global_pid = stack.loaded.map(|(key, _)| (key >> 32) as u32);
        let on_stack = user.frames.iter().filter_map(|frame| frame.1);
        let found = self.find(on_stack, |mapping| Some(mapping.image(tid, images)));
        // The native stack may have ended early.
        let elsewhere = user.process.space.iter();
        let found = found.or_else(|| {
            stack.runtime?;
            self.find(elsewhere, Mapping::settled_image)
        });
        let Some(loaded) = found else {
            stack.runtime?;
            self.registry.remove(global_pid?);
            return None;
        };

        let (runtime, interpreter) = &*loaded.recognized;
        let entry = loaded.entry();
        let registered = entry.zip(global_pid).map(|(entry, global_pid)| {
            self.registry
                .insert(global_pid, &entry, stack.rest.is_some())
        });
        let natives = loaded.natives(user);
        let is_interpreting = natives.contains(&Native::Loop) || interpreter.loops.is_empty();
        let is_copied = stack
            .rest
            .is_some_and(|rest| matches!(rest.start, Start::Registers(..)));
        let refusal = match (interpreter.support, registered) {
            (Err(reason), _) | (_, Some(Err(reason))) => Some((Outcome::Unsupported, reason)),
            _ if is_copied => Some((Outcome::UnwoundByAgent, "the agent unwinds every stack")),
            _ => None,
        };
        if let Some((outcome, reason)) = refusal {
            self.explain(&interpreter.title, reason);
            return is_interpreting.then_some(Err(outcome));
        }

        let walked = stack
            .runtime
            .filter(|(header, _)| entry.is_some_and(|entry| entry.identity == header.identity));
        let Some((header, bytes)) = walked else {
            self.missed = entry.filter(|_| is_interpreting);
            return is_interpreting.then_some(Err(Outcome::NewProcess));
        };
        let is_cut = match bytemuck::checked::try_cast(header.end) {
            Ok(shared::End::Root) => false,
            Ok(shared::End::Depth) => true,
            _ => return is_interpreting.then_some(Err(Outcome::Unreadable)),
        };
        let frames = bytes.chunks_exact(size_of::<Frame>());
        let frames: Vec<Frame> = frames.map(bytemuck::pod_read_unaligned).collect();
        let is_whole = user.end == End::Root;
        let Some(places) = place::place(&natives, is_whole, &frames, is_cut) else {
            return place::has_running_loop(&natives).then_some(Err(Outcome::NoThread));
        };
        let mut source =
            |path: &[u8]| source::read(path, (sample, user.process), &loaded.image, images);
        let named = self.codes.name(places, *runtime, &mut source);
        Some(named.map(|frames| Mixed { frames, is_cut }))
    }

    /// If the last sample came too early for eBPF, reads the frames that its thread `tid` has now.
    pub fn walk_missed(&mut self, tid: u32) -> Option<(shared::Header, Vec<Frame>)> {
        waiting::walk(tid, &self.missed.take()?, &mut self.codes)
    }

    fn explain(&mut self, title: &str, reason: &'static str) {
        const MAX_EXPLAINED: usize = 16;
        let is_told = |told: &(String, _)| told.0 == title && told.1 == reason;
        if self.explained.len() < MAX_EXPLAINED && !self.explained.iter().any(is_told) {
            log::warn!("{title} shows only native frames: {reason}");
            self.explained.push((title.into(), reason));
        }
    }

    fn find<'a>(
        &mut self,
        mappings: impl Iterator<Item = &'a Mapping>,
        mut image: impl FnMut(&Mapping) -> Option<Rc<Image>>,
    ) -> Option<Loaded<'a>> {
        let mut last = None;
        let mut mappings =
            mappings.filter(|mapping| last.replace(mapping.start) != Some(mapping.start));
        mappings.find_map(|mapping| {
            let image = mapping.has_file().then(|| image(mapping))??;
            let (known, recognized) = self.images.entry(image.id).or_default();
            if known.as_ptr() != Rc::as_ptr(&image) {
                (*known, *recognized) = (Rc::downgrade(&image), recognize(&image).map(Rc::new));
            }
            Some(Loaded {
                recognized: recognized.clone()?,
                image,
                mapping,
            })
        })
    }
}

impl Loaded<'_> {
    fn entry(&self) -> Option<shared::Entry> {
        Some(processes::entry(
            &self.recognized.1.support.ok()?,
            self.bias()?,
        ))
    }

    /// What the process adds to ELF addresses. A mapping's first page may hold another segment's end.
    fn bias(&self) -> Option<u64> {
        let (elf, mapping) = (self.image.elf()?, self.mapping);
        let middle = mapping.start + (mapping.end - mapping.start) / 2;
        Some(middle.wrapping_sub(elf.address(mapping.offset_of(middle))?))
    }

    fn natives(&self, user: &Unwound<'_>) -> Vec<Native> {
        let loops = &self.recognized.1.loops;
        let kind = |&(address, mapping): &(u64, Option<&Mapping>)| match mapping {
            Some(mapping) if !mapping.has_file() => Native::Generated,
            Some(mapping)
                if (loops.iter()).any(|part| part.contains(&mapping.offset_of(address)))
                    && mapping.key() == self.mapping.key() =>
            {
                Native::Loop
            }
            _ => Native::Other,
        };
        user.frames.iter().map(kind).collect()
    }
}
