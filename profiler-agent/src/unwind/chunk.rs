//! The rules for every byte of a chunk of a file, also where its compiler left none.

use std::ops::Range;

use profiler_ebpf::unwind::tables::CHUNK_BYTES;
use profiler_ebpf::unwind::{Arch, Kind, Rule};

use super::{arm64, cfi, go};
use crate::image::{Elf, Image};

/// A shorter stretch between functions is padding, or a few instructions that have no frame of their
/// own, such as those around glibc's `clone`.
const SHORTEST_FRAMED: u64 = 256;
/// The dynamic linker's entry point has no rules, and is shorter than this.
const LONGEST_ENTRY: u64 = 128;

/// Stands for Go's code among the names of sections.
const GO: &[u8] = b"go";

/// The code that calls `rt_sigreturn`. Its rules, where it has any, are DWARF expressions.
const X86_SIGRETURN: &[u8] = &[0x48, 0xc7, 0xc0, 15, 0, 0, 0, 0x0f, 0x05];
const ARM_SIGRETURN: &[u8] = &[0x68, 0x11, 0x80, 0xd2, 0x01, 0x00, 0x00, 0xd4];

/// Rules by the file offset from which they apply, which ascends.
struct Rows {
    chunk: Range<u64>,
    rows: Vec<(u64, Rule)>,
}

/// The rules of the chunk at the file offset `start`, by their offset in it. The first is at 0.
pub fn rows(arch: &Arch, image: &Image, start: u64) -> Vec<(u16, Rule)> {
    let mut rows = Rows {
        chunk: start..start + CHUNK_BYTES,
        rows: vec![(start, Rule::of(Kind::UNKNOWN))],
    };
    match image.elf() {
        Some(elf) if elf.arch() == Some(*arch) => {
            rows.add_functions(arch, image, elf);
            if *arch == Arch::AARCH64 && &*image.module.path == "[vdso]" {
                rows.add_arm64_vdso(image, elf);
            }
            rows.add_signal_trampolines(arch, image);
        }
        // A JIT may keep its code in a memfd or a PE file.
        None if image.is_readable() || image.module.path.starts_with("/memfd:") => {
            rows.push(start, Rule::of(Kind::FRAME_POINTER))
        }
        _ => {}
    }
    rows.rows
        .into_iter()
        .map(|(offset, rule)| ((offset - start) as u16, rule))
        .collect()
}

/// Rules for x86-64 PLT entries of 16 bytes, each of which pushes a word before byte `threshold`.
pub fn plt_entries(
    arch: &Arch,
    range: Range<u64>,
    threshold: u64,
    emit: &mut impl FnMut(u64, Rule),
) {
    /// More entries than any program has.
    const MAX_ENTRIES: usize = 1 << 18;
    for entry in range.step_by(16).take(MAX_ENTRIES) {
        emit(entry, cfi::at_entry(arch, 0));
        emit(entry + threshold, cfi::at_entry(arch, 8));
    }
}

impl Rows {
    /// Makes `rule` apply from `offset` to the end of the chunk.
    fn push(&mut self, offset: u64, rule: Rule) {
        let offset = offset.max(self.chunk.start);
        if offset < self.chunk.end {
            self.rows
                .truncate(self.rows.partition_point(|&(start, _)| start < offset));
            if self.rows.last().is_none_or(|(_, last)| *last != rule) {
                self.rows.push((offset, rule));
            }
        }
    }

    fn add_functions(&mut self, arch: &Arch, image: &Image, elf: &Elf) {
        let (mut context, mut covered) = (Box::new(gimli::UnwindContext::new()), 0);
        image.visit_frames(self.chunk.clone(), |function| {
            self.add_gap(arch, image, elf, covered..function.range.start);
            cfi::rules(arch, function, &mut context, &mut |offset, rule| {
                self.push(offset, rule)
            });
            covered = function.range.end;
        });
        let next = image
            .frames()
            .and_then(|frames| frames.start_after(self.chunk.end - 1));
        self.add_gap(arch, image, elf, covered..next.unwrap_or(u64::MAX));
    }

