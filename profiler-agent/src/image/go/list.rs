//! The names of all Go functions, read in one pass.

use std::fs::File;

use super::GoTable;
use crate::image::listing::Window;

impl GoTable {
    /// Whether Go 1.18 or later made it.
    pub fn is_since_1_18(&self) -> bool {
        self.magic != super::GO_1_16
    }

    /// Visits the name and the file offset of each function.
    pub(in crate::image) fn list(&self, file: &File, mut visit: impl FnMut(&[u8], u64)) {
        let [mut index, mut records, mut names] = [file; 3].map(Window::new);
        let number = |window: &mut Window<'_>, offset: u64, size: u64| {
            let mut bytes = [0; 8];
            bytes[..size as usize].copy_from_slice(&window.bytes(offset)[..size as usize]);
            u64::from_le_bytes(bytes)
        };
        for entry in (0..self.count).map(|entry| self.functions + 2 * entry * self.field) {
            let start = number(&mut index, entry, self.field).wrapping_add(self.bias);
            let record = number(&mut index, entry + self.field, self.field);
            if record == 0 || record >= 1 << 32 {
                break;
            }
            let name = number(&mut records, self.functions + record + self.field, 4);
            visit(names.text(self.names + name), start);
        }
    }
}
