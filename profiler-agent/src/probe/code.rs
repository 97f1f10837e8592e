//! The code of a file, by ELF address: its instructions, and the pieces that they lie in.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use object::elf::{GNU_PROPERTY_X86_FEATURE_1_AND, GNU_PROPERTY_X86_FEATURE_1_SHSTK};
use profiler_ebpf::unwind::{Arch, Kind};

use super::instruction::{Flow, Instruction};
use super::{Key, Role, Site, a64, x86};
use crate::image::{Elf, GoFunction, Image};
use crate::unwind::cfi;

/// Larger functions are not decoded.
const MAX_PIECE_BYTES: u64 = 4 << 20;

pub struct Code<'a> {
    pub image: &'a Image,
    pub elf: &'a Elf,
    pub arch: Arch,
    /// What the symbols with a size cover, sorted by start.
    sized: Vec<Range<u64>>,
    /// Whether it may run with x86's shadow stack.
    has_shadow_stack: bool,
}

/// A function, or a part that the compiler has moved out of one.
pub struct Piece {
    pub addresses: Range<u64>,
    pub is_go: bool,
    /// Whether an unwinder may resume in it, where no jump leads.
    pub has_handlers: bool,
    /// From each address on, whether the function has a frame on the stack.
    frames: Vec<(u64, bool)>,
}

impl Piece {
    /// Whether the stack pointer is known not to be the entry's.
    pub fn has_frame(&self, address: u64) -> bool {
        let after = self.frames.partition_point(|&(start, _)| start <= address);
        self.frames[..after].last().is_some_and(|&(_, has)| has)
    }
}

impl<'a> Code<'a> {
    pub fn new(image: &'a Image, mut sized: Vec<Range<u64>>) -> Result<Self> {
        let elf = image.elf().context("it is not an ELF file")?;
        let arch = elf.arch();
        let arch = arch.context("only x86-64 and arm64 code can be probed")?;
        sized.sort_unstable_by_key(|range| (range.start, range.end));
        Ok(Self {
            image,
            elf,
            arch,
            sized,
            has_shadow_stack: has_shadow_stack(image, elf),
        })
    }

    pub fn offset(&self, address: u64) -> Result<u64> {
        let offset = self.elf.offset(address);
        offset.with_context(|| format!("{address:#x} is not in the file"))
    }

    /// The bytes at `addresses`, as far as the file has them.
    pub fn bytes(&self, addresses: Range<u64>) -> Result<Vec<u8>> {
        let len = addresses.end.saturating_sub(addresses.start);
        ensure!(
            len <= MAX_PIECE_BYTES,
            "it has more than {} MiB of code",
            MAX_PIECE_BYTES >> 20
        );
        let mut bytes = vec![0; len as usize];
        let len = self.image.read(self.offset(addresses.start)?, &mut bytes);
        bytes.truncate(len);
        Ok(bytes)
    }

    pub fn decode(&self, bytes: &[u8], address: u64) -> Result<Instruction> {
        let decode = if self.arch.call_pushes {
            x86::decode
        } else {
            a64::decode
        };
        let mut instruction = decode(bytes, address)
            .with_context(|| format!("there is no instruction at {address:#x}"))?;
        // A kernel that emulates a call may leave the shadow stack out, and the return then faults.
        instruction.is_steppable &=
            !(self.has_shadow_stack && matches!(instruction.flow, Flow::Call(_)));
        Ok(instruction)
    }

    /// The instruction at `address`, which must be known to start one.
    pub fn instruction(&self, address: u64) -> Result<Instruction> {
        self.decode(&self.bytes(address..address.saturating_add(15))?, address)
    }

    /// The only way in which sites are made.
    pub fn site(&self, instruction: &Instruction, role: Role, key: Key) -> Result<Site> {
        ensure!(
            instruction.is_steppable,
            "the kernel cannot step over a probe on the instruction at {:#x}",
            instruction.address
        );
        Ok(Site {
            offset: self.offset(instruction.address)?,
            role,
            key,
            semaphore: None,
        })
    }

    /// The name of the function that holds `address`.
    pub fn name(&self, address: u64) -> String {
        match self.elf.offset(address) {
            Some(offset) => self.image.function(offset).name.to_string(),
            None => format!("{address:#x}"),
        }
    }

    /// Whether `address` is in a procedure linkage table.
    pub fn is_linkage(&self, address: u64) -> bool {
        let sections = crate::image::PLT_SECTIONS.iter();
        sections
            .filter_map(|name| self.elf.section(name))
            .any(|section| section.addresses.contains(&address))
    }

    pub fn go_function(&self, address: u64) -> Option<GoFunction> {
        let offset = self.elf.offset(address)?;
        let mut functions = self.image.go_functions(offset..offset.saturating_add(1));
        functions.find(|function| function.range.contains(&offset))
    }

    /// What the symbol that holds `address` covers.
    pub fn symbol(&self, address: u64) -> Option<Range<u64>> {
        let before = &self.sized[..self.sized.partition_point(|range| range.start <= address)];
        before.last().filter(|last| address < last.end).cloned()
    }

    /// The piece that holds `address`.
    pub fn piece(&self, address: u64) -> Result<Piece> {
        let offset = self.offset(address)?;
        let place = |other: u64| address.wrapping_add(other.wrapping_sub(offset));
        if let Some(function) = self.go_function(address) {
            let frames = function.frame_sizes.iter();
            return Ok(Piece {
                addresses: place(function.range.start)..place(function.range.end),
                is_go: true,
                // After `recover`, a function resumes at a call of `deferreturn`.
                has_handlers: !function.is_assembly,
                frames: (frames.map(|(range, size)| (place(range.start), *size != 0))).collect(),
            });
        }
        let (mut piece, bare) = (None, cfi::at_entry(&self.arch, 0));
        (self.image).visit_frames(offset..offset.saturating_add(1), |function| {
            if function.range.contains(&offset) {
                let mut frames = Vec::new();
                let context = &mut gimli::UnwindContext::new();
                cfi::rules(&self.arch, function, context, &mut |offset, rule| {
                    let differs = (rule.base, rule.cfa_offset) != (bare.base, bare.cfa_offset);
                    let has = rule.kind == Kind::INDIRECT || rule.kind == Kind::OFFSET && differs;
                    frames.push((place(offset), has));
                });
                piece = Some(Piece {
                    addresses: place(function.range.start)..place(function.range.end),
                    is_go: false,
                    has_handlers: function.entry.lsda().is_some(),
                    frames,
                });
            }
        });
        let by_symbol = || {
            Some(Piece {
                addresses: self.symbol(address)?,
                is_go: false,
                has_handlers: false,
                frames: Vec::new(),
            })
        };
        piece
            .or_else(by_symbol)
            .filter(|piece| piece.addresses.contains(&address))
            .with_context(|| format!("nothing says where the code at {address:#x} ends"))
    }
}

fn has_shadow_stack(image: &Image, elf: &Elf) -> bool {
    let mut words = [0u32; 64];
    if let Some(note) = elf.section(b".note.gnu.property") {
        let len = (note.offsets.end - note.offsets.start).min(256) as usize;
        image.read(
            note.offsets.start,
            &mut bytemuck::cast_slice_mut(&mut words)[..len],
        );
    }
    words.array_windows().any(|&[kind, len, features]| {
        (kind, len) == (GNU_PROPERTY_X86_FEATURE_1_AND, 4)
            && features & GNU_PROPERTY_X86_FEATURE_1_SHSTK != 0
    })
}
