//! The instructions of a piece of code, with proof that they are instructions.
//!
//! A breakpoint inside an instruction or in data would crash the program. So control flow is followed
//! from a known start. Only where that cannot reach everything, as with a `switch` or an exception
//! handler, is the whole piece swept. The sweep must then end exactly at the piece's end, meet nothing
//! that looks like data, and agree with every branch.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};

use super::code::{Code, Piece};
use super::instruction::{Flow, Instruction, Reference, Stack, Via};

/// How many instructions before an indirect jump are searched for its meaning.
const LOOK_BACK: usize = 24;

pub struct Body {
    pub piece: Piece,
    instructions: BTreeMap<u64, Instruction>,
}

impl Body {
    /// The code that can run from `start` on, within its piece.
    pub fn from(code: &Code<'_>, start: u64) -> Result<Self> {
        Self::decode(code, code.piece(start)?, start, false)
    }

    /// All of the piece that holds `address`, which need not start an instruction.
    pub fn around(code: &Code<'_>, address: u64) -> Result<Self> {
        let piece = code.piece(address)?;
        let start = piece.addresses.start;
        Self::decode(code, piece, start, true)
    }

    fn decode(code: &Code<'_>, piece: Piece, start: u64, is_whole: bool) -> Result<Self> {
        let addresses = piece.addresses.clone();
        let bytes = code.bytes(addresses.clone())?;
        let decode = |address: u64| {
            let rest = bytes.get((address - addresses.start) as usize..);
            code.decode(rest.unwrap_or_default(), address)
        };
        let mut body = Self {
            piece,
            instructions: BTreeMap::new(),
        };
        body.follow(vec![start], decode)?;
        let is_inner = |address| address != addresses.start && addresses.contains(&address);
        let hides_code = |instruction: &Instruction| match instruction.flow {
            Flow::IndirectJump(via) => via != Via::Slot,
            _ => {
                matches!(instruction.reference, Some(Reference::Address(label)) if is_inner(label))
            }
        };
        let has_jumps = || {
            body.iter()
                .any(|one| matches!(one.flow, Flow::IndirectJump(_)))
        };
        // Assembly that takes an address within itself may have a table there, but it has no frame
        // that `__builtin_setjmp` could come back to.
        let is_compiled = || body.iter().any(|one| matches!(one.flow, Flow::Call(_)));
        let is_open = body.iter().any(hides_code) && (has_jumps() || is_compiled());
        if is_whole || is_open || body.piece.has_handlers {
            body.sweep(decode)?;
            let targets = body.iter().filter_map(Instruction::target).collect();
            body.follow(targets, decode)?;
        }
        body.check()?;
        Ok(body)
    }

    fn follow(
        &mut self,
        mut pending: Vec<u64>,
        decode: impl Fn(u64) -> Result<Instruction>,
    ) -> Result<()> {
        while let Some(address) = pending.pop() {
            if self.piece.addresses.contains(&address) && self.at(address).is_none() {
                let instruction = decode(address)?;
                pending.extend(instruction.target());
                pending.extend(instruction.continues().then(|| instruction.end()));
                self.instructions.insert(address, instruction);
            }
        }
        Ok(())
    }

    fn sweep(&mut self, decode: impl Fn(u64) -> Result<Instruction>) -> Result<()> {
        // arm64 keeps constants among the code, after what loads them.
        let mut constants = BTreeMap::new();
        let mut address = self.piece.addresses.start;
        while address < self.piece.addresses.end {
            if let Some(&size) = constants.get(&address) {
                // Only the way past a call that never returns leads into one.
                let end = address.saturating_add(size);
                (address..end).for_each(|inside| _ = self.instructions.remove(&inside));
                address = end;
                continue;
            }
            let instruction = decode(address)?;
            ensure!(
                !instruction.is_implausible || self.at(address).is_some(),
                "it seems to have data among its instructions, at {address:#x}"
            );
            if let Some(Reference::Data(constant, size @ 4..)) = instruction.reference {
                let known = constants.entry(constant).or_default();
                *known = u64::from(size).max(*known);
            }
            self.instructions.insert(address, instruction);
            address = instruction.end();
        }
        Ok(())
    }

