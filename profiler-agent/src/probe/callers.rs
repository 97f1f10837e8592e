//! The places that a function returns to, where the file proves that there are no others.
//!
//! That is so if nothing has the function's address but direct calls, and direct jumps from functions
//! of which the same holds. An exported function has its address in a table of symbols.

use std::collections::BTreeSet;

use super::MAX_SITES;
use super::body::Body;
use super::code::Code;
use super::instruction::{Flow, Instruction, Reference};

/// How many functions that jump to one another are traced back.
const MAX_ROUNDS: usize = 4;
/// Larger files are not searched.
const MAX_BYTES: u64 = 1 << 30;
/// The most places that may seem to refer to the functions.
const MAX_MENTIONS: usize = 4 * MAX_SITES;
const CHUNK: u64 = 1 << 18;

/// How sure it is that bytes in code which would refer to a function do.
#[derive(Clone, Copy, PartialEq)]
enum Mention {
    /// They are a short jump, or the zeros that end the padding before it.
    Chance,
    /// They are its distance, if the instruction that has them says so.
    Distance,
    Address,
}

/// The instructions that follow all calls of the functions at `starts`.
pub fn return_places(code: &Code<'_>, starts: &BTreeSet<u64>) -> Option<Vec<Instruction>> {
    let (mut places, mut known, mut wanted) = (Vec::new(), starts.clone(), starts.clone());
    for _ in 0..MAX_ROUNDS {
        let (mut jumpers, mut last) = (BTreeSet::new(), None::<Body>);
        for (address, mention) in mentions(code, &wanted)? {
            if mention == Mention::Chance && code.piece(address).is_err() {
                continue;
            }
            let same = last.take().filter(|last| last.holding(address).is_some());
            let body = last.insert(same.or_else(|| Body::around(code, address).ok())?);
            let instruction = body.holding(address)?;
            let start = body.piece.addresses.start;
            match instruction.flow {
                // A call at the very end is one that never returns.
                Flow::Call(Some(to)) if wanted.contains(&to) => {
                    places.extend(body.at(instruction.end()));
                }
                Flow::Jump(to) | Flow::Branch(to) if wanted.contains(&to) => {
                    // A cold part is entered anywhere, so its callers cannot be searched for.
                    if body.piece.has_frame(start) {
                        return None;
                    }
                    jumpers.extend(known.insert(start).then_some(start));
                }
                _ if mention == Mention::Address => return None,
                _ => match instruction.reference {
                    Some(Reference::Address(to)) if wanted.contains(&to) => return None,
                    _ => {}
                },
            }
        }
        if jumpers.is_empty() {
            return Some(places).filter(|places| !places.is_empty());
        }
        wanted = jumpers;
    }
    None
}

/// The places in code whose bytes would refer to one of `wanted`. `None` if data does.
fn mentions(code: &Code<'_>, wanted: &BTreeSet<u64>) -> Option<Vec<(u64, Mention)>> {
    let span = *wanted.first()?..=*wanted.last()?;
    let is_wanted = |address: u64| span.contains(&address) && wanted.contains(&address);
    let (mut found, mut total, mut pages) = (Vec::new(), 0, [0; 32]);
    // Only a program that is loaded at its own addresses can have them as constants.
    let is_fixed = code.elf.address(0) != Some(0);
    let mut buffer = vec![0; CHUNK as usize + 3];
    for (offsets, is_code) in code.image.loaded_sections() {
        for offset in offsets.clone().step_by(CHUNK as usize) {
            let start = code.elf.address(offset)?;
            let len = (offsets.end - offset).min(buffer.len() as u64) as usize;
            let len = code.image.read(offset, &mut buffer[..len]);
            let (bytes, place) = (&buffer[..len], |at: usize| start.wrapping_add(at as u64));
            if !is_code {
                // Pointers, the addends of relocations and the values of symbols are all aligned.
                let words = bytes
                    .get(start.wrapping_neg() as usize % 8..)?
                    .as_chunks()
                    .0;
                if words
                    .iter()
                    .any(|word| is_wanted(u64::from_le_bytes(*word)))
                {
                    return None;
                }
            } else if code.arch.call_pushes {
                for (at, word) in bytes.array_windows().enumerate() {
                    let (far, near) = (i32::from_le_bytes(*word), word[1] as i8);
                    if is_wanted(place(at + 4).wrapping_add_signed(far.into())) {
                        let is_zero = far == 0;
                        found.push((
                            place(at),
                            if is_zero {
                                Mention::Chance
                            } else {
                                Mention::Distance
                            },
                        ));
                    } else if is_fixed && is_wanted(far as u64) {
                        found.push((place(at), Mention::Address));
                    } else if matches!(word[0], 0x70..=0x7f | 0xeb)
                        && is_wanted(place(at + 2).wrapping_add_signed(near.into()))
                    {
                        found.push((place(at), Mention::Chance));
                    }
                }
            } else {
                for (index, word) in bytes.as_chunks().0.iter().enumerate() {
                    let (address, word) = (place(4 * index), u32::from_le_bytes(*word));
                    if a64_target(word, address, &mut pages).is_some_and(is_wanted) {
                        found.push((address, Mention::Address));
                    }
                }
            }
            total += CHUNK.min(offsets.end - offset);
            if total > MAX_BYTES || found.len() > MAX_MENTIONS {
                return None;
            }
        }
    }
    Some(found).filter(|_| !is_wanted(code.elf.entry))
}

/// The address that `word` branches to or completes. `pages` has each register's last ADRP.
fn a64_target(word: u32, address: u64, pages: &mut [u64; 32]) -> Option<u64> {
    let distance = i64::from((word << 8) as i32 >> 13) << 2 | i64::from(word >> 29 & 3);
    match word & 0x9f00_0000 {
        0x1000_0000 => Some(address.wrapping_add_signed(distance)),
        0x9000_0000 => {
            pages[word as usize & 31] = (address & !0xfff).wrapping_add_signed(distance << 12);
            None
        }
        _ if word & 0xffc0_0000 == 0x9100_0000 => {
            Some(pages[word as usize >> 5 & 31] | u64::from(word >> 10 & 0xfff))
        }
        _ => {
            let (_, distance) = crate::trace::classify_a64(word, false)?;
            // Those without a target of their own have a distance of 1.
            let is_direct = distance != 1 || word & 0x7c00_0000 == 0x1400_0000;
            is_direct.then(|| address.wrapping_add_signed(i64::from(distance) * 4))
        }
    }
}
