//! The flow engine: follows a program through the block graph, for any kind of trace.
//!
//! A packet layer supplies three things: *atoms* (one bit for each conditional branch or
//! compressed return), targets of indirect branches, and addresses at which events struck.
//! The walk goes no further than these prove, so it ends where perf's does.

mod look;
mod state;
mod steps;
pub(super) mod waypoints;

use super::block::{Exit, Isa};
use super::graph::Link;
use super::strides::STRIDE_ATOMS;
use super::views::Views;
use super::{BlockGraph, CodeMemory, Entry, Outcome, Sink, Step, TraceError, Transfer};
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
        flow.reached.inspect(|&ticks| sink.time(ticks));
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
        self.note(Transfer::Pause, 0, 0);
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
    pub fn report(&mut self, transfer: Transfer, from: u64, to: u64) {
        self.outcome.branches += 1;
        self.note(transfer, from, to);
    }

    /// Tells the sink of a step that no block ends in.
    #[inline]
    pub fn note(&mut self, transfer: Transfer, from: u64, to: u64) {
        self.sink.step(Step {
            from,
            to,
            instructions: self.outcome.instructions,
            bytes: 0,
            transfer,
        });
    }

    /// Sets the time of the packets that follow. The sink learns of it once the walk reaches one.
    pub fn set_time(&mut self, ticks: Option<u64>) {
        self.flow.now = ticks;
    }

    /// Whether the sink has the time of the packets being read.
    #[inline]
    pub fn is_on_time(&self) -> bool {
        !S::WANTS_TIME || self.flow.now == self.flow.reached
    }

    /// Says that the walk has reached the packet being read.
    #[inline]
    pub fn tick(&mut self) {
        if !self.is_on_time() {
            self.flow.reached = self.flow.now;
            self.flow.now.inspect(|&ticks| self.sink.time(ticks));
        }
    }

    /// Walks to the branch that the next atom is for, which has the time of the atom's packet.
    pub fn approach(&mut self) -> Result<(), TraceError> {
        if !self.is_on_time() {
            self.run::<true>()?;
            self.tick();
        }
        Ok(())
    }

    /// Notes that no return from a call made so far will be compressed.
    pub fn forget_returns(&mut self) {
        self.flow.returns.forget();
    }

    /// Whether the last mismatch was at a compressed return that the walk has no call for.
    pub fn lacked_a_call(&self) -> bool {
        self.flow.returns.ran_out
    }

    /// Counts `error` and gives up the window.
    pub fn fail(&mut self, error: TraceError) {
        self.outcome.fail(error);
        self.give_up();
    }

    /// Gives up the window.
    pub fn give_up(&mut self) {
        self.outcome.cut_calls += self.flow.abandon();
        self.note(Transfer::Lost, 0, 0);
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
            let taken = self.address_in(&block, block.target());
            // With address filters, a branch of any kind can leave the traced range. By erratum
            // SKL014, the packet may lack the target of one that is direct and unconditional.
            let leaves = match (block.shape.exit, target) {
                (Exit::Jump | Exit::Call, None) => !self.memory.is_traced(taken),
                (Exit::Jump | Exit::Call | Exit::ZeroLengthCall | Exit::Conditional, _) => {
                    target == Some(taken)
                }
                _ => false,
            };
            if leaves {
                self.tick();
            }
            match block.shape.exit {
                Exit::Conditional if leaves => {
                    self.count(id);
                    self.branched(id, taken);
                }
                exit if exit.is_direct() => self.step(id),
                _ => return self.leave(target.unwrap_or(0)).map(drop),
            }
            if leaves {
                return Ok(());
            }
            laps.check(taken, 0)?;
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
        if S::WANTS_STEPS || self.flow.atoms.count < 4 * STRIDE_ATOMS {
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
            self.branched(id, self.address());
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
            Exit::IndirectJump
            | Exit::FarJump
            | Exit::Trap
            | Exit::TrapReturn
            | Exit::GuestEntry => {}
            // Atoms are sent before the target of a return, never after it.
            Exit::Return if self.flow.atoms.count == 0 => {
                self.outcome.cut_calls += u64::from(!self.flow.returns.pop());
            }
            _ => return Err(TraceError::Mismatch),
        }
        self.count(link.0);
        self.tick();
        self.branched(link.0, target);
        Ok(node.exit)
    }

    /// Reports that block `id` branched to `target`.
    #[inline(always)]
    fn branched(&mut self, id: u32, target: u64) {
        self.outcome.branches += 1;
        if S::WANTS_STEPS {
            let step = self.graph.step(id, target, self.outcome.instructions);
            self.sink.step(step);
        }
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
}