    fn check(&self) -> Result<()> {
        for (one, next) in self.iter().zip(self.iter().skip(1)) {
            ensure!(
                one.end() <= next.address || one.is_locked && next.address == one.address + 1,
                "its instructions overlap at {:#x}",
                next.address
            );
        }
        for instruction in self.iter() {
            if let Some(Reference::Data(address, _)) = instruction.reference {
                ensure!(
                    self.holding(address).is_none(),
                    "it has data among its instructions, at {address:#x}"
                );
            }
        }
        Ok(())
    }

    /// In the order of their addresses.
    pub fn iter(&self) -> impl DoubleEndedIterator<Item = &Instruction> + ExactSizeIterator {
        self.instructions.values()
    }

    pub fn at(&self, address: u64) -> Option<&Instruction> {
        self.instructions.get(&address)
    }

    /// The instruction that has a byte at `address`.
    pub fn holding(&self, address: u64) -> Option<&Instruction> {
        let (_, last) = self.instructions.range(..=address).next_back()?;
        (address < last.end()).then_some(last)
    }

    /// The instructions from `address` on, while no branch is taken.
    pub fn run(&self, address: u64) -> impl Iterator<Item = &Instruction> {
        std::iter::successors(self.at(address), |last| {
            self.at(last.end()).filter(|_| last.continues())
        })
    }

    /// The last instruction, if a thread runs on from it into whatever follows the piece.
    pub fn overrun(&self, code: &Code<'_>) -> Option<&Instruction> {
        let last = self.iter().next_back()?;
        // A call at the end never returns.
        let busy = self.iter().rfind(|one| !one.is_idle).unwrap_or(last);
        let runs_on = matches!(busy.flow, Flow::Next | Flow::Branch(_));
        // Compiled code that ends with its frame still there cannot be reached. Assembly may start a
        // new FDE within a function.
        let is_meant = !self.piece.has_frame(last.address)
            || code
                .symbol(last.address)
                .is_some_and(|own| own.contains(&last.end()));
        (runs_on && !self.piece.is_go && is_meant).then_some(last)
    }

    /// Whether an indirect jump stays in the function, as that of a `switch` does.
    pub fn stays(&self, code: &Code<'_>, jump: &Instruction, via: Via) -> bool {
        let before = || {
            let before = self
                .instructions
                .range(..jump.address)
                .rev()
                .take(LOOK_BACK);
            before
                .map(|(_, one)| one)
                .take_while(|one| matches!(one.flow, Flow::Next | Flow::Branch(_)))
        };
        let is_switch = match via {
            Via::Slot => return false,
            Via::Switch => true,
            // Go's compiler makes no indirect tail calls.
            _ if self.piece.is_go => self.piece.has_handlers,
            // A table that needs no relocation holds distances, to which a base is added.
            Via::Register(register) => before()
                .find_map(|one| one.writes.filter(|&(written, _)| written == register))
                .is_some_and(|(_, is_sum)| is_sum),
            Via::Array(table) => {
                let bytes = code
                    .bytes(table..table.saturating_add(32))
                    .unwrap_or_default();
                let mut targets = bytes
                    .as_chunks()
                    .0
                    .iter()
                    .map(|word| u64::from_le_bytes(*word));
                let inside = self.piece.addresses.start + 1..self.piece.addresses.end;
                targets.any(|target| inside.contains(&target))
            }
            Via::Memory => false,
        };
        // Some compilers leave epilogues out of their call frame information.
        let has_epilogue = || {
            let mut straight = before().take_while(|one| one.flow == Flow::Next);
            straight.any(|one| one.stack == Stack::Frees)
        };
        is_switch || self.piece.has_frame(jump.address) && !has_epilogue()
    }
}
