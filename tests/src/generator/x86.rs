//! Reads blocks from the files that a program has mapped. They are x86, unless [`a64`] says not.

use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use iced_x86::{Decoder, DecoderOptions, FlowControl, Mnemonic};

use super::{Block, Exit, Mapping, a64};

/// Executable mappings with the contents of their files.
#[derive(Default)]
pub struct Code {
    /// 32 or 64, as the first file has it.
    pub bitness: u32,
    pub mappings: Vec<Mapping>,
    files: Vec<Vec<u8>>,
}

/// The class of an ELF file: 32 or 64.
pub fn bitness(file: &[u8]) -> Option<u32> {
    match object::FileKind::parse(file).ok()? {
        object::FileKind::Elf32 => Some(32),
        object::FileKind::Elf64 => Some(64),
        _ => None,
    }
}

impl Code {
    pub fn map(&mut self, mapping: Mapping) -> Result<()> {
        let path = mapping.path.display();
        let overlaps = |old: &Mapping| {
            old.start < mapping.start + mapping.length && mapping.start < old.start + old.length
        };
        ensure!(
            !self.mappings.iter().any(overlaps),
            "{path} replaces other code at {:#x}, which a log cannot describe",
            mapping.start
        );
        let file = std::fs::read(&mapping.path).with_context(|| format!("reading {path}"))?;
        if self.files.is_empty() {
            self.bitness = bitness(&file).with_context(|| format!("{path} is not an ELF file"))?;
        }
        self.files.push(file);
        self.mappings.push(mapping);
        Ok(())
    }

    pub fn is_a64(&self) -> bool {
        self.files.first().is_some_and(|file| a64::is_a64(file))
    }

    fn bytes(&self, range: &Range<u64>) -> Option<&[u8]> {
        self.mappings
            .iter()
            .zip(&self.files)
            .find_map(|(mapping, file)| {
                let within = range
                    .start
                    .checked_sub(mapping.start)
                    .filter(|at| *at < mapping.length)?;
                let rest = file.get((mapping.offset + within) as usize..)?;
                rest.get(..range.end.checked_sub(range.start)? as usize)
            })
    }

    /// The block at `range`, and whether its last instruction is a string operation with `rep`.
    pub fn block(&self, range: Range<u64>) -> Result<(Block, bool)> {
        let bytes = self.bytes(&range);
        let bytes =
            bytes.with_context(|| format!("the code at {:#x} is in no file", range.start))?;
        if self.is_a64() {
            return Ok((a64::block(bytes, range.start)?, false));
        }
        let (mut addresses, mut exit, mut repeats) = (Vec::new(), Exit::Fall, false);
        for instruction in Decoder::with_ip(self.bitness, bytes, range.start, DecoderOptions::NONE)
        {
            let (address, target) = (instruction.ip(), instruction.near_branch_target());
            ensure!(
                exit == Exit::Fall,
                "the block at {:#x} goes on after a branch",
                range.start
            );
            addresses.push(address);
            repeats = instruction.is_string_instruction()
                && (instruction.has_rep_prefix() || instruction.has_repne_prefix());
            exit = match instruction.flow_control() {
                _ if matches!(instruction.mnemonic(), Mnemonic::Syscall | Mnemonic::Int) => {
                    Exit::Syscall
                }
                FlowControl::Next => Exit::Fall,
                FlowControl::ConditionalBranch => Exit::Conditional(target),
                FlowControl::UnconditionalBranch => Exit::Jump(target),
                FlowControl::Call => Exit::Call(target),
                FlowControl::IndirectBranch => Exit::IndirectJump,
                FlowControl::IndirectCall => Exit::IndirectCall,
                FlowControl::Return => Exit::Return,
                other => bail!("the instruction at {address:#x} is not supported: {other:?}"),
            };
        }
        ensure!(
            !addresses.is_empty(),
            "the block at {:#x} is empty",
            range.start
        );
        let end = range.end;
        Ok((
            Block {
                addresses,
                end,
                exit,
            },
            repeats,
        ))
    }
}
