//! Names for the addresses of the kernel, its modules and its eBPF programs.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use foldhash::HashMap;
use object::LittleEndian as LE;
use object::elf::FileHeader64;
use object::read::elf::NoteIterator;

use super::kallsyms::{Added, Core, Lines, Loaded, loaded_modules};
use super::kernel_lookup::Lookup;
use super::{Module, Source, demangle::demangle, elf, hex, same_build};
use crate::record::Mmap;
use crate::text::printable;

/// What perf calls the kernel. In an mmap record, the name of a reference symbol follows.
const RECORDED_NAME: &[u8] = b"[kernel.kallsyms]";
const UNNAMED: &str = "[kernel]";

/// The profiled kernel.
pub struct Kernel {
    /// Its description.
    pub module: Module,
    /// The folder that holds `proc` and `sys`, if the profiled build is the one that is running here.
    root: Option<PathBuf>,
    recording: Option<Recording>,
    core: Option<Core>,
    modules: Option<Modules>,
    /// Takes the place of both where it can be had, which is found out at the first name.
    lookup: Option<Option<Lookup>>,
    /// The end and the name of each piece of code that was announced, by its start.
    announced: BTreeMap<u64, (u64, Arc<str>)>,
}

/// Where things were in a recording, which may be from another boot.
#[derive(Default)]
struct Recording {
    build_ids: HashMap<Box<[u8]>, Box<[u8]>>,
    /// A symbol and its address.
    reference: Option<(Box<[u8]>, u64)>,
    /// The end and the name of each module, and whether the one here is that build, by its start.
    modules: BTreeMap<u64, (u64, String, bool)>,
}

/// The code that had been added to the running kernel at one time.
struct Modules {
    loaded: Vec<Loaded>,
    functions: Added,
    /// The count of the kernel's device events then. No perf record tells of a module, but each
    /// load and unload is such an event, and the count is far cheaper to read than the list.
    events: Option<Vec<u8>>,
}

impl Kernel {
    /// Reads nothing but the build ID, until a name is needed.
    pub fn new(source: &Source) -> Self {
        Self::under("/".as_ref(), source)
    }

    fn under(root: &Path, source: &Source) -> Self {
        let running = build_id(&root.join("sys/kernel/notes"));
        let (build_id, recording) = match source {
            Source::Live => (&running[..], None),
            Source::Recording { build_ids, .. } => (
                build_ids.get(RECORDED_NAME).map_or(&[][..], |id| id),
                Some(Recording {
                    build_ids: build_ids.clone(),
                    ..Recording::default()
                }),
            ),
        };
        Self {
            module: Module {
                path: UNNAMED.into(),
                build_id: hex(build_id),
                is_kernel: true,
                code_offset: 0,
            },
            root: (recording.is_none() || same_build(&running, build_id)).then(|| root.into()),
            recording,
            core: None,
            modules: None,
            lookup: None,
            announced: BTreeMap::new(),
        }
    }

    /// Whether names can be had, which takes the same build and the right to see addresses.
    pub fn has_names(&mut self) -> bool {
        self.core().start != 0
    }

    /// Whether a name was asked for, and there are none.
    pub fn failed_to_name(&self) -> bool {
        self.core.as_ref().is_some_and(|core| core.start == 0)
    }

    /// Takes a build ID that a recording gives after its header.
    pub fn expect_build(&mut self, path: &[u8], id: &[u8]) {
        let Some(recording) = &mut self.recording else {
            return;
        };
        let is_new = recording.build_ids.insert(path.into(), id.into()).is_none();
        if is_new && path == RECORDED_NAME {
            let running = build_id("/sys/kernel/notes".as_ref());
            self.root = same_build(&running, id).then(|| "/".into());
            (self.module.build_id, self.core) = (hex(id), None);
        }
    }

