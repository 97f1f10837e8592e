//! The slots of the global offset table that lead to a function of the same file. Rust calls through
//! them.

use object::LittleEndian as LE;
use object::elf::{self, Rela64};

use super::Image;
use super::elf::{for_each, number_at};

impl Image {
    /// The ELF address that the slot at `address` holds in every process, in an x86-64 file.
    pub fn fixed_slot(&self, address: u64) -> Option<u64> {
        let (file, elf) = (self.file.as_ref()?, self.elf.as_ref()?);
        elf.section(b".got")
            .filter(|table| table.addresses.contains(&address))?;
        // A packed relocation has its addend in the slot.
        let mut value = number_at(file, elf.offset(address)?, 8);
        for table in [b".rela.dyn", b".rela.plt"]
            .iter()
            .filter_map(|name| elf.section(*name))
        {
            for_each(file, table.offsets.clone(), |entry: &Rela64<LE>| {
                if entry.r_offset.get(LE) == address {
                    let is_fixed = entry.r_type(LE, false) == elf::R_X86_64_RELATIVE;
                    value = is_fixed.then_some(entry.r_addend.get(LE) as u64);
                }
            });
        }
        value.filter(|&value| value != 0)
    }
}
