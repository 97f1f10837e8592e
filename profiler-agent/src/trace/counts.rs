//! The fast sink: one counter per block, turned into places in the code afterwards.

use foldhash::HashMap;

use super::block::{Block, Exit};
use super::graph::Generation;
use super::{BlockGraph, Entry, Location, Sink};

/// Something that the program did `count` times. The same thing may be reported in several parts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Counted {
    /// Instructions were executed in one block.
    Instructions {
        /// The block's first instruction.
        at: Location,
        /// The instructions, over all runs of the block.
        count: u64,
    },
    /// A direct or indirect call.
    Call {
        /// The callee.
        to: Location,
        /// The calls.
        count: u64,
    },
    /// An unconditional jump.
    Jump {
        /// The jump instruction, unless it is indirect or in another mapping.
        from: Option<Location>,
        /// The target.
        to: Location,
        /// The jumps.
        count: u64,
    },
}

impl Counted {
    /// How often it was done.
    pub fn count_mut(&mut self) -> &mut u64 {
        let (Self::Instructions { count, .. }
        | Self::Call { count, .. }
        | Self::Jump { count, .. }) = self;
        count
    }
}

/// Counters, and a list of those that are not zero.
#[derive(Default)]
struct Tally {
    counts: Vec<u64>,
    /// One longer than `counts`, since `add` always writes the next slot.
    touched: Vec<u32>,
    touched_len: usize,
}

impl Tally {
    fn grow(&mut self, len: usize) {
        if self.counts.len() < len {
            self.counts.resize(len.next_multiple_of(1024), 0);
            self.touched.resize(self.counts.len() + 1, 0);
        }
    }

    /// Free of branches: whether a block is new to a sample is too hard to predict.
    #[inline]
    fn add(&mut self, index: u32, times: u64) {
        let count = &mut self.counts[index as usize];
        self.touched[self.touched_len] = index;
        self.touched_len += usize::from(*count == 0);
        *count += times;
    }

    fn drain(&mut self) -> impl Iterator<Item = (usize, u64)> {
        let touched = &self.touched[..std::mem::take(&mut self.touched_len)];
        touched.iter().map(|&index| {
            let index = index as usize;
            (index, std::mem::take(&mut self.counts[index]))
        })
    }
}

/// Counts how often each block of one graph ran. Use one for many samples, and drain it at will.
#[derive(Default)]
pub struct BlockCounts {
    runs: Tally,
    /// Two counters for each block, one for each kind of [`Entry`].
    entries: Tally,
    /// The filling of the graph that the counters refer to.
    generation: Generation,
    /// What was counted in earlier fillings. The keys have a count of zero.
    earlier: HashMap<Counted, u64>,
}

impl BlockCounts {
    /// Reports all that was counted since the last drain, in time proportional to that.
    pub fn drain(&mut self, graph: &BlockGraph, mut report: impl FnMut(Counted)) {
        self.follow(graph);
        for (mut counted, count) in std::mem::take(&mut self.earlier) {
            *counted.count_mut() = count;
            report(counted);
        }
        self.attribute(&graph.blocks, report);
    }

    fn attribute(&mut self, blocks: &[Block], mut report: impl FnMut(Counted)) {
        for (index, count) in self.runs.drain() {
            let block = &blocks[index];
            report(Counted::Instructions {
                at: block.location(),
                count: count * u64::from(block.shape.instructions),
            });
            let to = block.location_at(block.target());
            match block.shape.exit {
                _ if block.leaves_section => {}
                Exit::Call => report(Counted::Call { to, count }),
                Exit::Jump => {
                    let from = Some(block.location_at(block.last()));
                    report(Counted::Jump { from, to, count });
                }
                _ => {}
            }
        }
        for (index, count) in self.entries.drain() {
            let (from, to) = (None, blocks[index / 2].location());
            report(if index % 2 == Entry::Call as usize {
                Counted::Call { to, count }
            } else {
                Counted::Jump { from, to, count }
            });
        }
    }

    #[cold]
    fn change_generation(&mut self, graph: &BlockGraph) {
        let old = std::mem::replace(&mut self.generation, graph.generation.clone());
        let Some(blocks) = old.get() else {
            let drained = self.runs.touched_len + self.entries.touched_len == 0;
            assert!(
                drained,
                "counts are drained before they serve another graph"
            );
            return;
        };
        let mut earlier = std::mem::take(&mut self.earlier);
        self.attribute(blocks, |mut counted| {
            let count = std::mem::take(counted.count_mut());
            *earlier.entry(counted).or_default() += count;
        });
        self.earlier = earlier;
    }
}

impl Sink for BlockCounts {
    #[inline]
    fn follow(&mut self, graph: &BlockGraph) {
        if !Generation::ptr_eq(&self.generation, &graph.generation) {
            self.change_generation(graph);
        }
        self.runs.grow(graph.blocks.len());
        self.entries.grow(graph.blocks.len() * 2);
    }

    #[inline]
    fn ran(&mut self, block: u32, times: u64) {
        self.runs.add(block, times);
    }

    #[inline]
    fn entered(&mut self, block: u32, by: Entry) {
        self.entries.add(block * 2 + by as u32, 1);
    }
}