    /// Takes a recording's mapping of the kernel or of a module.
    pub fn map(&mut self, mmap: &Mmap<'_>) {
        let Some(recording) = &mut self.recording else {
            return;
        };
        if let Some(symbol) = mmap.path.strip_prefix(RECORDED_NAME) {
            recording.reference = Some((symbol.into(), mmap.offset));
        } else if let Some(name) = module_name(mmap.path) {
            let notes = format!("sys/module/{name}/notes/.note.gnu.build-id");
            let is_same = |root: &PathBuf| {
                let recorded = recording.build_ids.get(mmap.path);
                recorded.is_none_or(|recorded| same_build(&build_id(&root.join(notes)), recorded))
            };
            let (end, is_same) = (
                mmap.start.saturating_add(mmap.len),
                self.root.as_ref().is_some_and(is_same),
            );
            recording.modules.insert(mmap.start, (end, name, is_same));
        }
    }

    /// Takes code that the kernel added, or removed if it has no `name`.
    pub fn set_symbol(&mut self, range: Range<u64>, name: Option<&[u8]>) {
        if let (Some(modules), None) = (&mut self.modules, &self.recording) {
            modules.functions.remove(&range);
        }
        match name {
            Some(name) => _ = (self.announced).insert(range.start, (range.end, demangle(name))),
            None => _ = self.announced.remove(&range.start),
        }
    }

    /// Whether `address` keeps its name unless [`Self::set_symbol`] is told otherwise. A module's
    /// does not, since another may be loaded in its place.
    pub fn is_settled(&mut self, address: u64) -> bool {
        self.recording.is_some()
            || self.announced(address).is_some()
            || !self.has_names()
            || self.core_name(address).is_some()
    }

    /// The name of the function at `address`, and the address's distance from `_stext`, which does
    /// not give away where the kernel is. In added code, it is the distance from the function's start.
    pub fn function(&mut self, address: u64) -> (Arc<str>, u64) {
        self.announced(address)
            .or_else(|| self.in_recorded_module(address))
            .or_else(|| self.in_core(address))
            .or_else(|| self.recording.is_none().then(|| self.in_added(address))?)
            .unwrap_or_else(|| (UNNAMED.into(), 0))
    }

    fn announced(&self, address: u64) -> Option<(Arc<str>, u64)> {
        let (start, (end, name)) = self.announced.range(..=address).next_back()?;
        (address < *end).then(|| (name.clone(), address - start))
    }

    fn in_core(&mut self, address: u64) -> Option<(Arc<str>, u64)> {
        let (image_start, start) = (self.core().image_start, self.core().start);
        let reference = self.recording.as_ref().and_then(|it| it.reference.as_ref());
        let slide = match reference {
            None => 0,
            // Kernels for arm64 may not list `_text`.
            Some((symbol, at)) if **symbol == *b"_text" && image_start != 0 => {
                image_start.wrapping_sub(*at)
            }
            Some((symbol, at)) if **symbol == *b"_stext" => start.wrapping_sub(*at),
            Some(_) => return None,
        };
        let address = address.wrapping_add(slide);
        Some((self.core_name(address)?, address - start))
    }

    fn in_added(&mut self, address: u64) -> Option<(Arc<str>, u64)> {
        if let Some(lookup) = self.lookup() {
            return lookup
                .symbol(address)
                .map(|symbol| (symbol.name, address - symbol.range.start));
        }
        let (name, start) = self.modules()?.functions.function(address)?;
        Some((demangle(name), address - start))
    }

