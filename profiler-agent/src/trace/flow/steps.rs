//! The loop in which a decoder spends most of its time.

use std::hint::select_unpredictable;

use super::state::{Atoms, Flow, Returns};
use crate::trace::graph::Link;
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
        sink.ran(link.0);

        let (from, next) = (link, node.next[usize::from(atom)]);
        let caller = flow.returns.links[Returns::slot(depth)];
        link = select_unpredictable(next == Link::RETURN, caller, next);
        // The slot above the top is free, so this does no harm unless the exit is a call.
        flow.returns.links[Returns::slot(depth + 1)] = node.after;
        depth += i64::from(node.depth);

        if S::WANTS_BRANCHES && node.exit.branches(atom) && link != Link::IMPOSSIBLE {
            let block = &graph.blocks[from.0 as usize];
            let to = flow.address_of(link, depth, graph);
            sink.branch(graph.address(block, block.last()), to);
        }
    }
    outcome.instructions += instructions;
    outcome.branches += u64::from(branches);
    // Hundreds of nested calls overwrite the mark at the floor, so the depth is checked too.
    if link == Link::IMPOSSIBLE || depth < flow.returns.floor {
        outcome.branches -= u64::from(link == Link::IMPOSSIBLE);
        flow.returns.depth = depth.max(flow.returns.floor);
        return Err(TraceError::Mismatch);
    }
    flow.link = link;
    flow.atoms = Atoms { bits, count };
    flow.returns.depth = depth;
    Ok(())
}
