//! What each element means for the flow of the program.

use std::collections::VecDeque;

use super::Event;
use super::element::{AtomRun, Element};
use crate::trace::a64::INSTRUCTION_BYTES;
use crate::trace::block::Exit;
use crate::trace::flow::waypoints::{Departure, Passed};
use crate::trace::flow::{Atoms, Walk};
use crate::trace::{CodeMemory, Outcome, Sink, TraceError, Transfer};

/// The exception of SVC, HVC and SMC, whose return address is after the instruction.
const CALL: u16 = 2;
/// A trace unit's return stack has at most 15 entries.
const RETURN_STACK_DEPTH: usize = 16;
/// No program runs so far without a taken branch. This bounds the work for a damaged address.
const MAX_STRAIGHT_BYTES: u64 = 1 << 20;

/// What the elements so far say about where the program is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Place {
    /// Nothing, until the next address.
    #[default]
    Unknown,
    /// Tracing starts at the next address.
    Starting,
    /// At an address that came while nothing was followed. Tracing `starts` there, or was on.
    Announced { address: u64, starts: bool },
    /// Where the walk is.
    Known,
    /// It took an indirect branch, to the next address or else to the top of the return stack.
    Branched(Departure),
    /// It took an exception. The handler is at the next address, if it is traced.
    Interrupted { is_call: bool, return_address: u64 },
    /// It ran so many instructions (a Q element) from where the walk is to the next address.
    Counted(Option<u32>),
}

/// What is remembered of the traced program between turns.
#[derive(Default)]
pub(super) struct Status {
    place: Place,
    /// The trace unit's return stack, newest last.
    returns: VecDeque<u64>,
}

impl Status {
    /// Forgets where the program is. Calls may be missed from here on, so returns are too.
    pub fn lose_track(&mut self) {
        self.place = Place::Unknown;
        self.returns.clear();
    }

    /// The address that the last turn announced for the next.
    pub fn announced(&self) -> Option<u64> {
        match self.place {
            Place::Announced { address, .. } => Some(address),
            _ => None,
        }
    }

    fn note(&mut self, passed: Passed) {
        let links = matches!(
            passed.exit,
            Exit::Call | Exit::ZeroLengthCall | Exit::IndirectCall
        );
        if links && passed.atom {
            if self.returns.len() == RETURN_STACK_DEPTH {
                self.returns.pop_front();
            }
            self.returns.push_back(passed.end);
        }
    }
}

/// Takes the committed elements of one turn.
pub(super) trait Consumer {
    fn atoms(&mut self, atoms: AtomRun);
    fn address(&mut self, address: u64);
    fn element(&mut self, element: Element);
    fn fail(&mut self, error: TraceError);
}

/// Passes over a turn. An address or a start of tracing at its very end holds for the next.
pub(super) struct Bystander<'a, E> {
    pub status: &'a mut Status,
    pub outcome: Outcome,
    pub events: E,
}

impl<E: FnMut(Event)> Consumer for Bystander<'_, E> {
    fn atoms(&mut self, atoms: AtomRun) {
        if atoms.count > 0 {
            self.status.lose_track();
        }
    }

    fn address(&mut self, address: u64) {
        let starts = matches!(
            self.status.place,
            Place::Starting | Place::Announced { starts: true, .. }
        );
        self.status.place = Place::Announced { address, starts };
    }

    fn element(&mut self, element: Element) {
        match element {
            Element::Address(address) => self.address(address),
            Element::TraceOn => self.status.place = Place::Starting,
            Element::Note(event) => (self.events)(event),
            Element::Context(_) | Element::TraceInfo => {}
            _ => self.status.lose_track(),
        }
    }

    fn fail(&mut self, error: TraceError) {
        self.outcome.fail(error);
        self.status.lose_track();
    }
}

/// Drives a walk by elements. Events are worked out only if `EVENTS`.
pub(super) struct Follower<'a, M, S, E, const EVENTS: bool> {
    pub status: &'a mut Status,
    pub walk: Walk<'a, M, S>,
    pub has_return_stack: bool,
    pub events: E,
}

