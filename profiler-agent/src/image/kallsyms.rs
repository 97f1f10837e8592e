//! `/proc/kallsyms`, read no further than is needed. The kernel takes tens of milliseconds to print
//! all of it: its own symbols by address, then each module's, then those of eBPF and ftrace.

use std::fs::File;
use std::io::{BufRead, BufReader};
use std::ops::Range;
use std::path::Path;

use crate::record::Cursor;

/// Symbols have no sizes, so the last of a stretch would otherwise name all that follows it.
const LONGEST_FUNCTION: u64 = 256 << 10;
const PAGE: u64 = 4096;

/// A module that is loaded.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Loaded {
    pub name: Box<[u8]>,
    /// Its code starts this range. Since Linux 6.4, the rest of its size may be elsewhere.
    pub range: Range<u64>,
}

/// The lines of `/proc/modules`: `name size users dependents state address`.
pub fn loaded_modules(text: &[u8]) -> Vec<Loaded> {
    let module = |line: &str| {
        let fields: Vec<_> = line.split(' ').collect();
        let start = u64::from_str_radix(fields.get(5)?.strip_prefix("0x")?, 16).ok()?;
        Some(Loaded {
            name: fields[0].as_bytes().into(),
            range: start..start.saturating_add(fields[1].parse().ok()?),
        })
    };
    let text = String::from_utf8_lossy(text);
    text.lines().filter_map(module).collect()
}

struct Line<'a> {
    address: u64,
    is_code: bool,
    name: &'a [u8],
    /// Its module, or `bpf`.
    owner: Option<&'a [u8]>,
}

/// The lines that have not been read.
pub struct Lines(Option<BufReader<File>>, Vec<u8>);

impl Lines {
    /// Those of the machine at `root`, or none.
    pub fn open(root: Option<&Path>) -> Self {
        let file = root.and_then(|root| File::open(root.join("proc/kallsyms")).ok());
        Self(file.map(BufReader::new), Vec::new())
    }

    fn next(&mut self) -> Option<Line<'_>> {
        self.1.clear();
        if !matches!(self.0.as_mut()?.read_until(b'\n', &mut self.1), Ok(1..)) {
            self.0 = None;
            return None;
        }
        let mut fields = self.1.split(u8::is_ascii_whitespace);
        Some(Line {
            address: u64::from_str_radix(str::from_utf8(fields.next()?).ok()?, 16).ok()?,
            is_code: matches!(fields.next()?, b"t" | b"T" | b"w" | b"W"),
            name: fields.next()?,
            owner: fields
                .next()
                .and_then(|owner| owner.strip_prefix(b"[")?.strip_suffix(b"]")),
        })
    }
}

/// Names, each ended by a NUL.
#[derive(Default)]
struct Strings(Vec<u8>);

impl Strings {
    fn add(&mut self, name: &[u8]) -> u32 {
        let offset = self.0.len() as u32;
        self.0.extend_from_slice(name);
        self.0.push(0);
        offset
    }

    fn get(&self, offset: u32) -> &[u8] {
        Cursor(&self.0[offset as usize..]).text()
    }
}

/// Padding before a function, which never runs.
fn is_padding(name: &[u8]) -> bool {
    name.starts_with(b"__pfx_") || name.starts_with(b"__cfi_")
}

/// The functions from `_stext` to `_etext`.
pub struct Core {
    lines: Lines,
    /// `_text`, which recordings refer to.
    pub image_start: u64,
    /// `_stext`. It is 0 without the right to see addresses.
    pub start: u64,
    end: Option<u64>,
    /// Each function's distance from `start`, and the offset of its name.
    functions: Vec<(u32, u32)>,
    names: Strings,
}

impl Core {
    /// Reads up to the first function.
    pub fn new(lines: Lines) -> Self {
        let mut core = Self {
            lines,
            image_start: 0,
            start: 0,
            end: None,
            functions: Vec::new(),
            names: Strings::default(),
        };
        while core.end.is_none() && core.functions.len() < 2 {
            core.read_line();
        }
        core
    }

