//! Files of code: finding them, reading them, and naming the functions in them.
//!
//! Files are read with `pread` and never mapped, so one that is truncated meanwhile cannot kill the
//! agent, and their pages do not count as its memory.

mod demangle;
mod elf;
mod frames;
mod kernel;
mod locate;
mod registry;
mod root;
mod symbols;

use std::cell::{OnceCell, RefCell};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use foldhash::HashMap;

pub use demangle::demangle;
pub use elf::Elf;
pub use frames::{Bytes, Description, Frames, Section};
pub use kernel::Kernel;
pub use locate::{FileKey, MappedAt, Source};
pub use registry::Images;
pub use root::Root;

use symbols::Symbols;

/// What outputs say about a file of code.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Module {
    /// Its path as the process saw it, or a name in brackets.
    pub path: Arc<str>,
    /// Its build ID in hex, or nothing.
    pub build_id: Arc<str>,
    /// Whether this is the kernel.
    pub is_kernel: bool,
}

impl Module {
    /// The last part of the path.
    pub fn file_name(&self) -> &str {
        self.path.rsplit('/').next().unwrap_or_default()
    }
}

/// A function of an image.
#[derive(Clone, Debug)]
pub struct Function {
    /// Its demangled name, or `file+0xoffset` if it has no symbol.
    pub name: Arc<str>,
    /// The file offset of its first instruction, if that is known.
    pub start: Option<u64>,
}

/// A file of code, shared by all the processes that map it.
#[derive(Debug)]
pub struct Image {
    /// A small number that no other live image has.
    pub id: u32,
    /// Its description.
    pub module: Module,
    /// `None` if the file could not be found, or is not the one that was mapped.
    file: Option<File>,
    elf: Option<Elf>,
    /// The root that its path is under.
    root: Root,
    frames: OnceCell<Frames>,
    symbols: OnceCell<Symbols>,
    names: RefCell<HashMap<u64, Arc<str>>>,
}

impl Image {
    fn new(id: u32, module: Module, file: Option<File>, elf: Option<Elf>, root: Root) -> Self {
        Self {
            id,
            module,
            file,
            elf,
            root,
            frames: OnceCell::new(),
            symbols: OnceCell::new(),
            names: RefCell::default(),
        }
    }

    /// The root that its path is under.
    pub fn root(&self) -> &Root {
        &self.root
    }

    /// Whether its file was found.
    pub fn is_readable(&self) -> bool {
        self.file.is_some()
    }

    /// Copies the bytes at `offset`, and returns how many there were.
    pub fn read(&self, offset: u64, into: &mut [u8]) -> usize {
        self.file
            .as_ref()
            .and_then(|file| file.read_at(into, offset).ok())
            .unwrap_or(0)
    }

    /// Its headers, if it is an ELF file.
    pub fn elf(&self) -> Option<&Elf> {
        self.elf.as_ref()
    }

    /// The index of its call frame information.
    pub fn frames(&self) -> Option<&Frames> {
        let (file, elf) = (self.file.as_ref()?, self.elf.as_ref()?);
        Some(self.frames.get_or_init(|| Frames::read(file, elf)))
    }

    /// Visits the functions with call frame information that start within `range`, and the one before them.
    pub fn visit_frames(&self, range: std::ops::Range<u64>, visit: impl FnMut(&Description<'_>)) {
        if let (Some(file), Some(elf), Some(frames)) = (&self.file, &self.elf, self.frames()) {
            frames.visit(file, elf, range, visit);
        }
    }

    /// The function that holds the file `offset`.
    pub fn function(&self, offset: u64) -> Function {
        let unnamed = |offset| format!("{}+{offset:#x}", self.module.file_name()).into();
        let (Some(file), Some(elf)) = (&self.file, &self.elf) else {
            let is_file = self.module.path.starts_with('/');
            return Function {
                name: if is_file {
                    unnamed(offset)
                } else {
                    self.module.path.clone()
                },
                start: None,
            };
        };
        let symbols = self.symbols.get_or_init(|| Symbols::read(file, elf));
        let Some(start) = symbols.start(
            offset,
            self.frames().and_then(|frames| frames.start_before(offset)),
        ) else {
            return Function {
                name: unnamed(offset),
                start: None,
            };
        };
        let name = || {
            symbols
                .name(file, start)
                .map_or_else(|| unnamed(start), |name| demangle::demangle(&name))
        };
        Function {
            name: self
                .names
                .borrow_mut()
                .entry(start)
                .or_insert_with(name)
                .clone(),
            start: Some(start),
        }
    }
}

fn hex(bytes: &[u8]) -> Arc<str> {
    bytes
        .iter()
        .map(|byte| format!("{byte:02x}"))
        .collect::<String>()
        .into()
}

/// Whether a build ID is the `recorded` one, which older perf pads to 20 bytes with zeros.
fn same_build(actual: &[u8], recorded: &[u8]) -> bool {
    let actual = &actual[..actual.len().min(20)];
    !actual.is_empty()
        && recorded
            .strip_prefix(actual)
            .is_some_and(|padding| padding.iter().all(|&byte| byte == 0))
}
