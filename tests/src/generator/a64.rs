//! Reads blocks of A64 code.

use anyhow::{Result, bail, ensure};

use super::{Block, Exit};

/// Whether `file` is a little-endian ELF file for AArch64.
pub fn is_a64(file: &[u8]) -> bool {
    file.get(18..20) == Some(&object::elf::EM_AARCH64.to_le_bytes())
}

/// The block that `code` is, at `start`.
pub fn block(code: &[u8], start: u64) -> Result<Block> {
    let (mut addresses, mut exit) = (Vec::new(), Exit::Fall);
    for (address, word) in (start..).step_by(4).zip(code.as_chunks().0) {
        ensure!(
            exit == Exit::Fall,
            "the block at {start:#x} goes on after a branch"
        );
        addresses.push(address);
        let word = u32::from_le_bytes(*word);
        let target = |lowest: u32, width: u32| {
            let field = i64::from(word >> lowest) << (64 - width) >> (64 - width);
            address.wrapping_add_signed(4 * field)
        };
        exit = match word {
            _ if word >> 26 == 0b00_0101 => Exit::Jump(target(0, 26)),
            _ if word >> 26 == 0b10_0101 => Exit::Call(target(0, 26)),
            // B.cond, CBZ and CBNZ; then TBZ and TBNZ.
            _ if word >> 24 == 0x54 || word >> 25 & 0x3f == 0x1a => {
                Exit::Conditional(target(5, 19))
            }
            _ if word >> 25 & 0x3f == 0x1b => Exit::Conditional(target(5, 14)),
            _ if word & !0x3e0 == 0xd61f_0000 => Exit::IndirectJump,
            _ if word & !0x3e0 == 0xd63f_0000 => Exit::IndirectCall,
            _ if word & !0x3e0 == 0xd65f_0000 => Exit::Return,
            0xd400_0001 => Exit::Syscall,
            // Authenticated branches, other traps, and ISB.
            _ if matches!(word >> 24, 0xd4 | 0xd6 | 0xd7) || word & !0xf00 == 0xd503_30df => {
                bail!("the instruction at {address:#x} is not supported: {word:#x}")
            }
            _ => Exit::Fall,
        };
    }
    ensure!(!addresses.is_empty(), "the block at {start:#x} is empty");
    Ok(Block {
        addresses,
        end: start + code.len() as u64,
        exit,
    })
}
