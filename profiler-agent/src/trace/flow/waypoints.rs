//! The walk for Arm's trace, in which every branch has an atom, direct or not.
//!
//! The target of an indirect branch follows its atom, so the walk stops *after* such a branch.

use std::hint::{cold_path, select_unpredictable};

use super::{Atoms, Walk};
use crate::trace::a64::INSTRUCTION_BYTES;
use crate::trace::block::Exit;
use crate::trace::graph::Link;
use crate::trace::{CodeMemory, Sink, Step, TraceError};

/// A block that ran, at its runtime addresses.
#[derive(Clone, Copy, Debug)]
pub struct Passed {
    pub start: u64,
    pub end: u64,
    pub exit: Exit,
    pub atom: bool,
}

/// A branch or a system call whose target is still to come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Departure {
    pub from: u64,
    pub exit: Exit,
}

impl Atoms {
    pub fn is_empty(self) -> bool {
        self.count == 0
    }
}

/// Whether `exit` is no branch, or one that cannot have `atom`. This takes one test.
#[inline(always)]
fn is_unusual(exit: Exit, atom: bool) -> bool {
    const WITH_E: u32 = 1 << Exit::Fall as u32 | 1 << Exit::Waypoint as u32;
    const WITH_N: u32 = !(1 << Exit::Conditional as u32);
    select_unpredictable(atom, WITH_E, WITH_N) >> exit as u32 & 1 == 1
}

impl<M: CodeMemory, S: Sink> Walk<'_, M, S> {
    /// The address of the next instruction.
    pub fn position(&self) -> u64 {
        self.address()
    }

    /// Walks until `atoms` are used up or an indirect branch is taken.
    ///
    /// If `WATCH`, `watch` is told of each block.
    #[inline(always)]
    pub fn pass<const WATCH: bool>(
        &mut self,
        atoms: &mut Atoms,
        mut watch: impl FnMut(Passed),
    ) -> Result<Option<Departure>, TraceError> {
        while atoms.count > 0 {
            if !self.is_at_block() {
                self.resolve()?;
            }
            let last = self.pass_linked::<WATCH>(atoms, &mut watch);
            if matches!(self.flow.link, Link::RETURN | Link::IMPOSSIBLE) {
                // The branch is counted once its target is known.
                self.outcome.branches -= 1;
                return Ok(Some(self.depart(last)));
            }
        }
        Ok(None)
    }

    /// Follows links without a branch on the program's path, and returns the last block that ran.
    #[inline(always)]
    fn pass_linked<const WATCH: bool>(
        &mut self,
        atoms: &mut Atoms,
        watch: &mut impl FnMut(Passed),
    ) -> u32 {
        let graph = &*self.graph;
        let Atoms {
            mut bits,
            mut count,
        } = *atoms;
        let (mut link, mut last) = (self.flow.link, 0);
        let (mut instructions, mut branches, mut depth) = (0, 0, 0);
        while count > 0
            && let Some(node) = graph.nodes.get(link.0 as usize)
        {
            let atom = bits >> 63 == 1;
            last = link.0;
            instructions += u64::from(node.instructions);
            self.sink.ran(last, 1);
            if WATCH {
                let block = &graph.blocks[last as usize];
                watch(Passed {
                    start: graph.address(block, 0),
                    end: graph.address(block, block.end()),
                    exit: node.exit,
                    atom,
                });
            }
            if is_unusual(node.exit, atom) {
                cold_path();
                // As in OpenCSD, the walk goes on behind an unconditional branch that has an N.
                if !matches!(node.exit, Exit::Fall | Exit::Waypoint) {
                    self.outcome.fail(TraceError::Mismatch);
                }
                let used = u32::from(node.exit != Exit::Fall);
                (link, bits, count) = (node.after, bits << used, count - used);
                continue;
            }
            link = select_unpredictable(atom, node.next[1], node.after);
            (bits, count) = (bits << 1, count - 1);
            branches += u64::from(atom);
            depth += i64::from(node.depth);
            if S::WANTS_STEPS && atom && !matches!(link, Link::RETURN | Link::IMPOSSIBLE) {
                let block = &graph.blocks[last as usize];
                let to = graph.address(block, block.target());
                self.sink
                    .step(graph.step(last, to, self.outcome.instructions + instructions));
            }
        }
        (self.flow.link, *atoms) = (link, Atoms { bits, count });
        self.outcome.instructions += instructions;
        self.outcome.branches += branches;
        self.flow.returns.depth += depth;
        last
    }

    /// Leaves the graph by the exit of block `id`, which has been counted.
    #[inline(always)]
    fn depart(&mut self, id: u32) -> Departure {
        let is_cut = self.flow.returns.depth < 0;
        self.outcome.cut_calls += u64::from(is_cut);
        self.flow.returns.depth += i64::from(is_cut);
        self.place(0);
        let block = &self.graph.blocks[id as usize];
        Departure {
            from: self.graph.address(block, block.last()),
            exit: block.shape.exit,
        }
    }

    /// Completes a departure.
    #[inline(always)]
    pub fn land(&mut self, departure: Departure, target: u64) {
        self.report_departure(departure, target);
        self.arrive(target, departure.exit);
    }

    /// Reports a departure, and does not follow it.
    #[inline(always)]
    pub fn report_departure(&mut self, departure: Departure, to: u64) {
        self.outcome.branches += 1;
        self.sink.step(Step {
            from: departure.from,
            to,
            instructions: self.outcome.instructions,
            bytes: INSTRUCTION_BYTES as u8,
            transfer: departure.exit.transfer(),
        });
    }

    /// Runs all instructions from here to `end`, taking no branch.
    pub fn pass_straight(&mut self, end: u64) -> Result<(), TraceError> {
        self.keep_budget();
        while let bytes @ 1.. = end.saturating_sub(self.address()) {
            let id = self.resolve()?;
            if bytes < self.graph.blocks[id as usize].end() as u64 {
                let isa = self.flow.isa;
                let prefix = self.graph.prefix(id, bytes as u16, isa, self.memory)?;
                self.sink.follow(self.graph);
                self.count(prefix);
                self.place(end);
            } else {
                self.count(id);
                self.flow.link = self.graph.nodes[id as usize].after;
            }
        }
        Ok(())
    }

    /// Looks ahead for the block that holds `address`, and stays where it is.
    ///
    /// If `stops_at_branch`, an earlier block that ends in a branch is returned instead.
    pub fn look_ahead(
        &mut self,
        address: u64,
        stops_at_branch: bool,
    ) -> Result<Passed, TraceError> {
        let here = self.address();
        let found = loop {
            let block = match self.resolve() {
                Ok(id) => &self.graph.blocks[id as usize],
                Err(error) => break Err(error),
            };
            let passed = Passed {
                start: self.graph.address(block, 0),
                end: self.graph.address(block, block.end()),
                exit: block.shape.exit,
                atom: true,
            };
            let is_branch = !matches!(passed.exit, Exit::Fall | Exit::Waypoint);
            if !(passed.start..=address).contains(&passed.end) || stops_at_branch && is_branch {
                break Ok(passed);
            }
            self.place(passed.end);
        };
        self.place(here);
        found
    }
}
