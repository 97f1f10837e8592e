//! Where a call ends: at the return instructions of its function, and of those that this jumps to.

use std::collections::{BTreeSet, VecDeque};

use anyhow::{Result, bail, ensure};

use super::body::Body;
use super::code::Code;
use super::instruction::{Flow, Instruction, Reference, Via};
use super::tables::cold_parts;

/// The most instructions that are decoded for one function.
const MAX_INSTRUCTIONS: usize = 1 << 20;
/// The most places at which pieces of code are entered.
const MAX_BODIES: usize = 1024;
/// The most instructions of padding between two functions.
const MAX_PADDING: usize = 64;

#[derive(Default)]
pub struct Exits {
    pub returns: Vec<Instruction>,
    /// The jumps that were not followed, and their targets if they are direct.
    pub tail_calls: Vec<(Instruction, Option<u64>)>,
    /// The direct jumps to one of the entries that were asked about.
    pub reentries: Vec<Instruction>,
}

/// A way out of a piece.
struct Edge {
    from: Instruction,
    to: u64,
    /// Whether the stack pointer may be the entry's.
    is_bare: bool,
    /// How many tail calls lead to `from`.
    depth: u8,
}

struct Search<'a> {
    code: &'a Code<'a>,
    entries: &'a BTreeSet<u64>,
    exits: Exits,
    seen: BTreeSet<u64>,
    edges: VecDeque<Edge>,
    decoded: usize,
}

impl Exits {
    /// The exits of `function` and its `cold` parts, through at most `max_depth` tail calls.
    pub fn find(
        code: &Code<'_>,
        function: &Body,
        cold: &[u64],
        entries: &BTreeSet<u64>,
        max_depth: u8,
    ) -> Result<Self> {
        let mut search = Search {
            code,
            entries,
            exits: Self::default(),
            seen: BTreeSet::new(),
            edges: VecDeque::new(),
            decoded: 0,
        };
        search.add(function, 0)?;
        for &part in cold {
            search.add(&Body::around(code, part)?, 0)?;
        }
        let mut bodies = 0;
        while let Some(edge) = search.edges.pop_front() {
            if !search.seen.contains(&edge.to) {
                bodies += 1;
                ensure!(bodies <= MAX_BODIES, "its code is in too many parts");
                search.follow(&edge, max_depth)?;
            }
        }
        Ok(search.exits)
    }
}

impl Search<'_> {
    fn add(&mut self, body: &Body, depth: u8) -> Result<()> {
        self.add_piece(body, depth)?;
        let parts = cold_parts(self.code, body);
        parts
            .iter()
            .try_for_each(|part| self.add_piece(part, depth))
    }

    fn add_piece(&mut self, body: &Body, depth: u8) -> Result<()> {
        self.decoded += body.iter().len();
        ensure!(self.decoded <= MAX_INSTRUCTIONS, "it has too much code");
        let piece = &body.piece;
        for &from in body.iter().filter(|one| self.seen.insert(one.address)) {
            let is_bare = !piece.has_frame(from.address);
            let flow = match (from.flow, from.reference) {
                (Flow::IndirectJump(Via::Slot), Some(Reference::Data(slot, _))) => self
                    .code
                    .image
                    .fixed_slot(slot)
                    .map_or(from.flow, Flow::Jump),
                _ => from.flow,
            };
            match flow {
                Flow::Return => self.exits.returns.push(from),
                Flow::IndirectJump(via) if !body.stays(self.code, &from, via) => {
                    self.exits.tail_calls.push((from, None));
                }
                Flow::Jump(to) | Flow::Branch(to) => {
                    if self.entries.contains(&to) {
                        self.exits.reentries.push(from);
                    }
                    // What cannot happen is compiled to nothing, at the function's end.
                    let is_impossible = to == piece.addresses.end && !is_bare;
                    if !piece.addresses.contains(&to) && !is_impossible {
                        self.edges.push_back(Edge {
                            from,
                            to,
                            is_bare,
                            depth,
                        });
                    }
                }
                _ => {}
            }
        }
        if let Some(&from) = body.overrun(self.code) {
            self.edges.push_back(Edge {
                from,
                to: self.past_padding(from.end()),
                is_bare: false,
                depth,
            });
        }
        Ok(())
    }

    fn past_padding(&self, mut address: u64) -> u64 {
        for _ in 0..MAX_PADDING {
            match self.code.instruction(address) {
                Ok(one) if one.is_idle && self.code.piece(address).is_err() => address = one.end(),
                _ => break,
            }
        }
        address
    }

    /// For errata of the Cortex-A53, linkers move an instruction out of its function and branch back.
    fn past_veneer(&self, address: u64) -> Option<u64> {
        let moved = self.code.instruction(address).ok()?;
        let back = self.code.instruction(moved.end()).ok()?;
        let is_veneer = !self.code.arch.call_pushes
            && moved.flow == Flow::Next
            && !back.continues()
            && self.code.piece(address).is_err();
        back.target().filter(|_| is_veneer)
    }

    fn follow(&mut self, edge: &Edge, max_depth: u8) -> Result<()> {
        let is_certain = !edge.from.continues();
        if self.code.is_linkage(edge.to) {
            // Every caller passes the entry of the table, so it is the second choice.
            let place = match is_certain {
                true => edge.from,
                false => self.code.instruction(edge.to)?,
            };
            self.exits.tail_calls.push((place, Some(edge.to)));
            return Ok(());
        }
        if let Some(to) = self.past_veneer(edge.to) {
            self.seen.insert(edge.to);
            self.edges.push_back(Edge {
                to,
                is_bare: false,
                ..*edge
            });
            return Ok(());
        }
        let body = Body::from(self.code, edge.to).and_then(ordinary);
        let is_call = body.as_ref().map_or(edge.is_bare, |body| {
            body.piece.addresses.start == edge.to && edge.is_bare && !body.piece.has_frame(edge.to)
        });
        match body {
            Ok(body) if !(is_call && is_certain && edge.depth >= max_depth) => {
                self.add(&body, edge.depth.saturating_add(is_call.into()))
            }
            Err(error) if !(is_call && is_certain) => {
                bail!("it goes on in {}: {error:#}", self.code.name(edge.to))
            }
            _ => {
                self.exits.tail_calls.push((edge.from, Some(edge.to)));
                Ok(())
            }
        }
    }
}

/// Refuses code such as a retpoline, whose returns are not those of a call from outside.
pub fn ordinary(body: Body) -> Result<Body> {
    let inside = body.piece.addresses.start + 1..body.piece.addresses.end;
    let calls_inside =
        |one: &Instruction| matches!(one.flow, Flow::Call(Some(to)) if inside.contains(&to));
    let returns = body.iter().any(|one| one.flow == Flow::Return);
    ensure!(
        returns || !body.iter().any(calls_inside),
        "it leaves through a call into its own middle"
    );
    Ok(body)
}
