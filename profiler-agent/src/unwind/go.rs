//! Rules for Go's code, from the frame sizes that its runtime keeps and the prologues that its
//! assembler writes (`cmd/internal/obj/x86/obj6.go` and `arm64/obj7.go`).
//!
//! Frame pointers alone would be wrong: a leaf may have no frame, assembly may use the register,
//! and a new stack starts with the chain of another.

use std::ops::Range;

use profiler_ebpf::unwind::{Arch, Kind, Rule, Saved};

use super::cfi::at_entry;
use crate::image::{GoFunction, Image};

/// The runtime's functions that are at the base of a stack, or leave theirs for good.
const ROOTS: [&[u8]; 7] = [
    b"runtime.goexit",
    b"runtime.mstart",
    b"runtime.rt0_go",
    b"runtime.mcall",
    b"runtime.morestack",
    b"runtime.gogo",
    b"gogo",
];
/// These run a function on the thread's system stack, and come back.
const SWITCHES: [&[u8]; 2] = [b"runtime.systemstack", b"runtime.asmcgocall"];
/// These switch stacks too, which Go 1.16 does not flag.
const OTHER_SWITCHES: [&[u8]; 3] = [
    b"runtime.nanotime1",
    b"runtime.walltime1",
    b"runtime.cgocallback",
];
/// What lies above these is no return address. A signal handler fakes calls to the first two, from
/// any instruction, and the last also returns on a new stack.
const WITHOUT_CALLER: [&[u8]; 4] = [
    b"runtime.asyncPreempt",
    b"runtime.sigpanic",
    b"runtime.sigpanic0",
    b"runtime.clone",
];

/// This much of a function's code is read. It holds any prologue, and all of a function that switches stacks.
const CODE_BYTES: u64 = 2048;

/// The rules of a function, each with the file offset from which it applies.
pub fn rules(arch: &Arch, image: &Image, function: &GoFunction, emit: &mut impl FnMut(u64, Rule)) {
    let (name, range) = (&function.name[..], &function.range);
    let is_entry = name.starts_with(b"_rt0_") && !name.ends_with(b"_lib");
    if function.is_top_frame || is_entry || ROOTS.contains(&name) {
        return emit(range.start, Rule::of(Kind::ROOT));
    }
    if WITHOUT_CALLER.contains(&name) {
        return emit(range.start, Rule::of(Kind::UNKNOWN));
    }

    let mut bytes = vec![0; CODE_BYTES.min(range.end - range.start) as usize];
    image.read(range.start, &mut bytes);
    let code = Code { function, bytes };
    let frame = code.frame(arch);
    let switches = function.writes_sp || SWITCHES.contains(&name) || OTHER_SWITCHES.contains(&name);
    let keeps_chain = frame.is_some() && (arch.call_pushes || !code.arm_drops_chain());
    if switches && !keeps_chain {
        // Only the runtime's own data leads back from the system stack.
        let is_base = SWITCHES.contains(&name);
        return emit(
            range.start,
            Rule::of(if is_base { Kind::ROOT } else { Kind::UNKNOWN }),
        );
    }
    // Other assembly only realigns its stack, and may have another use for the register.
    let chain = Rule::of(if name.starts_with(b"runtime.") || name == b"time.now" {
        Kind::FRAME_CHAIN
    } else {
        Kind::FRAME_POINTER
    });

    for (stretch, size) in &function.frame_sizes {
        let by_size = |is_saved| by_size(arch, name, *size, is_saved);
        let Some(Frame { saved, linked }) = frame.filter(|_| *size > 0) else {
            emit(stretch.start, by_size(false));
            continue;
        };
        emit(stretch.start, by_size(stretch.start >= saved));
        if stretch.contains(&saved) {
            emit(saved, by_size(true));
        }
        if switches && linked < stretch.end {
            let linked = linked.max(stretch.start)..stretch.end;
            emit(linked.start, chain);
            if arch.call_pushes {
                code.x86_epilogue(&linked)
                    .into_iter()
                    .for_each(|offset| emit(offset, by_size(true)));
            } else {
                for offset in code.arm_unlinked(&linked) {
                    emit(offset, Rule::of(Kind::UNKNOWN));
                    emit(offset + 4, chain);
                }
            }
        }
    }
}

