//! Where a call starts, and where its arguments are then.

use anyhow::{Context, Result};
use profiler_ebpf::unwind::Arch;

use super::Operand;
use super::body::Body;
use super::instruction::{Flow, Instruction, Stack};

/// The most instructions that an entry is moved by.
const MAX_SKIPPED: usize = 12;
/// The most instructions with which Go saves the arguments, grows the stack and restores them.
const MAX_GROWTH: usize = 80;

/// The words of `struct pt_regs` that hold integer arguments on x86-64. The System V ABI has `rdi`,
/// `rsi`, `rdx`, `rcx`, `r8` and `r9`. Go's has `rax`, `rbx`, `rcx`, `rdi`, `rsi` and `r8` to `r11`.
const X86_C: [u8; 6] = [14, 13, 12, 11, 9, 8];
const X86_GO: [u8; 9] = [10, 5, 11, 14, 13, 9, 8, 7, 6];

pub struct Entry {
    /// Every call passes it before anything that takes time, with the stack as it was at the start.
    pub instruction: Instruction,
    /// Whether a jump to the function's start is only Go's second try with a larger stack.
    pub is_past_check: bool,
}

impl Entry {
    /// The entry of the function at `start`. Nothing before it changes a register that
    /// `has_arguments`.
    pub fn find(body: &Body, start: u64, has_arguments: bool) -> Result<Self> {
        let past_check = body.piece.is_go.then(|| past_check(body, start)).flatten();
        let is_target = |address| body.iter().any(|one| one.target() == Some(address));
        let mut instruction = *body
            .at(past_check.unwrap_or(start))
            .context("it has no code")?;
        for &next in body.run(instruction.end()).take(MAX_SKIPPED) {
            // The kernel must step `endbr64`, in a second trap, but emulates the `push` after it.
            let is_better = instruction.is_idle && next.is_steppable;
            let is_harmless = instruction.flow == Flow::Next
                && instruction.stack == Stack::Keeps
                && (instruction.is_idle || !has_arguments);
            if instruction.is_steppable && !is_better || !is_harmless || is_target(next.address) {
                break;
            }
            instruction = next;
        }
        Ok(Self {
            instruction,
            is_past_check: past_check.is_some(),
        })
    }
}

/// The address after Go's check of the stack, which starts the function again if it fails.
fn past_check(body: &Body, start: u64) -> Option<u64> {
    let restarts = |address| {
        let growth = || body.run(address).take(MAX_GROWTH);
        growth().all(|one| !matches!(one.flow, Flow::Branch(_)))
            && growth().any(|one| matches!(one.flow, Flow::Call(_)))
            && growth().any(|one| one.flow == Flow::Jump(start))
    };
    let prologue = body.run(start).take(MAX_SKIPPED);
    prologue
        .take_while(|one| one.stack == Stack::Keeps)
        .filter(|one| matches!(one.flow, Flow::Branch(to) if restarts(to)))
        .last()
        .map(Instruction::end)
}

/// Where integer argument `number`, counted from 1, is at a function's entry.
pub fn argument(arch: &Arch, is_go: bool, number: u8) -> Result<Operand> {
    let registers: Vec<u8> = match (arch.call_pushes, is_go) {
        (true, false) => X86_C.into(),
        (true, true) => X86_GO.into(),
        (false, false) => (0..8).collect(),
        (false, true) => (0..16).collect(),
    };
    let index = usize::from(number).checked_sub(1);
    let index = index.context("arguments count from 1")?;
    let on_stack = || (index - registers.len()) as i32 + i32::from(arch.call_pushes);
    let (base, displacement, is_indirect) = match registers.get(index) {
        Some(&register) => (register, 0, false),
        None if is_go => anyhow::bail!("Go passes only {} arguments in registers", registers.len()),
        None => (arch.sp, 8 * on_stack(), true),
    };
    Ok(Operand {
        base: Some(base),
        displacement,
        is_indirect,
        bytes: 8,
    })
}
