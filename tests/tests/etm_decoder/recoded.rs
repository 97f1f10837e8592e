//! The path of a real program, sent in forms for which no capture comes with its code.
//!
//! OpenCSD must find the same path in each, so a misreading shared with the encoder cannot pass.

use anyhow::Result;
use fastrand::Rng;
use profiler_agent::trace::etm::Event;
use tests::reference::opencsd::listing::Events;
use tests::reference::opencsd::{self, Buffer, Code, Snapshot};
use tests::reference::same;
use tests::rig::require;

use crate::captures::{compare, is_range};
use crate::handmade::{START, address};
use crate::{COMPILER, decode, snapshot};

const RANGES: usize = 20_000;

/// A range: its start, its atom, its last instruction and its end.
type Step = (u64, bool, u32, u64);

fn steps(path: &[Event], code: &Code) -> Vec<Step> {
    let word = |at: u64| {
        let mut images = code.0.iter().rev();
        let (start, image) = images.find(|(start, _)| *start <= at)?;
        Some(u32::from_le_bytes(
            *image[(at - start) as usize..].first_chunk()?,
        ))
    };
    let step = |event: &Event| match *event {
        Event::Range {
            start,
            end,
            executed,
        } => Some((start, executed, word(end - 4)?, end)),
        _ => None,
    };
    path.iter().filter_map(step).collect()
}

/// Has `atom` write each atom, and leaves out the targets that a return stack of `depth` holds.
fn encode(steps: &[Step], depth: usize, mut atom: impl FnMut(bool, &mut Vec<u8>)) -> Vec<u8> {
    let (mut bytes, mut returns) = ([&START[..], &address(steps[0].0)].concat(), Vec::new());
    for (&(_, taken, word, end), &(next, ..)) in steps.iter().zip(&steps[1..]) {
        atom(taken, &mut bytes);
        let is_indirect = word >> 24 == 0xd6;
        if is_indirect && returns.pop_if(|top| *top == next).is_none() {
            bytes.extend(address(next));
        }
        if word >> 26 == 0b10_0101 || word >> 21 == 0x6b1 {
            returns.push(end);
            returns.drain(..returns.len().saturating_sub(depth));
        }
    }
    bytes
}

fn check(change: impl FnOnce(&mut Buffer, &[Step])) -> Result<()> {
    let Some(Snapshot { mut buffers, code }) = snapshot(COMPILER)? else {
        return Ok(());
    };
    if !require(opencsd::available(), "OpenCSD") {
        return Ok(());
    }
    let mut buffer = buffers.remove(0);
    buffer.bytes.truncate(64 << 10);
    let ranges = opencsd::ranges(&buffer, &code)?.into_values();
    let path = ranges.max_by_key(Vec::len).unwrap_or_default();
    buffer.is_framed = false;
    buffer.units.truncate(1);
    change(&mut buffer, &steps(&path[..=RANGES], &code));

    let expected = Events::from([(buffer.units[0].trace_id, path[..RANGES].to_vec())]);
    let ours = decode(&buffer, &code)?;
    compare(&ours.events, &expected, is_range)?;
    assert_eq!(ours.outcome.total_errors(), 0);
    // OpenCSD 1.3 ends without the last few ranges when cycle counts commit them.
    let theirs = opencsd::ranges(&buffer, &code)?
        .into_values()
        .flatten()
        .collect::<Vec<_>>();
    let least = RANGES - buffer.units[0].registers.idr8 as usize;
    same(&theirs, &path[..theirs.len().clamp(least, RANGES)])?;
    Ok(())
}

fn single(atom: bool) -> u8 {
    0xf6 | u8::from(atom)
}

#[test]
fn the_return_stack_gives_the_targets_that_are_left_out() -> Result<()> {
    check(|buffer, steps| {
        buffer.units[0].registers.configr |= 1 << 12;
        let [without, with] =
            [0, 4].map(|depth| encode(steps, depth, |atom, bytes| bytes.push(single(atom))));
        assert!(with.len() + 1000 < without.len());
        buffer.bytes = with;
    })
}

#[test]
fn every_form_of_cancel_and_commit_leaves_the_true_path() -> Result<()> {
    check(|buffer, steps| {
        let registers = &mut buffer.units[0].registers;
        // Cycle counts commit too.
        (registers.idr8, registers.idr0) = (15, registers.idr0 & !(1 << 29));
        let mut random = Rng::with_seed(1);
        buffer.bytes = encode(steps, 0, |atom, bytes| {
            let (right, wrong) = (single(atom), single(!atom));
            let corrections: [&[u8]; 9] = [
                &[right],
                &[wrong, 0x30],
                &[if atom { 0x33 } else { 0x31 }],
                &[right, 0xfd, 0x2e, 3],
                &[wrong, 0xdb, 0x2f, 2],
                &[wrong, 0x35],
                &[wrong, 0x37],
                &[wrong, 0xdb, 0x38],
                &[wrong, 0xdc, 0x3f],
            ];
            let commits: [&[u8]; 6] = [
                &[0x2d, 1],
                &[0x0e, 1, 0x85, 1],
                &[0x0f, 1],
                &[0x0c, 0x07],
                &[0x0d, 0x17],
                &[0x12],
            ];
            bytes.extend(corrections[random.usize(..corrections.len())]);
            bytes.extend(commits[random.usize(..commits.len())]);
        });
    })
}