    fn read_line(&mut self) {
        let last = self.functions.last().map(|&(distance, _)| distance);
        let Some(line) = self.lines.next() else {
            self.end = Some(self.start + u64::from(last.unwrap_or(0)));
            return;
        };
        match line.name {
            b"_text" => self.image_start = line.address,
            b"_stext" if line.address != 0 => self.start = line.address,
            b"_stext" | b"_etext" => self.end = Some(line.address),
            name if self.start != 0 && line.is_code && !is_padding(name) => {
                let distance = u32::try_from(line.address.wrapping_sub(self.start)).ok();
                // The best name of an address comes first.
                if let Some(distance) = distance.filter(|_| distance > last) {
                    self.functions.push((distance, self.names.add(name)));
                }
            }
            _ => {}
        }
    }

    /// Whether `address` is in the kernel's own code.
    fn contains(&mut self, address: u64) -> bool {
        let Some(distance) = address.checked_sub(self.start) else {
            return false;
        };
        let is_behind = |last: &(u32, u32)| u64::from(last.0) <= distance;
        while self.end.is_none() && self.functions.last().is_none_or(is_behind) {
            self.read_line();
        }
        self.end.is_none_or(|end| address < end)
    }

    pub fn name(&mut self, address: u64) -> Option<&[u8]> {
        let distance = self.contains(address).then(|| address - self.start)?;
        let after = (self.functions).partition_point(|&(start, _)| u64::from(start) <= distance);
        let &(_, name) = self.functions[..after].last()?;
        Some(self.names.get(name))
    }

    fn read_all(&mut self) {
        while self.end.is_none() {
            self.read_line();
        }
    }

    /// The lines after the kernel's own code, the first time that it is called.
    pub fn take_rest(&mut self) -> Option<Lines> {
        self.read_all();
        Some(Lines(Some(self.lines.0.take()?), Vec::new()))
    }
}

/// The functions of modules, and of other code that was added to the kernel.
#[derive(Default)]
pub struct Added {
    /// Each one's start, size and the offset of its name, sorted.
    functions: Vec<(u64, u32, u32)>,
    names: Strings,
}

impl Added {
    pub fn read(mut lines: Lines, modules: &[Loaded]) -> Self {
        let (mut added, mut starts) = (Self::default(), Vec::new());
        let mut module: Option<&Loaded> = None;
        while let Some(line) = lines.next() {
            let (Some(owner), address @ 1..) = (line.owner, line.address) else {
                continue;
            };
            starts.push(address);
            // Arm's mapping symbols begin with a dollar sign.
            if !line.is_code || is_padding(line.name) || line.name.starts_with(b"$") {
                continue;
            }
            if module.is_none_or(|module| *module.name != *owner) {
                module = modules.iter().find(|module| *module.name == *owner);
            }
            let limit = match module.filter(|module| module.range.contains(&address)) {
                Some(module) => module.range.end - address,
                None if owner == b"bpf" => LONGEST_FUNCTION,
                // Nothing else is loaded into its page.
                None => PAGE - address % PAGE,
            };
            let (size, name) = (limit.min(LONGEST_FUNCTION), added.names.add(line.name));
            added.functions.push((address, size as u32, name));
        }
        starts.sort_unstable();
        added.functions.sort_by_key(|&(start, ..)| start);
        added.functions.dedup_by_key(|&mut (start, ..)| start);
        for (start, size, _) in &mut added.functions {
            if let Some(next) = starts.get(starts.partition_point(|other| other <= start)) {
                *size = (next - *start).min((*size).into()) as u32;
            }
        }
        added
    }

    /// The name and the start of the function at `address`.
    pub fn function(&self, address: u64) -> Option<(&[u8], u64)> {
        let after = self.functions.partition_point(|entry| entry.0 <= address);
        let &(start, size, name) = self.functions[..after].last()?;
        (address - start < size.into()).then(|| (self.names.get(name), start))
    }

    /// Takes `range` from the functions that seemed to hold it.
    pub fn remove(&mut self, range: &Range<u64>) {
        let first = (self.functions).partition_point(|entry| entry.0 <= range.start);
        let functions = self.functions[first.saturating_sub(1)..].iter_mut();
        for (start, size, _) in functions.take_while(|entry| entry.0 < range.end) {
            *size = range.start.saturating_sub(*start).min((*size).into()) as u32;
        }
    }
}
