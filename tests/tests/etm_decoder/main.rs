//! The CoreSight decoder, against OpenCSD and against bad input.

mod captures;
mod damage;
mod files;
mod generated;
mod handmade;
mod recoded;

use anyhow::Result;
use profiler_agent::trace::etm::Event;
use profiler_agent::trace::{BlockCounts, BlockGraph, Branches, Counted, Outcome, Skip};
use std::collections::BTreeMap;
use tests::reference::opencsd::listing::Events;
use tests::reference::opencsd::{Buffer, Code, Snapshot};
use tests::rig::corpus;

/// 1 MiB of frames from silicon.
const COMPILER: &str = "etm4-bugfix-exact-match";

/// All that the decoder says of a buffer.
#[derive(Debug, Default, PartialEq)]
struct Decoded {
    events: Events,
    branches: BTreeMap<u8, Vec<(u64, u64)>>,
    outcome: Outcome,
}

fn snapshot(name: &str) -> Result<Option<Snapshot>> {
    let folder = corpus(&format!("coresight/opencsd-{name}"));
    folder.map(|folder| Snapshot::open(&folder)).transpose()
}

/// Decodes `buffer` at once, and checks that counting agrees with listing.
fn decode(buffer: &Buffer, mut code: &Code) -> Result<Decoded> {
    let decoded = decode_pieces(buffer, [&*buffer.bytes], code, BlockGraph::default())?;
    let (mut graph, mut counts) = (BlockGraph::default(), BlockCounts::default());
    let mut queue = buffer.queue()?;
    let mut outcome = queue.stream(&buffer.bytes, |turn| {
        turn.decode(&mut graph, &mut code, &mut counts);
    });
    outcome += queue.gap();
    assert_eq!(outcome, decoded.outcome);
    let mut counted_instructions = 0;
    counts.drain(&graph, |counted| {
        if let Counted::Instructions { count, .. } = counted {
            counted_instructions += count;
        }
    });
    let unplaced: u64 = (decoded.events.values().flatten())
        .map(|event| match event {
            Event::UnknownPath(instructions) => instructions.unwrap_or(0).into(),
            _ => 0,
        })
        .sum();
    assert_eq!(counted_instructions + unplaced, outcome.instructions);
    Ok(decoded)
}

/// Decodes `pieces` with the settings of `buffer`, and checks that all is accounted for.
fn decode_pieces<'a>(
    buffer: &Buffer,
    pieces: impl IntoIterator<Item = &'a [u8]>,
    mut code: &Code,
    mut graph: BlockGraph,
) -> Result<Decoded> {
    let (mut queue, mut decoded, mut given) = (buffer.queue()?, Decoded::default(), 0);
    for piece in pieces {
        given += piece.len() as u64;
        decoded.outcome += queue.stream(piece, |turn| {
            let id = match buffer.is_framed {
                true => turn.trace_id(),
                false => buffer.units[0].trace_id,
            };
            let branches = decoded.branches.entry(id).or_default();
            let events = decoded.events.entry(id).or_default();
            let sink = &mut Branches(|from, to| branches.push((from, to)));
            turn.decode_with_events(&mut graph, &mut code, sink, |event| events.push(event));
        });
    }
    decoded.outcome += queue.gap();
    decoded.events.retain(|_, events| !events.is_empty());
    decoded.branches.retain(|_, branches| !branches.is_empty());
    let outcome = decoded.outcome;
    let skipped = Skip::ALL.map(|cause| outcome.skipped_bytes(cause));
    assert_eq!(outcome.decoded_bytes + skipped.iter().sum::<u64>(), given);
    let branches: usize = decoded.branches.values().map(Vec::len).sum();
    assert_eq!(branches as u64, outcome.branches);
    Ok(decoded)
}
