//! One step up a stack.

use bytemuck::{Pod, Zeroable};

use super::{Arch, Kind, Rule, Saved};

/// Room for the words of `struct pt_regs`. A power of two, so that a mask bounds an index for the verifier.
pub const REGISTERS: usize = 64;

/// No frame of code without rules is believed to be larger.
const LARGEST_FRAME: u64 = 1 << 20;

/// The stack of the interrupted thread.
pub trait Memory {
    /// The word at `address`.
    fn read(&self, address: u64) -> Option<u64>;
}

/// Why a walk ended.
#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, bytemuck::CheckedBitPattern)]
pub enum End {
    /// It reached the thread's outermost frame, or the thread has no user half.
    Root,
    /// The agent must go on: eBPF lacks a rule.
    Miss,
    /// The stack has more frames than are kept.
    Depth,
    /// The code has no rule that can be followed.
    NoRules,
    /// A frame lies where none can.
    BadFrame,
    /// A part of the stack could not be read, or was not copied.
    Unreadable,
    /// There was no room to hand the stack to the agent.
    NoRoom,
    /// The process is 32-bit, so only its frame pointers were followed.
    Compat,
    /// A return address is in no executable mapping.
    NoMapping,
    /// eBPF used the rules of code that has since been replaced.
    Stale,
}

/// A frame: where it is, and what is known of its registers.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Cursor {
    /// Values, or the addresses of values.
    pub registers: [u64; REGISTERS],
    /// A bit for each register that can be had.
    known: u64,
    /// A bit for each that is an address. Most saved registers are never needed, so none is read early.
    indirect: u64,
    /// An address within the frame's current instruction, which in a caller is the call.
    pub instruction: u64,
    /// What is left of a return address without its pointer authentication code.
    address_mask: u64,
    /// Not zero if the frame was reached through a frame pointer.
    chained: u64,
}

impl Cursor {
    /// Starts at `registers`, of which those with a bit in `known` are filled in.
    #[inline(always)]
    pub fn start(&mut self, arch: &Arch, known: u64, address_mask: u64) {
        (self.known, self.indirect, self.chained) = (known, 0, 0);
        (self.instruction, self.address_mask) = (self.registers[arch.pc as usize], address_mask);
    }

    /// The frame's entry in a call chain, which after the first holds return addresses.
    #[inline(always)]
    pub fn chain_entry(&self, depth: usize) -> u64 {
        self.instruction.wrapping_add((depth != 0).into())
    }

    /// The address below which the rest of the walk reads nothing.
    #[inline(always)]
    pub fn lowest_address(&mut self, arch: &Arch, memory: &impl Memory) -> u64 {
        // Saved registers are in frames that have been left, so they are read now.
        let fp = self.get(arch.fp, memory).unwrap_or(0);
        let _ = self.get(arch.extra, memory);
        self.get(arch.sp, memory).unwrap_or(fp)
    }

    /// Moves to the caller.
    #[inline(always)]
    pub fn step(&mut self, arch: &Arch, rule: &Rule, memory: &impl Memory) -> Result<(), End> {
        let (return_address, is_trusted) = match rule.kind {
            Kind::OFFSET | Kind::INDIRECT => (self.by_rule(arch, rule, memory)?, true),
            Kind::FRAME_POINTER | Kind::FRAME_CHAIN => {
                let is_trusted = rule.kind == Kind::FRAME_CHAIN;
                (self.by_frame_pointer(arch, is_trusted, memory)?, is_trusted)
            }
            Kind::SIGNAL => return self.out_of_signal(arch, memory),
            Kind::ROOT => return Err(End::Root),
            _ => return Err(End::NoRules),
        };
        self.instruction = (return_address & self.address_mask).wrapping_sub(1);
        match return_address {
            0 if is_trusted => Err(End::Root),
            0 => Err(End::BadFrame),
            _ => Ok(()),
        }
    }