    /// A module loads elsewhere in another boot, but its code keeps its order.
    fn in_recorded_module(&mut self, address: u64) -> Option<(Arc<str>, u64)> {
        let mut modules = self.recording.as_ref()?.modules.range(..=address);
        let (start, (_, name, is_same)) = modules.next_back().filter(|it| address < it.1.0)?;
        let (distance, name, is_same) = (address - start, name.clone(), *is_same);
        let mut named = || {
            let loaded = &self.modules()?.loaded;
            let here = loaded.iter().find(|here| *here.name == *name.as_bytes())?;
            let address = here.range.start.checked_add(distance)?;
            // Its size counts data too, and another module may lie within it.
            let is_between =
                |other: &Loaded| (here.range.start + 1..=address).contains(&other.range.start);
            (!loaded.iter().any(is_between)).then(|| self.in_added(address))?
        };
        let named = is_same.then(&mut named).flatten();
        Some(named.unwrap_or_else(|| (format!("[{name}]").into(), distance)))
    }

    fn core(&mut self) -> &mut Core {
        self.core
            .get_or_insert_with(|| Core::new(Lines::open(self.root.as_deref())))
    }

    fn lookup(&mut self) -> Option<&mut Lookup> {
        let is_running = self.has_names() && self.root.as_deref() == Some("/".as_ref());
        is_running.then(|| {
            self.lookup
                .get_or_insert_with(|| Lookup::load().ok())
                .as_mut()
        })?
    }

    /// The name of the function of the running kernel's own code at `address`.
    fn core_name(&mut self, address: u64) -> Option<Arc<str>> {
        let start = self.core().start;
        match self.lookup() {
            Some(lookup) => Some(
                lookup
                    .symbol(address)
                    .filter(|it| it.is_core && address >= start)?
                    .name,
            ),
            None => self.core().name(address).map(demangle),
        }
    }

    /// What is loaded now.
    fn modules(&mut self) -> Option<&Modules> {
        let root = self.has_names().then(|| self.root.clone())??;
        let events = std::fs::read(root.join("sys/kernel/uevent_seqnum")).ok();
        if (self.modules.as_ref()).is_none_or(|known| events.is_none() || known.events != events) {
            // A kernel that cannot load modules has no such file.
            let list = std::fs::read(root.join("proc/modules")).unwrap_or_default();
            let loaded = loaded_modules(&list);
            let functions = match self.modules.take() {
                Some(known) if known.loaded == loaded => known.functions,
                _ => {
                    let rest = self.core().take_rest();
                    Added::read(rest.unwrap_or_else(|| Lines::open(Some(&root))), &loaded)
                }
            };
            self.modules = Some(Modules {
                loaded,
                functions,
                events,
            });
        }
        self.modules.as_ref()
    }
}

/// perf calls a module by its file, or by its name in brackets.
fn module_name(path: &[u8]) -> Option<String> {
    let path = printable(path);
    let file = path.rsplit('/').next()?;
    let in_brackets = || file.strip_prefix('[')?.strip_suffix(']');
    let name = file.split_once(".ko").map(|(name, _)| name);
    Some(name.or_else(in_brackets)?.replace('-', "_"))
}

/// The build ID in a file of notes, or nothing.
fn build_id(path: &Path) -> Vec<u8> {
    let notes = std::fs::read(path).unwrap_or_default();
    let notes = NoteIterator::<FileHeader64<LE>>::new(LE, 4, &notes).ok();
    notes.and_then(elf::build_id).unwrap_or_default().to_vec()
}

#[cfg(test)]
mod tests {
    use super::*;

    const CORE: &str = "ffffffff81000000 T _stext\nffffffff81000000 T _text\nffffffff81000100 T schedule\n\
        ffffffff81000100 t __alias\nffffffff81000300 t idle\nffffffff81000900 T _etext\nffffffff82000000 D data\n";
    const FIRST: &str =
        "ffffffffc0000000 t probe\t[first]\nffffffffc0100000 t bpf_prog_0_old\t[bpf]\n";
    const FIRST_LOADED: &str = "first 16384 0 - Live 0xffffffffc0000000\n";