    /// Adds code that has no call frame information.
    fn add_gap(&mut self, arch: &Arch, image: &Image, elf: &Elf, gap: Range<u64>) {
        if gap.is_empty() {
            return;
        }
        let kind = match gap.end - gap.start {
            ..SHORTEST_FRAMED => Kind::UNKNOWN,
            _ => Kind::FRAME_POINTER,
        };
        self.push(gap.start, Rule::of(kind));
        if gap.end <= self.chunk.start || gap.end - gap.start < 8 {
            return;
        }

        let go = image.go().map_or(0..0, |table| table.text.clone());
        let go = go.start.max(gap.start)..go.end.min(gap.end);
        if kind == Kind::UNKNOWN && arch.call_pushes {
            self.add_framed_stub(image, gap.clone());
        }
        let has_rules = image.frames().is_some_and(|frames| !frames.is_empty());
        let entry = elf.offset(elf.entry).filter(|entry| {
            has_rules && elf.entry != 0 && gap.contains(entry) && !go.contains(entry)
        });
        let mut stubs: Vec<_> = entry
            .map(|entry| (entry..gap.end.min(entry + LONGEST_ENTRY), None))
            .into_iter()
            .collect();
        for name in [
            &b".plt"[..],
            b".plt.got",
            b".plt.sec",
            b".iplt",
            b".init",
            b".fini",
        ] {
            let section = elf.section(name).map(|section| section.offsets.clone());
            stubs.extend(
                section
                    .filter(|plt| gap.start <= plt.start && plt.end <= gap.end)
                    .map(|plt| (plt, Some(name))),
            );
        }
        stubs.extend((!go.is_empty()).then_some((go, Some(GO))));
        stubs.sort_unstable_by_key(|(range, _)| range.start);
        for (range, section) in stubs {
            match section {
                None => self.push(range.start, Rule::of(Kind::ROOT)),
                Some(GO) => self.add_go(arch, image, range.clone()),
                Some(b".plt") => self.add_lazy_plt(arch, image, range.clone()),
                Some(b".init" | b".fini") => self.add_init(arch, image, range.clone()),
                Some(_) => self.push(range.start, cfi::at_entry(arch, 0)),
            }
            self.push(range.end, Rule::of(kind));
        }
    }

    fn add_arm64_vdso(&mut self, image: &Image, elf: &Elf) {
        let has_rules = image.frames().is_some_and(|frames| !frames.is_empty());
        if let Some(text) = elf.section(b".text").filter(|_| !has_rules) {
            let Range { start, end } = text.offsets;
            let mut code = vec![0; end.min(CHUNK_BYTES).saturating_sub(start) as usize];
            image.read(start, &mut code);
            let rules = arm64::rules(&code)
                .into_iter()
                .chain([Rule::of(Kind::UNKNOWN)]);
            for (index, rule) in (0..).zip(rules) {
                self.push(start + 4 * index, rule);
            }
        }
    }

    fn add_go(&mut self, arch: &Arch, image: &Image, text: Range<u64>) {
        self.push(text.start, Rule::of(Kind::UNKNOWN));
        let wanted = text.start.max(self.chunk.start)..text.end.min(self.chunk.end);
        for function in image.go_functions(wanted) {
            if function.range.start >= text.start {
                go::rules(arch, image, &function, &mut |offset, rule| {
                    self.push(offset, rule)
                });
                self.push(function.range.end, Rule::of(Kind::UNKNOWN));
            }
        }
    }

    /// GCC's `__do_global_dtors_aux` has no rules, and runs a program's exit handlers from a frame
    /// that it sets up with `push %rbp; cmpq $0, ...; mov %rsp, %rbp`.
    fn add_framed_stub(&mut self, image: &Image, gap: Range<u64>) -> Option<()> {
        let mut code = [0; SHORTEST_FRAMED as usize];
        let code = code
            .get_mut(..(gap.end - gap.start) as usize)
            .filter(|code| code.len() > 32)?;
        image.read(gap.start, code);
        let is_prologue =
            |bytes: &[u8]| matches!(bytes, [0x55, 0x48, 0x83, 0x3d, .., 0x48, 0x89, 0xe5]);
        let body = code.windows(12).position(is_prologue)? + 12;
        let epilogue = body + memchr::memmem::find(&code[body..], &[0x5d, 0xc3])?;
        self.push(gap.start + body as u64, Rule::of(Kind::FRAME_POINTER));
        self.push(gap.start + epilogue as u64 + 1, Rule::of(Kind::UNKNOWN));
        Some(())
    }

