//! The two formats, as `jit-interface.txt` and `jitdump-specification.txt` in perf's documentation
//! have them.

use super::table::{Name, Table};
use crate::record::{Cursor, Malformed};

const DUMP_MAGIC: u32 = 0x4a69_5444;
const CODE_LOAD: u32 = 0;
const CODE_MOVE: u32 = 1;
const RECORD_HEADER_BYTES: u32 = 16;

/// A file that describes JIT code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// Lines of `START SIZE NAME`.
    Map,
    /// Binary records.
    Dump,
}

impl Format {
    /// Takes the entry that begins `bytes`, which are at `position` of the file, and returns its
    /// length. That may be more than there is: the rest is not needed. `None` means that it is not
    /// complete yet, or that nothing can follow it.
    pub fn entry(self, bytes: &[u8], position: u64, table: &mut Table) -> Option<u64> {
        match self {
            Self::Map => {
                let len = memchr::memchr(b'\n', bytes)?;
                if let Some((start, size, name)) = map_line(&bytes[..len]) {
                    let position = position + (len - name.len()) as u64;
                    table.insert(start, size, Name::new(position, name.trim_ascii_end()));
                }
                Some(len as u64 + 1)
            }
            Self::Dump => dump_record(bytes, position, table).ok().flatten(),
        }
    }
}

/// Runtimes differ in whether they write `0x`, and in how they pad.
fn map_line(line: &[u8]) -> Option<(u64, u64, &[u8])> {
    fn number(text: &[u8]) -> Option<(u64, &[u8])> {
        let (digits, rest) = text.split_at(memchr::memchr2(b' ', b'\t', text)?);
        let digits = str::from_utf8(digits.strip_prefix(b"0x").unwrap_or(digits)).ok()?;
        Some((
            u64::from_str_radix(digits, 16).ok()?,
            rest.trim_ascii_start(),
        ))
    }
    let (start, rest) = number(line.trim_ascii_start())?;
    let (size, name) = number(rest)?;
    (!name.is_empty()).then_some((start, size, name))
}

fn dump_record(bytes: &[u8], position: u64, table: &mut Table) -> Result<Option<u64>, Malformed> {
    let mut fields = Cursor(bytes);
    if position == 0 {
        let (magic, _version, size) = (fields.u32()?, fields.u32()?, fields.u32()?);
        return Ok((magic == DUMP_MAGIC && size != 0).then_some(size.into()));
    }
    let (kind, size, _time) = (fields.u32()?, fields.u32()?, fields.u64()?);
    let Some(body) = size.checked_sub(RECORD_HEADER_BYTES) else {
        return Ok(None);
    };
    if matches!(kind, CODE_LOAD | CODE_MOVE) {
        // Both begin with five words. The code that ends a load is left unread.
        let mut fields = Cursor(fields.bytes(u64::from(body).min(40 + Name::MAX_LEN as u64))?);
        if let Ok(words) = fields.words(5) {
            let word = |index: usize| u64::from_le_bytes(words[index]);
            match fields.text() {
                _ if kind == CODE_MOVE => table.shift(word(2), word(3)),
                [] => {}
                name => {
                    let position = position + u64::from(RECORD_HEADER_BYTES) + 40;
                    table.insert(word(2), word(3), Name::new(position, name));
                }
            }
        }
    }
    Ok(Some(size.into()))
}