    fn boot(root: &Path, kallsyms: &str, modules: &str) {
        for (path, text) in [
            ("proc/kallsyms", kallsyms),
            ("proc/modules", modules),
            ("sys/kernel/uevent_seqnum", &modules.len().to_string()),
            (
                "sys/kernel/notes",
                "\x04\0\0\0\x04\0\0\0\x03\0\0\0GNU\0abcd",
            ),
        ] {
            std::fs::create_dir_all(root.join(path).parent().unwrap()).unwrap();
            std::fs::write(root.join(path), text).unwrap();
        }
    }

    #[track_caller]
    fn assert_names(kernel: &mut Kernel, names: &[(u32, &str)]) {
        for &(low, name) in names {
            let address = 0xffff_ffff_0000_0000 | u64::from(low);
            assert_eq!(&*kernel.function(address).0, name, "{address:x}");
        }
    }

    #[test]
    fn code_that_is_loaded_later_never_has_a_neighbour_s_name() {
        let root = tempfile::tempdir().unwrap();
        boot(root.path(), &[CORE, FIRST].concat(), FIRST_LOADED);
        let kernel = &mut Kernel::under(root.path(), &Source::Live);
        assert_eq!(
            kernel.function(0xffff_ffff_8100_0210),
            ("schedule".into(), 0x210)
        );
        assert_names(
            kernel,
            &[
                (0x8100_0900, UNNAMED),
                (0xc000_0010, "probe"),
                (0xc000_4000, UNNAMED),
            ],
        );

        let second = "ffffffffc0002000 t later\t[second]\n";
        let loaded = [FIRST_LOADED, "second 4096 0 - Live 0xffffffffc0002000\n"].concat();
        boot(root.path(), &[CORE, second, FIRST].concat(), &loaded);
        assert_names(
            kernel,
            &[(0xc000_2010, "later"), (0xc010_0010, "bpf_prog_0_old")],
        );

        let program = 0xffff_ffff_c010_0100..0xffff_ffff_c010_0200;
        kernel.set_symbol(program.clone(), Some(b"bpf_prog_1_new"));
        assert_names(
            kernel,
            &[(0xc010_0110, "bpf_prog_1_new"), (0xc010_0200, UNNAMED)],
        );
        kernel.set_symbol(program, None);
        assert_names(
            kernel,
            &[(0xc010_0110, UNNAMED), (0xc010_0010, "bpf_prog_0_old")],
        );
    }

    #[test]
    fn follows_the_kernel_and_its_modules_across_boots() {
        let root = tempfile::tempdir().unwrap();
        boot(root.path(), &[CORE, FIRST].concat(), FIRST_LOADED);
        let source = Source::Recording {
            symfs: None,
            kcore: None,
            build_ids: [(RECORDED_NAME.into(), b"abcd"[..].into())]
                .into_iter()
                .collect(),
        };
        let kernel = &mut Kernel::under(root.path(), &source);
        let recording = kernel.recording.as_mut().unwrap();
        recording.reference = Some((b"_text"[..].into(), 0xffff_ffff_8200_0000));
        for (start, path) in [
            (0xffff_ffff_c100_0000, "/lib/first.ko.xz"),
            (0xffff_ffff_c200_0000, "[not-here]"),
        ] {
            let name = module_name(path.as_bytes()).unwrap();
            recording
                .modules
                .insert(start, (start + 0x4000, name, true));
        }
        assert_names(
            kernel,
            &[
                (0x8200_0110, "schedule"),
                (0xc100_0010, "probe"),
                (0xc200_0010, "[not_here]"),
                (0xc000_0010, UNNAMED),
            ],
        );
    }

    #[test]
    fn hidden_addresses_name_nothing() {
        let root = tempfile::tempdir().unwrap();
        boot(
            root.path(),
            "0000000000000000 T _stext\n0000000000000000 T schedule\n",
            "",
        );
        let kernel = &mut Kernel::under(root.path(), &Source::Live);
        assert_names(kernel, &[(0x8100_0110, UNNAMED)]);
        assert!(kernel.failed_to_name());
    }
}