impl<M: CodeMemory, S: Sink, E: FnMut(Event), const EVENTS: bool> Follower<'_, M, S, E, EVENTS> {
    /// Readies the walk for a P0 element, and returns whether the program's place is known.
    #[inline(never)]
    fn resume(&mut self) -> bool {
        match self.status.place {
            Place::Known => return true,
            Place::Branched(departure) if self.has_return_stack => {
                // A call is matched against the stack before its own return address is pushed.
                let above = 1 + usize::from(departure.exit == Exit::IndirectCall);
                let index = self.status.returns.len().wrapping_sub(above);
                if let Some(target) = self.status.returns.remove(index) {
                    self.address(target);
                    return true;
                }
                // The call was in code that could not be followed, and that was counted.
                self.leave(Place::Unknown);
            }
            Place::Branched(_) | Place::Counted(_) => self.fail(TraceError::Mismatch),
            // The handler was not traced.
            Place::Interrupted { return_address, .. } => {
                let (address, starts) = (return_address, true);
                self.leave(Place::Announced { address, starts });
                self.address(address);
                return true;
            }
            Place::Announced { address, .. } => {
                self.address(address);
                return true;
            }
            Place::Unknown | Place::Starting => {}
        }
        self.status.lose_track();
        false
    }

    /// Goes out of the trace's sight.
    fn leave(&mut self, place: Place) {
        match std::mem::replace(&mut self.status.place, place) {
            Place::Branched(departure) => self.walk.report_departure(departure, 0),
            Place::Interrupted {
                is_call,
                return_address,
            } => self.trap(is_call, return_address, 0),
            _ => {}
        }
    }

    /// Reports an exception, from a system call's instruction or else the one that did not run.
    fn trap(&mut self, is_call: bool, return_address: u64, to: u64) {
        if is_call {
            let (from, exit) = (return_address.wrapping_sub(INSTRUCTION_BYTES), Exit::Trap);
            self.walk.report_departure(Departure { from, exit }, to);
        } else {
            self.walk.report(Transfer::Trap, return_address, to);
        }
    }

    #[inline(always)]
    fn pass(&mut self, atoms: &mut Atoms) {
        let passed = if EVENTS || self.has_return_stack {
            self.pass_watching(atoms)
        } else {
            self.walk.pass::<false>(atoms, |_| {})
        };
        match passed {
            Ok(None) => {}
            Ok(Some(departure)) => self.status.place = Place::Branched(departure),
            Err(error) => self.fail(error),
        }
    }

    #[inline(never)]
    fn pass_watching(&mut self, atoms: &mut Atoms) -> Result<Option<Departure>, TraceError> {
        // A range goes on through blocks that end without a P0 instruction.
        let mut open = None;
        let result = self.walk.pass::<true>(atoms, |passed| {
            self.status.note(passed);
            let start = open.take().map_or(passed.start, |(start, _)| start);
            if passed.exit == Exit::Fall {
                open = Some((start, passed.end));
            } else {
                let (end, executed) = (passed.end, passed.atom);
                (self.events)(Event::Range {
                    start,
                    end,
                    executed,
                });
            }
        });
        if let Some((start, end)) = open {
            self.range(start, end);
        }
        result
    }

    fn range(&mut self, start: u64, end: u64) {
        if start != end {
            let executed = true;
            (self.events)(Event::Range {
                start,
                end,
                executed,
            });
        }
    }

    /// The bytes from here to `end`, if the program can have run straight through them.
    fn distance_to(&self, end: u64) -> Result<u64, TraceError> {
        let bytes = end.checked_sub(self.walk.position());
        let bytes = bytes.filter(|&bytes| bytes <= MAX_STRAIGHT_BYTES);
        bytes.ok_or(TraceError::Mismatch)
    }

    fn run_straight(&mut self, end: u64) -> Result<(), TraceError> {
        let start = end - self.distance_to(end)?;
        let result = self.walk.pass_straight(end);
        self.range(start, self.walk.position());
        result
    }

    fn exception(&mut self, kind: u16, return_address: u64) {
        // An exception can strike before the first instruction of another's handler.
        if let Place::Interrupted { .. } = self.status.place {
            self.address(return_address);
        }
        if self.resume()
            && let Err(error) = self.run_straight(return_address)
        {
            self.fail(error);
        }
        (self.events)(Event::Exception {
            kind,
            return_address,
        });
        self.status.place = Place::Interrupted {
            is_call: kind == CALL,
            return_address,
        };
    }

    /// Runs straight to the block `last`, and through it by its atom.
    fn run_through(&mut self, last: Passed) -> Result<(), TraceError> {
        let start = self.walk.position();
        self.walk.pass_straight(last.start)?;
        let atom = &mut Atoms::new(last.atom.into(), 1);
        if let Some(departure) = self.walk.pass::<false>(atom, |_| {})? {
            self.status.place = Place::Branched(departure);
        }
        self.status.note(last);
        self.range(start, last.end);
        Ok(())
    }

    fn source_address(&mut self, address: u64) -> Result<(), TraceError> {
        if !self.resume() {
            // The branch itself is known to have run.
            self.address(address);
        }
        self.distance_to(address)?;
        let last = self.walk.look_ahead(address, false)?;
        if last.end.wrapping_sub(INSTRUCTION_BYTES) != address || last.exit == Exit::Fall {
            return Err(TraceError::Mismatch);
        }
        self.run_through(last)
    }

    /// The path of a Q element to `target` is known only if no instruction but the last branches.
    fn q(&mut self, instructions: Option<u32>, target: u64) -> Result<(), TraceError> {
        let start = self.walk.position();
        let end = instructions
            .and_then(|count| start.checked_add(u64::from(count) * INSTRUCTION_BYTES))
            .filter(|&end| self.distance_to(end).is_ok());
        if end == Some(start) {
            return Ok(());
        }
        if let Some(end) = end {
            let last = self.walk.look_ahead(end - INSTRUCTION_BYTES, true)?;
            if last.end == end && !matches!(last.exit, Exit::Fall | Exit::Waypoint) {
                let atom = last.exit != Exit::Conditional || target != end;
                return self.run_through(Passed { atom, ..last });
            } else if last.end >= end && target == end {
                return self.run_straight(end);
            }
        }
        self.unknown_path(instructions)
    }

    fn unknown_path(&mut self, instructions: Option<u32>) -> Result<(), TraceError> {
        self.walk.outcome.instructions += u64::from(instructions.unwrap_or(0));
        (self.events)(Event::UnknownPath(instructions));
        Err(TraceError::UnknownPath)
    }

    #[inline(never)]
    fn rare_address(&mut self, place: Place, address: u64) {
        self.status.place = Place::Known;
        match place {
            // A context may still follow, and then the address is another thread's.
            Place::Starting => {
                let starts = true;
                self.status.place = Place::Announced { address, starts };
                return;
            }
            Place::Announced { starts: true, .. } => self.walk.report(Transfer::Resume, 0, address),
            Place::Interrupted {
                is_call,
                return_address,
            } => self.trap(is_call, return_address, address),
            Place::Counted(instructions) => {
                if let Err(error) = self.q(instructions, address) {
                    self.fail(error);
                }
                return self.address(address);
            }
            // The edge that the walk is on may still have to be counted as a call.
            Place::Known if address == self.walk.position() => return,
            _ => self.walk.note(Transfer::Found, 0, address),
        }
        self.walk.place(address);
    }
}

