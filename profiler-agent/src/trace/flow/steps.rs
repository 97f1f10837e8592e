//! The loop in which a decoder spends most of its time.

use std::hint::select_unpredictable;

use super::state::{Atoms, Flow, Position, Returns};
use crate::trace::graph::Link;
use crate::trace::{BlockGraph, Outcome, Sink};

/// Follows links while the atoms last or, if `TO_BRANCH`, until a block needs more than is left.
///
/// The path of the traced program is what a branch predictor cannot guess, so nothing here
/// branches on it: conditions, jumps, calls and returns all take the same instructions.
#[inline]
pub(super) fn race<const TO_BRANCH: bool, S: Sink>(
    flow: &mut Flow,
    graph: &BlockGraph,
    sink: &mut S,
    outcome: &mut Outcome,
) {
    let Position { mut link, mut base } = flow.position;
    let Atoms {
        mut bits,
        mut count,
    } = flow.atoms;
    let (mut depth, floor) = (flow.returns.depth, flow.returns.floor);
    let ring = &mut flow.returns.ring;
    let (mut instructions, mut branches) = (0, 0);
    while let Some(node) = graph.nodes.get(link.0 as usize) {
        let new_depth = depth + i64::from(node.depth);
        if u32::from(node.atoms | u8::from(!TO_BRANCH)) > count || new_depth < floor {
            break;
        }
        let atom = bits >> 63 == 1;
        bits <<= node.atoms & 1;
        count -= u32::from(node.atoms);
        instructions += u64::from(node.instructions);
        branches += u64::from(node.exit.branches(atom));
        sink.ran(link.0);

        let from = Position { link, base };
        let next = node.next[usize::from(atom)];
        let caller = ring[Returns::slot(depth)];
        // The slot above the top is free, so this does no harm unless the exit is a call.
        ring[Returns::slot(depth + 1)] = Position {
            link: node.after,
            base,
        };
        link = select_unpredictable(next == Link::RETURN, caller.link, next);
        base = select_unpredictable(next == Link::RETURN, caller.base, base);
        depth = new_depth;

        if S::WANTS_BRANCHES && node.exit.branches(atom) && link != Link::IMPOSSIBLE {
            let block = &graph.blocks[from.link.0 as usize];
            let to = Position { link, base }.address(graph, flow.isa);
            sink.branch(block.address(from.base, block.last()), to);
        }
    }
    flow.position = Position { link, base };
    flow.atoms = Atoms { bits, count };
    flow.returns.depth = depth;
    outcome.instructions += instructions;
    outcome.branches += branches;
}