/// The rule where the frame has `size` bytes.
fn by_size(arch: &Arch, name: &[u8], size: i32, is_fp_saved: bool) -> Rule {
    /// `r12` in `struct pt_regs`.
    const R12: u8 = 3;
    let mut rule = match size {
        0..0x4000_0000 => at_entry(arch, size),
        // The child of a vfork shares the stack, so the return address is kept off it.
        -8 if arch.call_pushes && name.ends_with(b".rawVforkSyscall") => Rule {
            return_register: R12,
            ..at_entry(arch, size)
        },
        _ => return Rule::of(Kind::UNKNOWN),
    };
    if !arch.call_pushes && size > 0 {
        (rule.return_register, rule.return_offset) = (Rule::ON_STACK, -size);
    }
    // No register is callee-saved in Go. The frame pointer is kept just below the return address.
    rule.saved = Saved::LOST.0 << 4;
    if is_fp_saved {
        rule.saved |= Saved::AT_CFA.0;
        rule.fp_offset = rule.return_offset - 8;
    }
    rule
}

/// The file offsets at which a prologue has done each of its jobs.
#[derive(Clone, Copy)]
struct Frame {
    /// The caller's frame pointer is on the stack.
    saved: u64,
    /// The frame pointer points at it.
    linked: u64,
}

/// The start of a function's code.
struct Code<'a> {
    function: &'a GoFunction,
    bytes: Vec<u8>,
}

impl Code<'_> {
    fn from(&self, offset: u64) -> &[u8] {
        let offset = offset.wrapping_sub(self.function.range.start);
        self.bytes.get(offset as usize..).unwrap_or_default()
    }

    /// `None` if the function does not save the frame pointer.
    fn frame(&self, arch: &Arch) -> Option<Frame> {
        let sizes = &self.function.frame_sizes;
        let (stretch, size) = sizes.iter().find(|(_, size)| *size > 0)?;
        let (to_save, to_link) = match self.from(stretch.start) {
            // `stur x29, [sp, -8]; sub x29, sp, 8`. A large frame has the store earlier.
            [0xfd, 0x83, 0x1f, 0xf8, 0xfd, 0x23, 0x00, 0xd1, ..] if !arch.call_pushes => (4, 8),
            [0xfd, 0x23, 0x00, 0xd1, ..] if !arch.call_pushes => (0, 4),
            _ if !arch.call_pushes => return None,
            // Since Go 1.21, `push rbp` is followed by `mov rbp, rsp`, or in assembly by a `lea`.
            [0x48, 0x89, 0xe5, ..] if *size == 8 => (0, 3),
            [0x48, 0x8d, 0x2c, 0x24, ..] if *size == 8 => (0, 4),
            // Before, `sub rsp, size` was followed by `mov [rsp + size - 8], rbp` and a `lea` as long.
            [0x48, 0x89, 0x2c, 0x24, ..] => (4, 8),
            [0x48, 0x89, 0x6c, 0x24, ..] => (5, 10),
            [0x48, 0x89, 0xac, 0x24, ..] => (8, 16),
            _ => return None,
        };
        Some(Frame {
            saved: stretch.start + to_save,
            linked: stretch.start + to_link,
        })
    }

    /// The `add rsp, size` that ends `stretch`. Before Go 1.21, the frame pointer is the caller's by then.
    fn x86_epilogue(&self, stretch: &Range<u64>) -> Option<u64> {
        [(4, [0x48, 0x83, 0xc4]), (7, [0x48, 0x81, 0xc4])]
            .into_iter()
            .find_map(|(len, opcode)| {
                let offset = stretch.end.checked_sub(len)?;
                (offset >= stretch.start && self.from(offset).starts_with(&opcode))
                    .then_some(offset)
            })
    }

    fn arm_instructions(&self, from: u64) -> impl Iterator<Item = u32> {
        let words = self.from(from).as_chunks().0.iter();
        words.map(|word| u32::from_le_bytes(*word))
    }

    /// Whether it loads the system stack's old frame pointer before it calls its argument.
    fn arm_drops_chain(&self) -> bool {
        let (is_blr, is_ldr_x29) = (
            |word: u32| word & 0xffff_fc1f == 0xd63f_0000,
            |word: u32| word & 0xffc0_001f == 0xf940_001d,
        );
        SWITCHES.contains(&&self.function.name[..])
            && self
                .arm_instructions(self.function.range.start)
                .take_while(|&word| !is_blr(word))
                .any(is_ldr_x29)
    }

    /// The instructions of `stretch` that follow one which gives `x29` back to the caller.
    fn arm_unlinked(&self, stretch: &Range<u64>) -> impl Iterator<Item = u64> {
        let after = (stretch.start + 4..stretch.end).step_by(4);
        after
            .zip(self.arm_instructions(stretch.start))
            // `ldp`, `ldur`, `add` or `sub`.
            .filter(|(_, word)| word & 31 == 29 && matches!(word >> 24, 0xa9 | 0xf8 | 0x91 | 0xd1))
            .map(|(offset, _)| offset)
    }
}
