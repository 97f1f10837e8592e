//! The user half of a sample's stack, in whatever state the kernel left it.

use bytemuck::Zeroable;
use profiler_ebpf::annotation::{STACK_PAGE_BYTES, StackPage};
use profiler_ebpf::runtime;
use profiler_ebpf::unwind::{self, Arch, End, Memory};

use super::{Address, Cursor, Malformed};

/// The architecture of live processes.
pub const NATIVE: Arch = if cfg!(target_arch = "aarch64") {
    Arch::AARCH64
} else {
    Arch::X86_64
};

/// The word of `struct pt_regs` for each `PERF_REG_X86_*`. Segment registers get unused words.
const X86_WORDS: [usize; 24] = [
    10, 5, 11, 12, 13, 14, 4, 19, 16, 18, 17, 20, 21, 22, 23, 24, 9, 8, 7, 6, 3, 2, 1, 0,
];

/// The frames that are known, and the means to find the others.
#[derive(Clone, Copy, Debug, Default)]
pub struct UserStack<'a> {
    /// The address at which the thread left user space, then return addresses.
    pub frames: &'a [Address],
    /// Why they end. `None` is a chain of frame pointers, which does not say.
    pub end: Option<End>,
    /// The process's key in the unwind tables, and the time as of which eBPF had its mappings.
    pub loaded: Option<(u64, u64)>,
    /// Where to go on.
    pub rest: Option<Rest<'a>>,
    /// What eBPF found of a language runtime, and the bytes of its frames.
    pub runtime: Option<(runtime::Header, &'a [u8])>,
}

/// The part of a stack that has yet to be unwound.
#[derive(Clone, Copy, Debug)]
pub struct Rest<'a> {
    /// The frame to go on from.
    pub start: Start<'a>,
    /// The stack's content. It is used for unwinding and nothing else.
    pub copy: StackCopy<'a>,
}

/// The registers of a frame.
#[derive(Clone, Copy, Debug)]
pub enum Start<'a> {
    /// The eBPF unwinder's cursor, and the ticket of the pages that go with it.
    HandedOver(&'a [u8], u64),
    /// `PERF_SAMPLE_REGS_USER`, and the mask that says which they are.
    Registers(&'a [Address], u64),
}

/// A copy of part of a stack.
#[derive(Clone, Copy, Debug)]
pub enum StackCopy<'a> {
    /// Pages in ascending order.
    Pages(&'a [StackPage]),
    /// `PERF_SAMPLE_STACK_USER`, and the stack pointer that it begins at.
    Dump(u64, &'a [u8]),
}

impl Start<'_> {
    /// The architecture and the frame.
    pub fn cursor(&self) -> (Arch, unwind::Cursor) {
        let (values, mask) = match *self {
            Self::HandedOver(cursor, _) => return (NATIVE, bytemuck::pod_read_unaligned(cursor)),
            Self::Registers(values, mask) => (values, mask),
        };
        // Only arm64 has a register with this number: its program counter.
        let arch = if mask >> Arch::AARCH64.pc & 1 != 0 {
            Arch::AARCH64
        } else {
            Arch::X86_64
        };
        let (mut cursor, mut known) = (unwind::Cursor::zeroed(), 0);
        for (register, value) in (0..=Arch::AARCH64.pc as usize)
            .filter(|register| mask >> register & 1 != 0)
            .zip(values)
        {
            let word = if arch == Arch::X86_64 {
                X86_WORDS.get(register).copied().unwrap_or(register)
            } else {
                register
            };
            cursor.registers[word] = u64::from_le_bytes(*value);
            known |= 1 << word;
        }
        cursor.start(
            &arch,
            known,
            address_mask(&arch, cursor.registers[arch.sp as usize]),
        );
        (arch, cursor)
    }
}

/// The bits of a return address that are not a pointer authentication code, given an address of
/// the same process's stack. The kernel puts stacks at the top of an address space of 39 bits or more.
/// One that is elsewhere, as Go's are, says nothing, and most address spaces have 48 bits.
pub fn address_mask(arch: &Arch, stack: u64) -> u64 {
    match stack.checked_ilog2() {
        _ if arch.call_pushes => u64::MAX,
        Some(bit @ 38..48) if stack >> (bit - 3) == 0b1111 => (2 << bit) - 1,
        _ => (1 << 48) - 1,
    }
}

impl Memory for StackCopy<'_> {
    fn read(&self, address: u64) -> Option<u64> {
        let (start, bytes) = match *self {
            Self::Dump(start, bytes) => (start, bytes),
            Self::Pages(pages) => {
                let start = address & !(STACK_PAGE_BYTES as u64 - 1);
                (
                    start,
                    &pages[pages
                        .binary_search_by_key(&start, |page| page.address)
                        .ok()?]
                    .bytes[..],
                )
            }
        };
        Cursor(bytes.get(address.checked_sub(start)? as usize..)?)
            .u64()
            .ok()
    }
}

impl<'a> UserStack<'a> {
    /// Takes `PERF_SAMPLE_REGS_USER` and `PERF_SAMPLE_STACK_USER` in place of any frames.
    pub(super) fn copied(abi: u64, registers: &'a [Address], mask: u64, dump: &'a [u8]) -> Self {
        let start = Start::Registers(registers, mask);
        let (arch, cursor) = start.cursor();
        let sp = cursor.registers[arch.sp as usize];
        let (end, rest) = (
            End::Miss,
            Some(Rest {
                start,
                copy: StackCopy::Dump(sp, dump),
            }),
        );
        let (end, rest) = match abi as u32 {
            // A thread that the kernel started has never been in user space.
            _ if sp == 0 => (End::Root, None),
            perf_event_open_sys::bindings::PERF_SAMPLE_REGS_ABI_32 => (End::Compat, rest),
            _ => (end, rest),
        };
        Self {
            frames: &[],
            end: Some(end),
            loaded: None,
            runtime: None,
            rest,
        }
    }

    /// Takes what follows the kernel frames of an annotation.
    pub(super) fn annotated(
        annotation: &profiler_ebpf::annotation::Annotation,
        raw: &mut Cursor<'a>,
    ) -> Result<Self, Malformed> {
        let frames = raw.words(annotation.user_frames.into())?;
        let cursor = (annotation.ticket != 0)
            .then(|| raw.bytes(size_of::<unwind::Cursor>() as u64))
            .transpose()?;
        let header = raw.bytes(size_of::<runtime::Header>() as u64).ok();
        let runtime = header
            .map(bytemuck::pod_read_unaligned::<runtime::Header>)
            .and_then(|header| {
                let len = u64::from(header.frames) * size_of::<runtime::Frame>() as u64;
                Some((header, raw.bytes(len).ok()?))
            });
        Ok(Self {
            frames,
            runtime,
            end: bytemuck::checked::try_cast(annotation.end).ok(),
            loaded: (annotation.process_key != 0)
                .then_some((annotation.process_key, annotation.mappings_as_of)),
            rest: cursor.map(|cursor| Rest {
                start: Start::HandedOver(cursor, annotation.ticket),
                copy: StackCopy::Pages(&[]),
            }),
        })
    }
}
