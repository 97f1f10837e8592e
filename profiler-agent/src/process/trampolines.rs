//! Python's trampolines for x86-64, which it puts between its frames so that each has a name. They
//! keep no frame pointer, but are all alike: `Python/asm_trampoline.S`.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

/// `sub $8, %rsp; call *%rcx; add $8, %rsp; ret`.
const CODE: &[u8] = &[0x48, 0x83, 0xec, 8, 0xff, 0xd1, 0x48, 0x83, 0xc4, 8, 0xc3];

/// Memory that is filled with trampolines, in arenas.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Trampolines {
    /// Where the first has its `sub`, which may follow an `endbr64`.
    first: u8,
    /// The distance from one to the next.
    stride: u8,
}

impl Trampolines {
    const ARENA_BYTES: u64 = 64 << 10;

    /// What the thread `tid` has at `range`, if each arena of it begins with the same trampolines.
    pub(super) fn read(tid: u32, range: Range<u64>) -> Option<Self> {
        const MAX_ARENAS: u64 = 256;
        let len = range.end - range.start;
        if !len.is_multiple_of(Self::ARENA_BYTES) || len > MAX_ARENAS * Self::ARENA_BYTES {
            return None;
        }
        let memory = File::open(format!("/proc/{tid}/mem")).ok()?;
        let mut arenas = range.step_by(Self::ARENA_BYTES as usize).map(|start| {
            let mut bytes = [0; 255];
            memory.read_exact_at(&mut bytes, start).ok()?;
            let mut places = memchr::memmem::find_iter(&bytes, CODE);
            let (first, second) = (places.next().filter(|&at| at <= 4)?, places.next()?);
            Some(Self {
                first: first as u8,
                stride: (second - first) as u8,
            })
        });
        let found = arenas.next()??;
        arenas.all(|other| other == Some(found)).then_some(found)
    }

    /// How many bytes the instruction at `offset` of the mapping has pushed on its return address.
    pub fn pushed(self, offset: u64) -> i32 {
        let within = offset % Self::ARENA_BYTES % u64::from(self.stride);
        let is_framed = (4..10).contains(&within.wrapping_sub(self.first.into()));
        8 * i32::from(is_framed)
    }
}