impl<M: CodeMemory, S: Sink, E: FnMut(Event), const EVENTS: bool> Consumer
    for Follower<'_, M, S, E, EVENTS>
{
    #[inline(always)]
    fn atoms(&mut self, run: AtomRun) {
        let mut atoms = Atoms::new(run.bits, run.count);
        while !atoms.is_empty() && (matches!(self.status.place, Place::Known) || self.resume()) {
            self.pass(&mut atoms);
        }
    }

    #[inline(always)]
    fn address(&mut self, address: u64) {
        match self.status.place {
            Place::Branched(departure) => self.walk.land(departure, address),
            place => return self.rare_address(place, address),
        }
        self.status.place = Place::Known;
    }

    #[inline(never)]
    fn element(&mut self, element: Element) {
        let mut result = Ok(());
        match element {
            Element::Atoms(atoms) => self.atoms(atoms),
            Element::Address(address) => self.address(address),
            Element::Exception {
                kind,
                return_address,
            } => self.exception(kind, return_address),
            Element::SourceAddress(address) => result = self.source_address(address),
            Element::Q(instructions) => match self.resume() {
                true => self.status.place = Place::Counted(instructions),
                false => result = self.unknown_path(instructions),
            },
            Element::TraceOn => self.leave(Place::Starting),
            Element::Diverted => self.leave(Place::Unknown),
            Element::TraceInfo => self.status.returns.clear(),
            Element::Note(event) => {
                if let Event::Timestamp(ticks) = event {
                    self.walk.set_time(Some(ticks));
                    self.walk.tick();
                }
                (self.events)(event);
            }
            Element::Context(_) | Element::Unseen => {}
        }
        if let Err(error) = result {
            self.fail(error);
        }
    }

    #[inline(never)]
    fn fail(&mut self, error: TraceError) {
        self.walk.fail(error);
        self.status.lose_track();
    }
}
