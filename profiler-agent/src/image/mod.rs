//! Files of code: finding them, reading them, and naming the functions in them.
//!
//! Files are read with `pread` and never mapped, so one that is truncated meanwhile cannot kill the
//! agent, and their pages do not count as its memory.

mod debug;
pub mod debuginfod;
mod demangle;
mod dwarf;
mod elf;
mod frames;
mod go;
mod kallsyms;
mod kernel;
mod kernel_lookup;
mod listing;
mod locate;
mod lookup;
mod names;
mod plt;
mod registry;
mod root;
mod slots;
mod symbols;

use std::cell::{OnceCell, RefCell};
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;

pub use demangle::demangle;
pub use dwarf::SourceLine;
pub use elf::Elf;
pub use frames::{Bytes, Description, Frames, Section};
pub use go::{GoFunction, GoTable};
pub use kernel::Kernel;
pub use listing::Listed;
pub use locate::{FileKey, MappedAt, STAMP_LAG, Source};
pub use plt::SECTIONS as PLT_SECTIONS;
pub use registry::Images;
pub use root::Root;

use debug::DebugFile;
use names::Names;

/// What outputs say about a file of code.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Module {
    /// Its path as the process saw it, or a name in brackets.
    pub path: Arc<str>,
    /// Its build ID in hex, or nothing.
    pub build_id: Arc<str>,
    /// Whether this is the kernel.
    pub is_kernel: bool,
    /// The file offset from which its code is mapped, or 0 if that is not known.
    pub code_offset: u64,
}

impl Module {
    /// The last part of the path.
    pub fn file_name(&self) -> &str {
        self.path.rsplit('/').next().unwrap_or_default()
    }

    /// Its build ID as it is in the file.
    pub fn build_id_bytes(&self) -> Vec<u8> {
        let digits = self.build_id.as_bytes().as_chunks::<2>().0.iter();
        digits
            .filter_map(|pair| u8::from_str_radix(str::from_utf8(pair).ok()?, 16).ok())
            .collect()
    }

    /// What stands for a name where the code at `offset` has none.
    pub fn unnamed(&self, offset: u64) -> Arc<str> {
        format!("{}+{offset:#x}", self.file_name()).into()
    }

    /// The offset in `name`, if that only stands for a name.
    pub fn unnamed_offset(&self, name: &str) -> Option<u64> {
        let offset = name.strip_prefix(self.file_name())?.strip_prefix("+0x")?;
        u64::from_str_radix(offset, 16).ok()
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
    go: OnceCell<Option<GoTable>>,
    /// `None` until it has been looked for.
    debug: RefCell<Option<Option<Rc<DebugFile>>>>,
    names: RefCell<Names>,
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
            go: OnceCell::new(),
            debug: RefCell::default(),
            names: RefCell::default(),
        }
    }

    /// Finds the file of `module` by its build ID: at its path, or else through debuginfod. The image
    /// is in no registry, so its ID means nothing.
    pub fn reopen(module: &Module) -> Option<Self> {
        let (build_id, root) = (module.build_id_bytes(), Root::default());
        let at_path = root
            .open(Path::new(&*module.path))
            .filter(|_| !build_id.is_empty());
        let DebugFile { file, elf } = at_path
            .and_then(|file| DebugFile::of_build(file, &build_id))
            .or_else(|| debuginfod::fetch(&build_id, debuginfod::EXECUTABLE))?;
        Some(Self::new(
            u32::MAX,
            module.clone(),
            Some(file),
            Some(elf),
            root,
        ))
    }

    /// The root that its path is under.
    pub fn root(&self) -> &Root {
        &self.root
    }

    /// Its file, if that was found.
    pub fn file(&self) -> Option<&File> {
        self.file.as_ref()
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
        let debug_frame = || {
            let read = |elf: &Elf, file: &File| {
                elf.small_section_data(file, b".debug_frame", frames::MAX_WHOLE_BYTES)
            };
            read(elf, file).or_else(|| {
                self.debug_file()
                    .and_then(|debug| read(&debug.elf, &debug.file))
            })
        };
        Some(
            self.frames
                .get_or_init(|| Frames::read(file, elf, debug_frame)),
        )
    }

    /// Visits the functions with call frame information that start within `range`, and the one before them.
    pub fn visit_frames(&self, range: Range<u64>, visit: impl FnMut(&Description<'_>)) {
        if let (Some(file), Some(elf), Some(frames)) = (&self.file, &self.elf, self.frames()) {
            frames.visit(file, elf, range, visit);
        }
    }

    /// Its table of Go functions.
    pub fn go(&self) -> Option<&GoTable> {
        let (file, elf) = (self.file.as_ref()?, self.elf.as_ref()?);
        self.go.get_or_init(|| GoTable::find(file, elf)).as_ref()
    }

    /// The Go functions that start within `range`, and the one before them.
    pub fn go_functions(&self, range: Range<u64>) -> impl Iterator<Item = GoFunction> {
        let table = self
            .go()
            .filter(|table| range.start < table.text.end && table.text.start < range.end);
        let table = table.zip(self.file.as_ref());
        table
            .map(|(table, file)| table.functions(file, range))
            .into_iter()
            .flatten()
    }

    /// Waits for its debug file from debuginfod, and uses it if it comes.
    pub fn download_debug_file(&self) {
        let build_id = self.elf.as_ref().map_or(&[][..], |elf| &elf.build_id);
        if let Some(debug) = debuginfod::fetch(build_id, debuginfod::DEBUG_FILE) {
            self.debug.replace(Some(Some(Rc::new(debug))));
            self.names.take();
        }
    }

    /// Whether it or its debug file has a full symbol table.
    pub fn has_all_symbols(&self) -> bool {
        let has_table = |elf: &Elf| elf.full_symbol_table().is_some();
        self.elf.as_ref().is_some_and(has_table)
            || self.debug_file().is_some_and(|debug| has_table(&debug.elf))
    }

    /// Its separate debug file.
    fn debug_file(&self) -> Option<Rc<DebugFile>> {
        let (file, elf) = (self.file.as_ref()?, self.elf.as_ref()?);
        let find = || {
            let path = Path::new(&*self.module.path);
            DebugFile::by_build_id(&self.root, &elf.build_id)
                .or_else(|| DebugFile::by_link(&self.root, path, file, elf))
                .or_else(|| debuginfod::cached(&elf.build_id, debuginfod::DEBUG_FILE))
                .map(Rc::new)
        };
        self.debug.borrow_mut().get_or_insert_with(find).clone()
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
