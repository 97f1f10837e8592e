//! Names for kernel addresses, from `/proc/kallsyms`.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::sync::Arc;

use object::LittleEndian as LE;
use object::elf::FileHeader64;
use object::read::elf::NoteIterator;

use super::{Module, Source, demangle::demangle, elf, hex, same_build};
use crate::record::{Cursor, Mmap};

/// What perf calls the kernel. In an mmap record, the name of a reference symbol follows.
const RECORDED_NAME: &[u8] = b"[kernel.kallsyms]";
const UNNAMED: &str = "[kernel]";
/// Symbols have no sizes, so the last of a module would otherwise name all that follows it.
const LONGEST_FUNCTION: u64 = 256 << 10;

/// The profiled kernel.
pub struct Kernel {
    /// Its description.
    pub module: Module,
    /// Whether it is the build that is running here.
    is_running: bool,
    /// A symbol and its address in a recording, which may be from another boot.
    reference: Option<(Box<[u8]>, u64)>,
    table: Option<Table>,
    /// The end and the name of each piece of code that was announced, by its start.
    announced: BTreeMap<u64, (u64, Arc<str>)>,
}

#[derive(Default)]
struct Table {
    /// Each function's address and the offset of its name, sorted.
    functions: Vec<(u64, u32)>,
    /// Names, each ended by a NUL.
    names: Vec<u8>,
    /// `_stext` and `_etext`.
    text: std::ops::Range<u64>,
    /// What to add to a profiled address to get the one of this boot.
    slide: u64,
}

impl Kernel {
    /// Reads nothing but the build ID, until a name is needed.
    pub fn new(source: &Source) -> Self {
        let running = running_build_id();
        let (build_id, is_running) = match source {
            Source::Live => (&running[..], true),
            Source::Recording { build_ids, .. } => {
                let recorded = build_ids.get(RECORDED_NAME).map_or(&[][..], |id| id);
                (recorded, same_build(&running, recorded))
            }
        };
        let module = Module {
            path: UNNAMED.into(),
            build_id: hex(build_id),
            is_kernel: true,
        };
        Self {
            module,
            is_running,
            reference: None,
            table: None,
            announced: BTreeMap::new(),
        }
    }

    /// Whether names can be had, which takes the same build and the right to see addresses.
    pub fn has_names(&mut self) -> bool {
        !self.table().functions.is_empty()
    }

    /// Whether a name was asked for, and there are none.
    pub fn failed_to_name(&self) -> bool {
        self.table
            .as_ref()
            .is_some_and(|table| table.functions.is_empty())
    }

    /// Takes a recording's mapping of the kernel or of a module.
    pub fn map(&mut self, mmap: &Mmap<'_>) {
        if let Some(symbol) = mmap.path.strip_prefix(RECORDED_NAME) {
            (self.reference, self.table) = (Some((symbol.into(), mmap.offset)), None);
        }
    }

    /// Takes code that the kernel added, or removed if it has no `name`.
    pub fn set_symbol(&mut self, range: std::ops::Range<u64>, name: Option<&[u8]>) {
        match name {
            Some(name) => {
                _ = self
                    .announced
                    .insert(range.start, (range.end, demangle(name)))
            }
            None => _ = self.announced.remove(&range.start),
        }
    }

    /// The name of the function at `address`, and the address's distance from `_stext`, which does
    /// not give away where the kernel is.
    pub fn function(&mut self, address: u64) -> (Arc<str>, u64) {
        if let Some((start, (_, name))) = self
            .announced
            .range(..=address)
            .next_back()
            .filter(|(_, (end, _))| address < *end)
        {
            return (name.clone(), address - start);
        }
        let table = self.table();
        let address = address.wrapping_add(table.slide);
        let before = &table.functions[..table
            .functions
            .partition_point(|&(start, _)| start <= address)];
        // Modules load elsewhere in another boot.
        let is_known = table.slide == 0 || table.text.contains(&address);
        match before
            .last()
            .filter(|&&(start, _)| is_known && address - start < LONGEST_FUNCTION)
        {
            Some(&(_, name)) => (
                demangle(Cursor(&table.names[name as usize..]).text()),
                address.wrapping_sub(table.text.start),
            ),
            None => (UNNAMED.into(), 0),
        }
    }

