//! Holds elements until the trace unit says whether they were really executed.

use std::collections::VecDeque;

use super::element::{AtomRun, Element};
use super::{Config, Event, Transaction};
use crate::trace::TraceError;

/// Far more than any processor has in flight. Only damaged trace or registers get here.
const MAX_HELD: usize = 1 << 12;

/// Commits and cancels count *P0 elements*. Other elements share the fate of the one before them.
pub(super) struct Speculation {
    /// Elements that can be followed, oldest first.
    committed: VecDeque<Element>,
    /// The others, each with whether it is a P0 element, as the first is. Atoms are single.
    held: VecDeque<(Element, bool)>,
    /// The P0 elements in `held`.
    depth: u32,
    max_depth: u32,
    transaction_start_is_p0: bool,
}

impl Speculation {
    pub fn new(config: &Config) -> Self {
        Self {
            committed: VecDeque::new(),
            held: VecDeque::new(),
            depth: 0,
            max_depth: config.max_speculation,
            transaction_start_is_p0: config.transaction_start_is_p0,
        }
    }

    /// Takes the oldest element that is committed.
    pub fn pop(&mut self) -> Option<Element> {
        self.committed.pop_front()
    }

    pub fn push(&mut self, element: Element) -> Result<(), TraceError> {
        if self.max_depth == 0 {
            self.committed.push_back(element);
            return Ok(());
        }
        match element {
            Element::Atoms(run) => (0..run.count).rev().try_for_each(|index| {
                let (bits, count) = (run.bits >> index & 1, 1);
                self.hold(Element::Atoms(AtomRun { bits, count }), true)
            }),
            Element::Exception { .. }
            | Element::SourceAddress(_)
            | Element::Q(_)
            | Element::Unseen => self.hold(element, true),
            Element::Note(Event::Transaction(Transaction::Start)) => {
                self.hold(element, self.transaction_start_is_p0)
            }
            _ => self.hold(element, false),
        }
    }

    /// Stands in for `count` P0 elements that were in flight when decoding began.
    pub fn push_unseen(&mut self, count: u32) -> Result<(), TraceError> {
        (0..count.min(self.max_depth)).try_for_each(|_| self.push(Element::Unseen))
    }

    fn hold(&mut self, element: Element, is_p0: bool) -> Result<(), TraceError> {
        if self.held.len() == MAX_HELD {
            return Err(TraceError::BadPacket);
        }
        self.held.push_back((element, is_p0));
        self.depth += u32::from(is_p0);
        // What goes beyond the unit's depth is committed without a packet.
        self.commit(self.depth.saturating_sub(self.max_depth));
        Ok(())
    }

    /// Commits the oldest `count` P0 elements.
    pub fn commit(&mut self, mut count: u32) {
        while let Some((element, is_p0)) = self.held.pop_front_if(|held| !held.1 || count > 0) {
            count -= u32::from(is_p0);
            self.depth -= u32::from(is_p0);
            self.committed.push_back(element);
        }
    }

    /// Cancels the newest `count` P0 elements. Time has passed all the same, so its notes stay.
    pub fn cancel(&mut self, count: u32) {
        let depth = self.depth.saturating_sub(count);
        let mut kept = Vec::new();
        while self.depth > depth
            && let Some(held @ (element, is_p0)) = self.held.pop_back()
        {
            self.depth -= u32::from(is_p0);
            if let Element::TraceInfo
            | Element::Note(Event::Timestamp(_) | Event::Cycles(_) | Event::Programmed(_)) =
                element
            {
                kept.push(held);
            }
        }
        self.held.extend(kept.into_iter().rev());
        self.commit(0);
    }

    /// Inverts the newest atom, which voids the addresses after it.
    pub fn mispredict(&mut self) {
        for index in (0..self.held.len()).rev() {
            match &mut self.held[index].0 {
                Element::Atoms(atom) => return atom.bits ^= 1,
                Element::Address(_) => drop(self.held.remove(index)),
                Element::Unseen => return,
                _ => {}
            }
        }
    }
}
