//! Finds the end of a block of A64 code.
//!
//! A block ends at each instruction for which the trace unit sends an atom: a *P0 instruction* in
//! Arm's words. The encodings are in the Arm ARM, "Branches, Exception Generating and System
//! instructions".

use super::TraceError;
use super::block::{Exit, Shape};

/// The size of every instruction.
pub(super) const INSTRUCTION_BYTES: u64 = 4;

/// Describes the block at the start of `code`, taking instructions that start before `limit`.
pub(super) fn scan(traces_waits: bool, code: &[u8], limit: usize) -> Result<Shape, TraceError> {
    let most = limit.div_ceil(4).min(u8::MAX.into());
    let (mut instructions, mut end) = (0u8, None);
    for &word in code.as_chunks().0.iter().take(most) {
        instructions += 1;
        end = classify(u32::from_le_bytes(word), traces_waits);
        if end.is_some() {
            break;
        }
    }
    if instructions == 0 {
        return Err(TraceError::MissingCode);
    }
    let (exit, distance) = end.unwrap_or((Exit::Fall, 1));
    Ok(Shape {
        displacement: (distance - 1) * 4,
        bytes: u16::from(instructions) * 4,
        last_instruction_bytes: 4,
        instructions,
        exit,
    })
}

/// Returns how `word` ends a block, and how many instructions from itself a direct target is.
#[inline]
pub(crate) fn classify(word: u32, traces_waits: bool) -> Option<(Exit, i32)> {
    let is = |mask, value| word & mask == value;
    if !is(0x1c00_0000, 0x1400_0000) {
        return None;
    }
    let signed = |low: u32, bits: u32| (word << (32 - low - bits)) as i32 >> (32 - bits);
    let undirected = |exit| (exit, 1);
    Some(match word >> 24 {
        0x14..=0x17 => (Exit::Jump, signed(0, 26)),
        0x94..=0x97 if signed(0, 26) == 1 => (Exit::ZeroLengthCall, 1),
        0x94..=0x97 => (Exit::Call, signed(0, 26)),
        // B.cond and BC.cond; CBZ and CBNZ.
        0x54 | 0x34 | 0x35 | 0xb4 | 0xb5 => (Exit::Conditional, signed(5, 19)),
        // TBZ and TBNZ.
        0x36 | 0x37 | 0xb6 | 0xb7 => (Exit::Conditional, signed(5, 14)),
        // CB<cc>, of FEAT_CMPBR.
        0x74 | 0x75 | 0xf4 | 0xf5 => (Exit::Conditional, signed(5, 9)),
        // RETAASPPC and RETABSPPC.
        0x55 if is(0x00c0_001f, 0x1f) => undirected(Exit::Return),
        // To a register, with or without pointer authentication.
        0xd6 | 0xd7 if is(0x001f_0000, 0x001f_0000) => undirected(match word >> 21 & 0xf {
            0 | 8 => Exit::IndirectJump,
            1 | 9 => Exit::IndirectCall,
            2 => Exit::Return,
            4 => Exit::TrapReturn,
            _ => return None,
        }),
        // ISB and TSTART.
        0xd5 if is(0xffff_f0ff, 0xd503_30df) || is(0xffff_ffe0, 0xd523_3060) => {
            undirected(Exit::Waypoint)
        }
        // WFE and WFI; WFET and WFIT.
        0xd5 if traces_waits && (is(0xffff_ffdf, 0xd503_205f) || is(0xffff_ffc0, 0xd503_1000)) => {
            undirected(Exit::Waypoint)
        }
        // SVC, BRK and the like: an exception packet reports them.
        _ => return None,
    })
}
