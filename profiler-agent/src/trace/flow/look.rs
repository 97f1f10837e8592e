//! How a walk finds the block at an address, and looks ahead without running it.

use super::Walk;
use crate::trace::block::{Block, Exit};
use crate::trace::graph::{Edge, Link};
use crate::trace::views::View;
use crate::trace::{CodeMemory, Sink, TraceError};

impl<M: CodeMemory, S: Sink> Walk<'_, M, S> {
    /// Moves to `address`, and returns whether there is code to follow.
    pub fn has_code_at(&mut self, address: u64) -> bool {
        self.look_up(address).is_ok()
    }

    /// Whether the next instruction enters a guest.
    pub fn is_at_guest_entry(&mut self) -> bool {
        self.resolve().is_ok_and(|id| {
            let shape = self.graph.blocks[id as usize].shape;
            shape.exit == Exit::GuestEntry && shape.instructions == 1
        })
    }

    /// Whether direct branches alone lead to `address`.
    pub fn can_reach(&mut self, address: u64) -> bool {
        const MOST_BLOCKS: usize = 1024;
        let start = self.address();
        let mut here = start;
        let reached = (0..MOST_BLOCKS).find_map(|_| {
            let Ok(id) = self.look_up(here) else {
                return Some(here == address);
            };
            let block = self.graph.blocks[id as usize];
            let is_within = address.wrapping_sub(here) <= block.last() as u64;
            here = self.address_in(&block, block.target());
            (is_within || !block.shape.exit.is_direct()).then_some(is_within)
        });
        self.place(start);
        reached.unwrap_or(false)
    }

    /// The runtime address `distance` bytes from the start of `block`.
    pub(super) fn address_in(&self, block: &Block, distance: i64) -> u64 {
        self.flow.isa.wrap(self.graph.address(block, distance))
    }

    /// Returns the block at the current position, and links the edge that led there.
    pub(super) fn resolve(&mut self) -> Result<u32, TraceError> {
        let link = self.flow.link;
        if self.is_at_block() {
            return Ok(link.0);
        }
        let edge = link.as_unlinked();
        let source = edge.map(|(from, edge)| (from, edge, self.graph.blocks[from as usize]));
        let flushes = self.outcome.graph_flushes;
        let id = self.look_up(self.address())?;
        let Some((from, edge, block)) = source else {
            return Ok(id);
        };
        let reached = &self.graph.blocks[id as usize];
        if edge == Edge::Target && block.leaves_section {
            self.note_entry(block.shape.exit);
        } else if self.outcome.graph_flushes == flushes
            && reached.section == block.section
            && reached.location() == block.location_at(edge.distance(&block))
        {
            self.graph.link(from, edge, id);
        }
        Ok(id)
    }

    /// Moves to `address` and returns its block, which is built if need be.
    #[inline(never)]
    pub(super) fn look_up(&mut self, address: u64) -> Result<u32, TraceError> {
        self.place(address);
        self.keep_budget();
        let view = self.view(address)?;
        let id = match self.graph.find(&view, address) {
            Some(id) => id,
            None => {
                let id = self.graph.build(&view, address, self.memory)?;
                self.sink.follow(self.graph);
                id
            }
        };
        self.flow.link = Link(id);
        Ok(id)
    }

    fn view(&mut self, address: u64) -> Result<View, TraceError> {
        if let Some(view) = self.views.find(address) {
            return Ok(view);
        }
        let view = View::at(address, self.flow.isa, self.graph, self.memory);
        let view = view.ok_or(TraceError::MissingCode)?;
        if !self.views.has_room_for(&view) {
            self.drop_views();
        }
        self.graph.bind(&view);
        self.views.add(view);
        Ok(view)
    }

    /// A link has an address only as long as its section's view is kept.
    pub(super) fn drop_views(&mut self) {
        self.flow.detach(self.graph);
        self.views.clear();
    }

    pub(super) fn keep_budget(&mut self) {
        if self.graph.is_over_budget() {
            self.drop_views();
            self.settle_strides();
            self.graph.flush();
            self.sink.follow(self.graph);
            self.outcome.graph_flushes += 1;
        }
    }
}
