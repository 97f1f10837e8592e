//! The cold parts that only a table of jumps leads to. In a stripped file nothing else tells whose
//! they are.
//!
//! A table's length is not known, so it is read until an entry makes no sense. A part that is found
//! by mistake only adds sites at which no call of the function ends.

use super::body::Body;
use super::code::Code;
use super::instruction::{Flow, Reference, Via};

/// The most bytes that are read of one table.
const MAX_BYTES: u64 = 16 << 10;
/// The most addresses in one function that are tried as tables.
const MAX_TABLES: usize = 1024;
/// Compilers make one.
const MAX_PARTS: usize = 4;

/// The parts outside `body` that its tables lead to.
pub fn cold_parts(code: &Code<'_>, body: &Body) -> Vec<Body> {
    let has_switch = body.iter().any(|one| match one.flow {
        Flow::IndirectJump(via) => body.stays(code, one, via),
        _ => false,
    });
    let mut parts: Vec<Body> = Vec::new();
    if !has_switch || body.piece.is_go {
        return parts;
    }
    let tables = body
        .iter()
        .filter_map(|one| match (one.flow, one.reference) {
            (Flow::IndirectJump(Via::Array(table)), _) => Some(table),
            (_, Some(Reference::Address(table))) => Some(table),
            _ => None,
        });
    for table in tables.take(MAX_TABLES) {
        let bytes = code
            .bytes(table..table.saturating_add(MAX_BYTES))
            .unwrap_or_default();
        let mut distances = (bytes.as_chunks().0.iter())
            .map(|word| table.wrapping_add_signed(i32::from_le_bytes(*word).into()));
        let mut pointers = (bytes.as_chunks().0.iter()).map(|word| u64::from_le_bytes(*word));
        let mut is_case = |target: u64| {
            let known = parts
                .iter()
                .chain([body])
                .find(|one| one.piece.addresses.contains(&target));
            if let Some(known) = known {
                return known.at(target).is_some();
            }
            // No function starts with a frame.
            let is_part = parts.len() < MAX_PARTS
                && (code.piece(target)).is_ok_and(|piece| piece.has_frame(piece.addresses.start));
            let part = is_part.then(|| Body::around(code, target).ok()).flatten();
            parts.extend(part);
            is_part && parts.last().is_some_and(|part| part.at(target).is_some())
        };
        distances.all(&mut is_case);
        pointers.all(is_case);
    }
    parts
}
