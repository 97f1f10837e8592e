//! The loops in which a decoder spends most of its time.

use super::state::{Atoms, Flow};
use crate::trace::graph::Link;
use crate::trace::strides::STRIDE_ATOMS;
use crate::trace::{BlockGraph, Outcome, Sink, TraceError};

/// Follows links while the atoms last or, if `TO_BRANCH`, until a block needs more than is left.
///
/// The path of the traced program is what a branch predictor cannot guess, so nothing here
/// branches on it: conditions, jumps, calls and returns all take the same instructions.
#[inline(always)]
pub(super) fn race<const TO_BRANCH: bool, S: Sink>(
    flow: &mut Flow,
    graph: &BlockGraph,
    sink: &mut S,
    outcome: &mut Outcome,
) -> Result<(), TraceError> {
    let Atoms {
        mut bits,
        mut count,
    } = flow.atoms;
    let (mut link, mut depth) = (flow.link, flow.returns.depth);
    let (mut instructions, mut branches) = (0u64, 0u32);
    while let Some(node) = graph.nodes.get(link.0 as usize) {
        if u32::from(node.atoms | u8::from(!TO_BRANCH)) > count {
            break;
        }
        let atom = bits >> 63 == 1;
        bits = bits.wrapping_shl(node.atoms.into());
        count -= u32::from(node.atoms);
        instructions += u64::from(node.instructions);
        branches += u32::from(node.exit.branches(atom));
        sink.ran(link.0, 1);

        let (from, next) = (link, node.next[usize::from(atom)]);
        link = flow.returns.follow(next, node.after, depth);
        depth += i64::from(node.depth);

        if S::WANTS_STEPS && node.exit.branches(atom) && link != Link::IMPOSSIBLE {
            let to = flow.address_of(link, depth, graph);
            sink.step(graph.step(from.0, to, outcome.instructions + instructions));
        }
    }
    outcome.instructions += instructions;
    outcome.branches += u64::from(branches);
    stop(flow, link, Atoms { bits, count }, depth, outcome)
}

/// Takes whole strides while it can. This leaves some atoms, and reports no branches.
#[inline(never)]
pub(super) fn stride(
    flow: &mut Flow,
    graph: &mut BlockGraph,
    sink: &mut impl Sink,
    outcome: &mut Outcome,
) -> Result<(), TraceError> {
    let Atoms {
        mut bits,
        mut count,
    } = flow.atoms;
    let (mut link, mut depth) = (flow.link, flow.returns.depth);
    let mut ran = |block, times| sink.ran(block, times);
    while count >= STRIDE_ATOMS
        && let Some(stride) = graph.strides.take(link, bits, &graph.nodes, &mut ran)
    {
        bits <<= stride.atoms;
        count -= u32::from(stride.atoms);
        outcome.instructions += u64::from(stride.instructions);
        outcome.branches += u64::from(stride.branches);
        let after = graph.nodes[stride.last as usize].after;
        link = flow.returns.follow(stride.next, after, depth);
        depth += i64::from(stride.depth);
    }
    stop(flow, link, Atoms { bits, count }, depth, outcome)
}

/// Stores where a loop stopped, unless it went through a return that cannot have been compressed.
#[inline(always)]
fn stop(
    flow: &mut Flow,
    link: Link,
    atoms: Atoms,
    depth: i64,
    outcome: &mut Outcome,
) -> Result<(), TraceError> {
    // Hundreds of nested calls overwrite the mark at the floor, so the depth is checked too.
    if link == Link::IMPOSSIBLE || depth < flow.returns.floor {
        outcome.branches -= u64::from(link == Link::IMPOSSIBLE);
        flow.returns.ran_out = depth < flow.returns.floor;
        flow.returns.depth = depth.max(flow.returns.floor);
        return Err(TraceError::Mismatch);
    }
    (flow.link, flow.atoms, flow.returns.depth) = (link, atoms, depth);
    Ok(())
}