    fn table(&mut self) -> &Table {
        self.table.get_or_insert_with(|| {
            let file = File::open("/proc/kallsyms")
                .ok()
                .filter(|_| self.is_running);
            file.map(|file| {
                Table::read(
                    BufReader::with_capacity(64 << 10, file),
                    self.reference.as_ref(),
                )
            })
            .unwrap_or_default()
        })
    }
}

impl Table {
    fn read(mut kallsyms: impl BufRead, reference: Option<&(Box<[u8]>, u64)>) -> Self {
        let (mut table, mut line) = (Self::default(), Vec::new());
        while kallsyms
            .read_until(b'\n', &mut line)
            .is_ok_and(|len| len != 0)
        {
            let mut fields = line.split(u8::is_ascii_whitespace);
            let address = fields
                .next()
                .and_then(|hex| u64::from_str_radix(str::from_utf8(hex).ok()?, 16).ok());
            // Without the right to see addresses, all of them are zero.
            if let (Some(address @ 1..), Some(b"t" | b"T" | b"w" | b"W"), Some(name)) =
                (address, fields.next(), fields.next())
            {
                if let Some((_, recorded)) = reference.filter(|(symbol, _)| **symbol == *name) {
                    table.slide = address.wrapping_sub(*recorded);
                }
                match name {
                    b"_stext" => table.text.start = address,
                    b"_etext" => table.text.end = address,
                    // Padding before a function, which never runs.
                    _ if name.starts_with(b"__pfx_") => {}
                    _ => {
                        table.functions.push((address, table.names.len() as u32));
                        table.names.extend(name.iter().chain(&[0]));
                    }
                }
            }
            line.clear();
        }
        // The kernel lists the best name of an address first, and a lookup takes the last.
        table.functions.sort_by_key(|&(address, _)| address);
        table.functions.dedup_by_key(|&mut (address, _)| address);
        table
    }
}

fn running_build_id() -> Vec<u8> {
    let notes = std::fs::read("/sys/kernel/notes").unwrap_or_default();
    let notes = NoteIterator::<FileHeader64<LE>>::new(LE, 4, &notes).ok();
    notes.and_then(elf::build_id).unwrap_or_default().to_vec()
}

#[cfg(test)]
mod tests {
    use super::*;

    const KALLSYMS: &[u8] = b"ffffffff81000000 T _stext\nffffffff81000000 T _text\nffffffff81000100 T schedule\n\
        ffffffff81000100 t __alias\nffffffff81000200 D data\nffffffff81000900 T _etext\nffffffffc0000000 t probe\t[module]\n";

    fn kernel(kallsyms: &[u8], reference: Option<(Box<[u8]>, u64)>) -> Kernel {
        Kernel {
            table: Some(Table::read(kallsyms, reference.as_ref())),
            ..Kernel::new(&Source::Live)
        }
    }

    #[test]
    fn names_the_kernel_and_its_modules() {
        let mut kernel = kernel(KALLSYMS, None);
        assert_eq!(
            kernel.function(0xffff_ffff_8100_0210),
            ("schedule".into(), 0x210)
        );
        assert_eq!(&*kernel.function(0xffff_ffff_c000_0010).0, "probe");
        assert_eq!(kernel.function(0xffff_ffff_c100_0000), (UNNAMED.into(), 0));
    }

    #[test]
    fn follows_the_kernel_but_not_its_modules_across_boots() {
        let mut kernel = kernel(KALLSYMS, Some((b"_text"[..].into(), 0xffff_ffff_8200_0000)));
        assert_eq!(&*kernel.function(0xffff_ffff_8200_0110).0, "schedule");
        assert_eq!(&*kernel.function(0xffff_ffff_c100_0010).0, UNNAMED);
    }

    #[test]
    fn hidden_addresses_name_nothing() {
        assert!(!kernel(b"0000000000000000 T schedule\n", None).has_names());
    }
}