    /// The C library's `_init` and `_fini`. Being first in their pages, they often take a page fault.
    fn add_init(&mut self, arch: &Arch, image: &Image, function: Range<u64>) {
        const SUB_RSP_8: &[u8] = &[0x48, 0x83, 0xec, 0x08];
        self.push(function.start, cfi::at_entry(arch, 0));
        let mut code = [0; 8];
        image.read(function.start, &mut code);
        match memchr::memmem::find(&code, SUB_RSP_8).filter(|_| arch.call_pushes) {
            Some(at) => {
                self.push(
                    function.start + (at + SUB_RSP_8.len()) as u64,
                    cfi::at_entry(arch, 8),
                );
                self.push(function.end.saturating_sub(1), cfi::at_entry(arch, 0));
            }
            None => self.push(function.start + 1, Rule::of(Kind::UNKNOWN)),
        }
    }

    /// LLVM's linker, and every linker for arm64, describes no PLT (the psABIs' "Procedure Linkage Table").
    fn add_lazy_plt(&mut self, arch: &Arch, image: &Image, plt: Range<u64>) {
        self.add_plt_header(arch, image, plt.start);
        let entries =
            plt.start + if arch.call_pushes { 16 } else { 32 }..plt.end.min(self.chunk.end);
        let mut code = [0; 7];
        image.read(entries.start, &mut code);
        match code {
            _ if !arch.call_pushes => self.push(entries.start, cfi::at_entry(arch, 0)),
            // `jmp *slot; push index`, or `endbr64; push index`.
            [0xff, 0x25, .., 0x68] => plt_entries(arch, entries, 11, &mut |offset, rule| {
                self.push(offset, rule)
            }),
            [0xf3, 0x0f, 0x1e, 0xfa, 0x68, ..] => {
                plt_entries(arch, entries, 9, &mut |offset, rule| {
                    self.push(offset, rule)
                })
            }
            _ => {}
        }
    }

    /// The first entry, which saves a register or two and jumps to the dynamic linker.
    fn add_plt_header(&mut self, arch: &Arch, image: &Image, start: u64) {
        let mut code = [0; 8];
        image.read(start, &mut code);
        let (pushed, length) = match code {
            // `push slot`, after the entry's own push.
            [0xff, 0x35, ..] if arch.call_pushes => (8, 6),
            // `stp x16, x30, [sp, #-16]!`, perhaps after `bti c`.
            [0xf0, 0x7b, 0xbf, 0xa9, ..] if !arch.call_pushes => (0, 4),
            [.., 0xf0, 0x7b, 0xbf, 0xa9] if !arch.call_pushes => (0, 8),
            _ => return self.push(start, Rule::of(Kind::UNKNOWN)),
        };
        self.push(start, cfi::at_entry(arch, pushed));
        self.push(start + length, cfi::at_entry(arch, 16));
    }

    fn add_signal_trampolines(&mut self, arch: &Arch, image: &Image) {
        let pattern = if arch.call_pushes {
            X86_SIGRETURN
        } else {
            ARM_SIGRETURN
        };
        let first = self.chunk.start.saturating_sub(pattern.len() as u64);
        let mut code = vec![0; CHUNK_BYTES as usize + 2 * pattern.len()];
        let len = image.read(first, &mut code);
        for found in memchr::memmem::find_iter(&code[..len], pattern) {
            // A handler returns to its first byte, and a caller is looked up by the byte before.
            let (start, end) = (
                (first + found as u64).saturating_sub(1),
                first + (found + pattern.len()) as u64,
            );
            let after = self.rows[self
                .rows
                .partition_point(|&(offset, _)| offset <= end)
                .saturating_sub(1)..]
                .to_vec();
            self.push(start, Rule::of(Kind::SIGNAL));
            after
                .into_iter()
                .for_each(|(offset, rule)| self.push(offset.max(end), rule));
        }
    }
}
