//! Decodes A64 instructions. The encodings are in the Arm ARM, "A64 instruction set encoding".

use super::instruction::{Flow, Instruction, Reference, Stack, Via};
use crate::trace::{Exit, classify_a64};

const SP: u32 = 31;

/// The instruction at the start of `bytes`, which are at `address`.
pub fn decode(bytes: &[u8], address: u64) -> Option<Instruction> {
    let word = u32::from_le_bytes(*bytes.first_chunk().filter(|_| address.is_multiple_of(4))?);
    let is = |mask, value| word & mask == value;
    let (written, base) = (word & 31, word >> 5 & 31);
    let flow = flow(word, address);
    let is_literal = is(0x3b00_0000, 0x1800_0000);
    let near = address.wrapping_add_signed(i64::from((word << 8) as i32 >> 13) * 4);
    let reference = if is_literal {
        let size = if word >> 30 == 2 && !is(1 << 26, 1 << 26) {
            4
        } else {
            4 << (word >> 30)
        };
        Some(Reference::Data(near, size))
    } else {
        let taken = near.wrapping_add((word >> 29 & 3).into());
        is(0x9f00_0000, 0x1000_0000).then_some(Reference::Address(taken))
    };

    // A pair or one register, with the address written back.
    let is_indexed = is(0x3a80_0000, 0x2880_0000) || is(0x3b20_0400, 0x3800_0400);
    // ADD or SUB of a constant or an extended register, and AND of a constant.
    let is_arithmetic = is(0xbf00_0000, 0x9100_0000)
        || is(0xbfe0_0000, 0x8b20_0000)
        || is(0xff80_0000, 0x9200_0000);
    let stack = match (is_indexed && base == SP, is_arithmetic && written == SP) {
        (true, _) if is(1 << 22, 1 << 22) => Stack::Frees,
        (_, true) if is(1 << 30, 0) => Stack::Frees,
        (false, false) => Stack::Keeps,
        _ => Stack::Changes,
    };
    let is_system = is(0x1c00_0000, 0x1400_0000);
    let is_store = is(0x0ac0_0000, 0x0800_0000);
    let is_idle = word == 0xd503_201f || is(0xffff_ff3f, 0xd503_241f);
    Some(Instruction {
        address,
        len: 4,
        flow,
        stack,
        writes: (!is_system && !is_store).then_some((written as u8, word >> 24 == 0x8b)),
        reference,
        // By `arm_probe_decode_insn` in the kernel's `arch/arm64/kernel/probes/decode-insn.c`.
        is_steppable: match flow {
            Flow::Stop => false,
            // Not with pointer authentication, and not BC.cond or CB<cc>.
            Flow::Return | Flow::IndirectJump(_) | Flow::Call(None) => is(0xff9f_fc1f, 0xd61f_0000),
            Flow::Branch(_) => is(0xff00_0010, 0x5400_0000) || is(0x7c00_0000, 0x3400_0000),
            Flow::Jump(_) | Flow::Call(_) => true,
            // PACIASP and PACIBSP, and a read of the thread pointer.
            _ if is_system => {
                is_idle || is(0xffff_ffbf, 0xd503_233f) || is(0xffff_ffe0, 0xd53b_d040)
            }
            // No exclusive access, and no part of a copy of memory.
            _ => !is_literal && !is(0x3f00_0000, 0x0800_0000) && !is(0x3b20_0c00, 0x1900_0400),
        },
        is_idle,
        is_locked: false,
        is_implausible: false,
    })
}

fn flow(word: u32, address: u64) -> Flow {
    let Some((exit, distance)) = classify_a64(word, false) else {
        // UDF, BRK and HLT.
        let traps = word >> 16 == 0 || matches!(word & 0xffe0_001f, 0xd420_0000 | 0xd440_0000);
        return if traps { Flow::Stop } else { Flow::Next };
    };
    let target = address.wrapping_add_signed(i64::from(distance) * 4);
    match exit {
        Exit::Conditional => Flow::Branch(target),
        Exit::Jump => Flow::Jump(target),
        Exit::Call | Exit::ZeroLengthCall => Flow::Call(Some(target)),
        Exit::IndirectCall => Flow::Call(None),
        Exit::IndirectJump => Flow::IndirectJump(Via::Register((word >> 5 & 31) as u8)),
        Exit::Return => Flow::Return,
        Exit::Waypoint => Flow::Next,
        _ => Flow::Stop,
    }
}
