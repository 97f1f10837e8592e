//! The three forms of CPython's line tables: `Objects/lnotab_notes.txt` up to 3.10, and
//! `InternalDocs/code_objects.md` from 3.11 on.

use profiler_ebpf::runtime::python::Facts;

/// The line at `position`, which is `f_lasti` up to 3.10 and an offset in bytes after that.
pub fn line(facts: Facts, table: &[u8], position: i32) -> Option<u32> {
    let Ok(position) = u64::try_from(position) else {
        return Some(facts.first_line);
    };
    let distance = match facts.minor {
        ..=9 => by_starts(table, position),
        10 => by_ranges(table, 2 * position)?,
        _ => by_locations(table, position / 2)?,
    };
    (i64::from(facts.first_line) + distance).try_into().ok()
}

/// Pairs of the bytes since the last change of line, and the next change.
fn by_starts(table: &[u8], offset: u64) -> i64 {
    let mut start = 0;
    let reached = table.as_chunks().0.iter().take_while(|[bytes, _]| {
        start += u64::from(*bytes);
        start <= offset
    });
    reached.map(|&[_, change]| i64::from(change as i8)).sum()
}

/// Pairs of the bytes in a range, and its change of line. A range without a line keeps the last.
fn by_ranges(table: &[u8], offset: u64) -> Option<i64> {
    let (mut end, mut line) = (0, 0);
    table.as_chunks().0.iter().find_map(|&[bytes, change]| {
        end += u64::from(bytes);
        if change as i8 != i8::MIN {
            line += i64::from(change as i8);
        }
        (offset < end).then_some(line)
    })
}

/// Each entry begins with the only byte that has its top bit set, then four bits of form and three
/// of length in code units. An entry without a line keeps the last.
fn by_locations(table: &[u8], unit: u64) -> Option<i64> {
    let (mut end, mut line) = (0, 0);
    let mut entries = table.chunk_by(|_, next| next & 0x80 == 0);
    entries.find_map(|entry| {
        end += u64::from(entry[0] & 7) + 1;
        line += match entry[0] >> 3 & 15 {
            form @ 10..=12 => i64::from(form) - 10,
            13 | 14 => signed(&entry[1..]),
            _ => 0,
        };
        (unit < end).then_some(line)
    })
}

/// Six bits to a byte, lowest first, and a seventh that says that more follow. The sign is bit 0.
fn signed(bytes: &[u8]) -> i64 {
    let mut value = 0;
    for (shift, byte) in (0..36).step_by(6).zip(bytes) {
        value |= i64::from(byte & 63) << shift;
        if byte & 64 == 0 {
            break;
        }
    }
    if value & 1 == 0 {
        value >> 1
    } else {
        -(value >> 1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_table_is_safe() {
        let mut random = fastrand::Rng::with_seed(11);
        for _ in 0..5000 {
            let table: Vec<_> = (0..random.usize(..60)).map(|_| random.u8(..)).collect();
            let facts = Facts {
                minor: random.u16(9..13),
                ..bytemuck::cast(random.u64(..))
            };
            line(facts, &table, random.i32(..) >> random.u8(..32));
            assert_eq!(line(facts, &table, -1), Some(facts.first_line));
        }
    }
}
