//! The flow engine: follows a program through the block graph, for any kind of trace.
//!
//! A packet layer supplies three things: *atoms* (one bit for each conditional branch or
//! compressed return), targets of indirect branches, and addresses at which events struck.
//! The walk goes no further than these prove, so it ends where perf's does.

mod state;
mod steps;

use super::block::{Exit, Isa};
use super::graph::{Edge, Link};
use super::strides::STRIDE_ATOMS;
use super::views::{View, Views};
use super::{BlockGraph, CodeMemory, Entry, Outcome, Sink, TraceError};
use state::Laps;
pub(super) use state::{Atoms, Flow};

/// A [`Flow`] at work in one address space. [`Walk::end`] must be called.
pub(super) struct Walk<'a, M, S> {
    flow: &'a mut Flow,
    graph: &'a mut BlockGraph,
    memory: &'a mut M,
    sink: &'a mut S,
    views: Views,
    pub outcome: Outcome,
}

impl<'a, M: CodeMemory, S: Sink> Walk<'a, M, S> {
    pub fn new(
        flow: &'a mut Flow,
        graph: &'a mut BlockGraph,
        memory: &'a mut M,
        sink: &'a mut S,
    ) -> Self {
        sink.follow(graph);
        Self {
            flow,
            graph,
            memory,
            sink,
            views: Views::new(),
            outcome: Outcome::default(),
        }
    }

    /// Leaves the flow independent of the graph and the address space, which may both change.
    pub fn end(mut self) -> Outcome {
        self.settle_strides();
        self.flow.detach(self.graph);
        self.outcome
    }

    /// Puts the program at `address`, without a branch.
    pub fn place(&mut self, address: u64) {
        self.flow.place(address);
    }

    /// Sets the instruction set of the code from here on.
    pub fn set_isa(&mut self, isa: Isa) {
        if self.flow.isa != isa {
            self.drop_views();
            self.flow.isa = isa;
        }
    }

    /// Reports a branch that no block ends in: an interrupt, or a start of tracing.
    #[inline]
    pub fn report(&mut self, from: u64, to: u64) {
        self.outcome.branches += 1;
        self.sink.branch(from, to);
    }

    /// Notes that no return from a call made so far will be compressed.
    pub fn forget_returns(&mut self) {
        self.flow.returns.forget();
    }

    /// Counts `error` and gives up the window.
    pub fn fail(&mut self, error: TraceError) {
        self.outcome.fail(error);
        self.outcome.cut_calls += self.flow.abandon();
    }

    /// Takes more atoms. They are walked later, in batches.
    #[inline]
    pub fn push(&mut self, atoms: Atoms) -> Result<(), TraceError> {
        if !self.flow.atoms.has_room_for(atoms) {
            self.make_room_for(atoms)?;
        }
        self.flow.atoms.append(atoms);
        Ok(())
    }

    #[inline(never)]
    fn make_room_for(&mut self, atoms: Atoms) -> Result<(), TraceError> {
        self.stride()?;
        if !self.flow.atoms.has_room_for(atoms) {
            self.catch_up()?;
        }
        let has_room = self.flow.atoms.has_room_for(atoms);
        has_room.then_some(()).ok_or(TraceError::Mismatch)
    }

    /// Walks as far as the atoms go. Some are left if an indirect branch's target is still to come.
    #[inline(never)]
    pub fn catch_up(&mut self) -> Result<(), TraceError> {
        self.run::<false>()
    }

    /// Walks through all the atoms.
    pub fn use_up_atoms(&mut self) -> Result<(), TraceError> {
        self.catch_up()?;
        match self.flow.atoms.count {
            0 => Ok(()),
            _ => Err(TraceError::Mismatch),
        }
    }

    /// Walks to the next indirect branch or uncompressed return, and takes it to `target`.
    #[inline(always)]
    pub fn branch_to(&mut self, target: u64) -> Result<(), TraceError> {
        let exit = self.branch_out(target)?;
        self.arrive(target, exit);
        Ok(())
    }

    /// [`Self::branch_to`], up to the arrival: the instruction set may be another one there.
    #[inline(always)]
    pub fn branch_out(&mut self, target: u64) -> Result<Exit, TraceError> {
        self.run::<true>()?;
        self.leave(target)
    }

    /// Walks to the branch that took the program out of the trace's sight, to `target` if known.
    pub fn branch_away(&mut self, target: Option<u64>) -> Result<(), TraceError> {
        self.use_up_atoms()?;
        let mut laps = Laps::default();
        loop {
            let id = self.resolve()?;
            let block = self.graph.blocks[id as usize];
            let address = |distance| self.flow.isa.wrap(self.graph.address(&block, distance));
            let (last, taken) = (address(block.last()), address(block.target()));
            match block.shape.exit {
                // With address filters, a branch of any kind can leave the traced range.
                Exit::Conditional if target == Some(taken) => {
                    self.count(id);
                    self.report(last, taken);
                    return Ok(());
                }
                exit if exit.is_direct() => {
                    self.step(id);
                    if exit != Exit::Fall && target == Some(taken) {
                        return Ok(());
                    }
                    laps.check(taken, 0)?;
                }
                _ => return self.leave(target.unwrap_or(0)).map(drop),
            }
        }
    }

