//! Finds the end of a block of x86 code.
//!
//! The classes are those of the Intel SDM, volume 3, "Change of Flow Instruction (COFI) Tracing".

use iced_x86::{Decoder, DecoderError, DecoderOptions, FlowControl, Instruction, Mnemonic, OpKind};

use super::TraceError;
use super::block::{Exit, Shape};

/// Describes the block at the start of `code`, taking instructions that start before `limit`.
pub(super) fn scan(bitness: u32, code: &[u8], limit: usize) -> Result<Shape, TraceError> {
    let mut decoder = Decoder::new(bitness, code, DecoderOptions::NO_INVALID_CHECK);
    let mut instruction = Instruction::default();
    let mut shape = Shape {
        displacement: 0,
        bytes: 0,
        last_instruction_bytes: 0,
        instructions: 0,
        exit: Exit::Fall,
    };
    while usize::from(shape.bytes) < limit && shape.instructions < u8::MAX {
        decoder.decode_out(&mut instruction);
        let exit = match classify(&instruction) {
            Some(exit) => exit,
            // The program may never get this far: an interrupt or a fault can come first.
            None if shape.instructions > 0 => break,
            None if decoder.last_error() == DecoderError::NoMoreBytes => {
                return Err(TraceError::MissingCode);
            }
            None => return Err(TraceError::BadInstruction),
        };
        shape.last_instruction_bytes = instruction.len() as u8;
        shape.bytes += instruction.len() as u16;
        shape.instructions += 1;
        if exit != Exit::Fall {
            shape.exit = exit;
            if matches!(exit, Exit::Conditional | Exit::Jump | Exit::Call) {
                let target = instruction.near_branch_target();
                shape.displacement = target.wrapping_sub(instruction.next_ip()) as i32;
            }
            break;
        }
    }
    Ok(shape)
}

/// Returns how `instruction` ends a block, or `None` if it cannot be followed.
#[inline]
fn classify(instruction: &Instruction) -> Option<Exit> {
    let flow = instruction.flow_control();
    if flow == FlowControl::Next {
        return Some(Exit::Fall);
    }
    // A 16-bit branch truncates the address, so its target depends on where the code is mapped.
    if instruction.is_invalid() || instruction.op0_kind() == OpKind::NearBranch16 {
        return None;
    }
    Some(match instruction.mnemonic() {
        _ if flow == FlowControl::ConditionalBranch => Exit::Conditional,
        Mnemonic::Jmp if instruction.is_jmp_short_or_near() => Exit::Jump,
        Mnemonic::Jmp if instruction.is_jmp_near_indirect() => Exit::IndirectJump,
        Mnemonic::Call if instruction.is_call_near() => {
            if instruction.near_branch_target() == instruction.next_ip() {
                Exit::ZeroLengthCall
            } else {
                Exit::Call
            }
        }
        Mnemonic::Call if instruction.is_call_near_indirect() => Exit::IndirectCall,
        Mnemonic::Ret => Exit::Return,
        Mnemonic::Jmp => Exit::FarJump,
        Mnemonic::Call
        | Mnemonic::Int
        | Mnemonic::Int1
        | Mnemonic::Int3
        | Mnemonic::Into
        | Mnemonic::Syscall
        | Mnemonic::Sysenter => Exit::Trap,
        Mnemonic::Retf
        | Mnemonic::Iret
        | Mnemonic::Iretd
        | Mnemonic::Iretq
        | Mnemonic::Uiret
        | Mnemonic::Erets
        | Mnemonic::Eretu
        | Mnemonic::Sysret
        | Mnemonic::Sysretq
        | Mnemonic::Sysexit
        | Mnemonic::Sysexitq => Exit::TrapReturn,
        Mnemonic::Vmlaunch | Mnemonic::Vmresume => Exit::GuestEntry,
        // XBEGIN, UD2, VMCALL and the like: when they divert the program, an event reports it.
        _ => Exit::Fall,
    })
}
