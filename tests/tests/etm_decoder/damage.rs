//! Seeded changes to real captures.

use anyhow::Result;
use fastrand::Rng;
use profiler_agent::trace::BlockGraph;
use tests::reference::opencsd::Snapshot;

use crate::{decode, decode_pieces, snapshot};

/// Between them: frames, speculation, Q elements, source addresses, cycles, transactions, AArch32.
const CAPTURES: [&str; 9] = [
    "etm4-juno_r1_1",
    "etm4-juno-ret-stck",
    "ete-ete_spec_1",
    "ete-q_elem",
    "ete-002-ack_test_scr",
    "ete-maxspec0_commopt1",
    "ete-tme_simple",
    "ete-ts_marker",
    "ete-ete_ip",
];

fn damage(bytes: &mut Vec<u8>, random: &mut Rng) {
    const SYNC_AND_INFO: [u8; 14] = [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0x80, 1, 0];
    const BARRIER: [[u8; 4]; 4] = [[0xff, 0xff, 0xff, 0x7f]; 4];
    for _ in 0..random.usize(1..12) {
        let at = random.usize(..bytes.len());
        let some = at..bytes.len().min(at + random.usize(1..24));
        match random.u8(..8) {
            0 => random.fill(&mut bytes[some]),
            1 => bytes[some].fill(random.choice([0, 0x80, 0xff]).unwrap_or(0)),
            2 => drop(bytes.splice(at..at, SYNC_AND_INFO)),
            3 => drop(bytes.splice(at & !15..at & !15, BARRIER.concat())),
            4 => bytes.insert(at, random.u8(..)),
            _ => bytes[at] ^= 1 << random.u8(..8),
        }
    }
}

fn pieces<'a>(mut bytes: &'a [u8], random: &mut Rng) -> Vec<&'a [u8]> {
    let longest = 1 << random.u8(0..10);
    let next = || bytes.split_off(..random.usize(..=longest).min(bytes.len().max(1)));
    std::iter::from_fn(next).collect()
}

/// Decoding also checks that each byte is counted once, and that all sinks agree.
#[test]
fn any_split_of_any_damage_gives_the_same_result() -> Result<()> {
    for name in CAPTURES {
        let Some(Snapshot { buffers, code }) = snapshot(name)? else {
            continue;
        };
        for seed in 0..if buffers[0].is_framed { 16 } else { 300 } {
            let (mut buffer, random) = (buffers[0].clone(), &mut Rng::with_seed(seed));
            if seed > 0 {
                damage(&mut buffer.bytes, random);
            }
            if seed % 4 == 3 {
                let registers = &mut buffer.units[0].registers;
                registers.idr8 = random.u32(..) >> random.u8(..32);
                registers.configr |= 1 << 12;
            }
            let whole = decode(&buffer, &code)?;
            let pieces = pieces(&buffer.bytes, random);
            let split = decode_pieces(&buffer, pieces, &code, BlockGraph::default())?;
            assert_eq!(split.outcome, whole.outcome, "{name}, seed {seed}");
            assert!(split == whole, "{name}, seed {seed}");
        }
    }
    Ok(())
}

#[test]
fn flushing_the_graph_changes_nothing() -> Result<()> {
    for name in ["ete-q_elem", "ete-002-ack_test_scr", "ete-ete_mem"] {
        let Some(Snapshot { buffers, code }) = snapshot(name)? else {
            continue;
        };
        let (buffer, graph) = (&buffers[0], BlockGraph::with_budget(5000));
        let mut cramped = decode_pieces(buffer, [&*buffer.bytes], &code, graph)?;
        assert!(std::mem::take(&mut cramped.outcome.graph_flushes) > 10);
        assert!(cramped == decode(buffer, &code)?, "{name}");
    }
    Ok(())
}
