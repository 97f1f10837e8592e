//! Finds all the code of an interpreter's loop. Compilers move the cold paths of a function far
//! away, and in a stripped file only the jumps to them say whose they are.

use std::ops::Range;

use profiler_ebpf::unwind::Arch;

use crate::image::Image;

const MAX_FUNCTION_BYTES: u64 = 1 << 20;
/// A part is jumped to in at least this many places within a page. A tail call has one target, and
/// bytes that only look like jumps have theirs anywhere.
const MIN_TARGETS: usize = 6;
const MAX_PARTS: usize = 8;

/// The file offsets of the function at the ELF `addresses`, and of the parts that were split off it.
pub fn parts(image: &Image, addresses: Range<u64>) -> Option<Vec<Range<u64>>> {
    let elf = image.elf()?;
    let start = elf.offset(addresses.start)?;
    let own = start..start.checked_add(addresses.end - addresses.start)?;
    let code = image.bytes(own.clone(), MAX_FUNCTION_BYTES)?;
    let outside = jumps(elf.arch()?, &code)
        .map(|distance| addresses.start.wrapping_add_signed(distance))
        .filter(|target| !addresses.contains(target));
    let mut targets: Vec<_> = outside.filter_map(|target| elf.offset(target)).collect();
    targets.sort_unstable();
    targets.dedup();

    let mut parts = vec![own];
    for &[first, .., last] in targets.array_windows::<MIN_TARGETS>() {
        let is_known = parts.iter().any(|part| part.contains(&first));
        if last - first < 4096 && !is_known && parts.len() < MAX_PARTS {
            image.visit_frames(first..first + 1, |function| {
                if function.range.contains(&first) && function.range.contains(&last) {
                    parts.push(function.range.clone());
                }
            });
        }
    }
    Some(parts)
}

/// Where the far jumps of `code` may lead, from its start.
fn jumps(arch: Arch, code: &[u8]) -> impl Iterator<Item = i64> {
    let is_x86 = arch == Arch::X86_64;
    (0..)
        .zip(code.array_windows())
        .filter_map(move |(at, bytes)| match *bytes {
            // `jmp` and `jcc` with 32 bits.
            [_, 0xe9, a, b, c, d] | [0x0f, 0x80..=0x8f, a, b, c, d] if is_x86 => {
                Some(at + 6 + i64::from(i32::from_le_bytes([a, b, c, d])))
            }
            // `b`, with 26 bits.
            [a, b, c, d @ 0x14..=0x17, ..] if !is_x86 && at % 4 == 0 => {
                Some(at + i64::from(i32::from_le_bytes([a, b, c, d]) << 6 >> 4))
            }
            _ => None,
        })
}