    #[inline(always)]
    fn by_rule(&mut self, arch: &Arch, rule: &Rule, memory: &impl Memory) -> Result<u64, End> {
        let at = |base: u64, offset: i32| base.wrapping_add_signed(offset.into());
        let (fp_saved, extra_saved) = (Saved(rule.saved & 15), Saved(rule.saved >> 4));
        let sp = self.get(arch.sp, memory).unwrap_or(0);
        let mut cfa =
            if !arch.call_pushes && sp == 0 && rule.base == arch.sp && fp_saved == Saved::AT_CFA {
                // A frame pointer led here and left the stack pointer unknown, but it points at its own slot.
                at(self.get(arch.fp, memory)?, rule.fp_offset.wrapping_neg())
            } else {
                at(self.get(rule.base, memory)?, rule.cfa_offset)
            };
        if rule.kind == Kind::INDIRECT {
            cfa = at(memory.read(cfa).ok_or(End::Unreadable)?, rule.addend);
        }
        let return_address = if rule.return_register == Rule::ON_STACK {
            if cfa <= sp {
                return Err(End::BadFrame);
            }
            memory
                .read(at(cfa, rule.return_offset))
                .ok_or(End::Unreadable)?
        } else {
            self.get(rule.return_register, memory)?
        };

        let frame = if fp_saved == Saved::AT_FP || extra_saved == Saved::AT_FP {
            self.get(arch.fp, memory)?
        } else {
            0
        };
        for (register, saved, offset) in [
            (arch.fp, fp_saved, rule.fp_offset),
            (arch.extra, extra_saved, rule.extra_offset),
        ] {
            let slot = at(if saved == Saved::AT_FP { frame } else { cfa }, offset);
            if saved == Saved::LOST {
                self.known &= !bit(register);
            // On x86-64, rules for an epilogue still name the slots that it has popped.
            } else if saved != Saved::UNCHANGED && (slot >= sp || !arch.call_pushes) {
                self.set(register, slot, true);
            }
        }
        self.known &= bit(arch.fp) | bit(arch.extra);
        self.set(arch.sp, cfa, false);
        self.chained = 0;
        Ok(return_address)
    }

    #[inline(always)]
    fn by_frame_pointer(
        &mut self,
        arch: &Arch,
        is_trusted: bool,
        memory: &impl Memory,
    ) -> Result<u64, End> {
        let fp = self.get(arch.fp, memory)?;
        // The ABIs end a chain with zero, but a register that is no frame pointer may be zero too.
        if fp == 0 && (is_trusted || self.chained != 0) {
            return Err(End::Root);
        }
        let is_above = match self.get(arch.sp, memory) {
            Ok(sp) => fp.wrapping_sub(sp) < LARGEST_FRAME,
            Err(_) => true,
        };
        if fp & 7 != 0 || !(is_trusted || is_above) {
            return Err(End::BadFrame);
        }
        let return_address = memory.read(fp.wrapping_add(8)).ok_or(End::Unreadable)?;
        self.known = 0;
        self.set(arch.fp, fp, true);
        if arch.call_pushes {
            self.set(arch.sp, fp.wrapping_add(16), false);
        }
        self.chained = 1;
        Ok(return_address)
    }

    #[inline(always)]
    fn out_of_signal(&mut self, arch: &Arch, memory: &impl Memory) -> Result<(), End> {
        let frame = self.get(arch.sp, memory)?;
        self.known = 0;
        for (register, offset) in arch.signal_frame {
            let value = memory
                .read(frame.wrapping_add(offset.into()))
                .ok_or(End::Unreadable)?;
            self.set(register, value, false);
        }
        (self.instruction, self.chained) = (self.registers[arch.pc as usize], 0);
        Ok(())
    }

    #[inline(always)]
    fn get(&mut self, register: u8, memory: &impl Memory) -> Result<u64, End> {
        if self.known & bit(register) == 0 {
            return Err(End::NoRules);
        }
        let slot = &mut self.registers[register as usize % REGISTERS];
        if self.indirect & bit(register) != 0 {
            *slot = memory.read(*slot).ok_or(End::Unreadable)?;
            self.indirect &= !bit(register);
        }
        Ok(*slot)
    }

    #[inline(always)]
    fn set(&mut self, register: u8, word: u64, is_address: bool) {
        self.registers[register as usize] = word;
        self.known |= bit(register);
        self.indirect = self.indirect & !bit(register) | if is_address { bit(register) } else { 0 };
    }
}

#[inline(always)]
fn bit(register: u8) -> u64 {
    1 << (register & 63)
}
