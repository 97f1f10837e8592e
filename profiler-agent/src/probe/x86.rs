//! Decodes x86-64 instructions.

use iced_x86::{
    Code, Decoder, DecoderOptions, EncodingKind, FlowControl, Mnemonic, OpKind, Register,
};

use super::instruction::{Flow, Instruction, Reference, Stack, Via};

/// The instruction at the start of `bytes`, which are at `address`.
pub fn decode(bytes: &[u8], address: u64) -> Option<Instruction> {
    let decoded = Decoder::with_ip(64, bytes, address, DecoderOptions::NONE).decode();
    if decoded.is_invalid() {
        return None;
    }
    let (bytes, mnemonic) = (&bytes[..decoded.len()], decoded.mnemonic());
    let is_register =
        |operand| operand < decoded.op_count() && decoded.op_kind(operand) == OpKind::Register;
    let only_reads = matches!(
        mnemonic,
        Mnemonic::Cmp | Mnemonic::Test | Mnemonic::Bt | Mnemonic::Push | Mnemonic::Jmp
    );
    let written = (is_register(0) && !only_reads).then(|| decoded.op0_register().full_register());
    let is_sum = match mnemonic {
        Mnemonic::Add => is_register(1),
        Mnemonic::Lea => decoded.memory_index() != Register::None,
        _ => false,
    };
    let flow = flow(&decoded);
    let reference = decoded.is_ip_rel_memory_operand().then(|| match mnemonic {
        Mnemonic::Lea => Reference::Address(decoded.ip_rel_memory_address()),
        _ => Reference::Data(decoded.ip_rel_memory_address(), 1),
    });
    Some(Instruction {
        address,
        len: bytes.len() as u8,
        flow,
        stack: match mnemonic {
            Mnemonic::Pop | Mnemonic::Leave => Stack::Frees,
            Mnemonic::Add if written == Some(Register::RSP) => Stack::Frees,
            Mnemonic::Call | Mnemonic::Ret => Stack::Keeps,
            _ if written == Some(Register::RSP) || decoded.is_stack_instruction() => Stack::Changes,
            _ => Stack::Keeps,
        },
        writes: written.map(|register| (register as u8, is_sum)),
        reference,
        is_steppable: flow != Flow::Stop && is_steppable(&decoded, bytes),
        is_idle: matches!(mnemonic, Mnemonic::Nop | Mnemonic::Endbr64),
        is_locked: bytes[0] == 0xf0,
        is_implausible: bytes == [0, 0] || decoded.is_privileged() && flow != Flow::Stop,
    })
}

fn flow(decoded: &iced_x86::Instruction) -> Flow {
    let target = decoded.near_branch_target();
    match decoded.flow_control() {
        FlowControl::UnconditionalBranch => Flow::Jump(target),
        FlowControl::ConditionalBranch => Flow::Branch(target),
        _ if decoded.mnemonic() == Mnemonic::Xbegin => Flow::Branch(target),
        FlowControl::Call if decoded.is_call_near() => Flow::Call(Some(target)),
        FlowControl::IndirectCall => Flow::Call(None),
        FlowControl::Return if decoded.mnemonic() == Mnemonic::Ret => Flow::Return,
        FlowControl::Return | FlowControl::Exception => Flow::Stop,
        FlowControl::IndirectBranch => Flow::IndirectJump(match decoded.op0_kind() {
            _ if decoded.segment_prefix() == Register::DS => Via::Switch,
            OpKind::Register => Via::Register(decoded.op0_register() as u8),
            _ if decoded.is_ip_rel_memory_operand() => Via::Slot,
            _ if decoded.memory_base() == Register::None => {
                Via::Array(decoded.memory_displacement64())
            }
            _ => Via::Memory,
        }),
        _ if matches!(decoded.code(), Code::Int3 | Code::Hlt) => Flow::Stop,
        _ => Flow::Next,
    }
}

/// By `uprobe_init_insn` and `branch_setup_xol_ops` in the kernel's `arch/x86/kernel/uprobes.c`.
fn is_steppable(decoded: &iced_x86::Instruction, bytes: &[u8]) -> bool {
    let is_prefix = |byte: &&u8| matches!(byte, 0x26 | 0x2e | 0x36 | 0x3e | 0x40..=0x4f | 0x64..=0x67 | 0xf0 | 0xf2 | 0xf3);
    let (prefixes, opcode) = bytes.split_at(bytes.iter().take_while(is_prefix).count());
    let has = |any: &[u8]| prefixes.iter().any(|prefix| any.contains(prefix));
    // The kernel looks a vector instruction's opcode up as if it were an ordinary one, so it would
    // take some for branches, and skip them.
    decoded.encoding() == EncodingKind::Legacy
        && !has(&[0x26, 0x2e, 0x36, 0x3e, 0xf0])
        && !decoded.is_privileged()
        // Each round of a repeated one would trap.
        && !decoded.is_string_instruction()
        && match decoded.flow_control() {
            FlowControl::Next => !matches!(opcode, [0x8e, ..] | [0x0f, 0x00 | 0x01 | 0xae, ..]),
            FlowControl::Call => decoded.is_call_near() && !has(&[0x66]),
            FlowControl::Interrupt | FlowControl::XbeginXabortXend => false,
            _ => !has(&[0x66]),
        }
}