    /// Walks until the instruction at `address` is next. Only direct branches may be on the way.
    pub fn run_to(&mut self, address: u64) -> Result<(), TraceError> {
        self.use_up_atoms()?;
        self.keep_budget();
        let mut laps = Laps::default();
        loop {
            let here = self.address();
            if here == address {
                return Ok(());
            }
            laps.check(here, 0)?;
            let id = self.resolve()?;
            let block = self.graph.blocks[id as usize];
            let bytes = address.wrapping_sub(here);
            if bytes <= block.last() as u64 {
                let isa = self.flow.isa;
                let prefix = self.graph.prefix(id, bytes as u16, isa, self.memory)?;
                self.sink.follow(self.graph);
                self.count(prefix);
                self.place(address);
            } else if block.shape.exit.is_direct() {
                self.step(id);
            } else {
                return Err(TraceError::Mismatch);
            }
        }
    }

    fn address(&self) -> u64 {
        self.flow.address(self.graph)
    }

    #[inline]
    fn is_at_block(&self) -> bool {
        (self.flow.link.0 as usize) < self.graph.nodes.len()
    }

    /// Walks until the atoms run out or, if `TO_BRANCH`, on to the block that needs an address.
    #[inline(always)]
    fn run<const TO_BRANCH: bool>(&mut self) -> Result<(), TraceError> {
        self.stride()?;
        self.race::<TO_BRANCH>()?;
        if self.is_at_block() {
            return Ok(());
        }
        self.run_on::<TO_BRANCH>()
    }

    /// The rest of [`Self::run`], which builds and links blocks.
    #[inline(never)]
    fn run_on<const TO_BRANCH: bool>(&mut self) -> Result<(), TraceError> {
        let mut laps = Laps::default();
        while !self.is_at_block() && (TO_BRANCH || self.flow.atoms.count > 0) {
            let id = self.resolve()?;
            let block = &self.graph.blocks[id as usize];
            laps.check(self.graph.address(block, 0), self.flow.atoms.count)?;
            self.race::<TO_BRANCH>()?;
        }
        Ok(())
    }

    #[inline(always)]
    fn race<const TO_BRANCH: bool>(&mut self) -> Result<(), TraceError> {
        steps::race::<TO_BRANCH, S>(self.flow, self.graph, self.sink, &mut self.outcome)
    }

    #[inline(always)]
    fn stride(&mut self) -> Result<(), TraceError> {
        // Short runs of atoms come from branchy code, whose many paths would only churn the cache.
        if S::WANTS_BRANCHES || self.flow.atoms.count < 4 * STRIDE_ATOMS {
            return Ok(());
        }
        steps::stride(self.flow, self.graph, self.sink, &mut self.outcome)
    }

    fn settle_strides(&mut self) {
        let ran = |block, times| self.sink.ran(block, times);
        self.graph.strides.settle(&self.graph.nodes, ran);
    }

    #[inline]
    fn count(&mut self, id: u32) {
        self.sink.ran(id, 1);
        self.outcome.instructions += u64::from(self.graph.nodes[id as usize].instructions);
    }

    /// Runs the current block, `id`, whose exit is direct.
    fn step(&mut self, id: u32) {
        let (block, node) = (
            self.graph.blocks[id as usize],
            self.graph.nodes[id as usize],
        );
        self.count(id);
        if node.exit == Exit::Call {
            self.flow.returns.push(node.after);
        }
        self.flow.link = node.next[1];
        if node.exit != Exit::Fall {
            self.report(self.graph.address(&block, block.last()), self.address());
        }
        if block.leaves_section {
            self.arrive(self.address(), node.exit);
        }
    }

    /// Runs the current block, which must end in a branch that needs an address.
    #[inline(always)]
    fn leave(&mut self, target: u64) -> Result<Exit, TraceError> {
        let link = self.flow.link;
        let node = self.graph.nodes[link.0 as usize];
        match node.exit {
            Exit::IndirectCall => self.flow.returns.push(node.after),
            Exit::IndirectJump | Exit::Far => {}
            // Atoms are sent before the target of a return, never after it.
            Exit::Return if self.flow.atoms.count == 0 => {
                self.outcome.cut_calls += u64::from(!self.flow.returns.pop());
            }
            _ => return Err(TraceError::Mismatch),
        }
        self.count(link.0);
        self.outcome.branches += 1;
        if S::WANTS_BRANCHES {
            let block = &self.graph.blocks[link.0 as usize];
            self.sink
                .branch(self.graph.address(block, block.last()), target);
        }
        Ok(node.exit)
    }

    /// Moves to `address`, where `exit` led. Missing code is an error only once it has to be run.
    #[inline(always)]
    fn arrive(&mut self, address: u64, exit: Exit) {
        let view = self.views.guess(address);
        match view.and_then(|view| self.graph.find(view, address)) {
            Some(id) => self.flow.link = Link(id),
            None if self.look_up(address).is_ok() => {}
            None => return,
        }
        self.note_entry(exit);
    }

    #[inline]
    fn note_entry(&mut self, exit: Exit) {
        let by = match exit {
            Exit::Call | Exit::IndirectCall => Entry::Call,
            Exit::Jump | Exit::IndirectJump => Entry::Jump,
            _ => return,
        };
        self.sink.entered(self.flow.link.0, by);
    }

    /// Returns the block at the current position, and links the edge that led there.
    fn resolve(&mut self) -> Result<u32, TraceError> {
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
    fn look_up(&mut self, address: u64) -> Result<u32, TraceError> {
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
    fn drop_views(&mut self) {
        self.flow.detach(self.graph);
        self.views.clear();
    }

    fn keep_budget(&mut self) {
        if self.graph.is_over_budget() {
            self.drop_views();
            self.settle_strides();
            self.graph.flush();
            self.sink.follow(self.graph);
            self.outcome.graph_flushes += 1;
        }
    }
}
