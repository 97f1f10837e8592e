//! Writes one thread's part of a trace as a trace of its own.
//!
//! The bytes of a buffer cannot be cut apart by thread: frames interleave CPUs, and addresses are
//! compressed against those of the thread before. So the committed elements are encoded again, as
//! the raw stream of an ETE that does not speculate. No code is needed for that.

use super::element::{AtomRun, Element};
use super::follower::{Bystander, Consumer};
use super::packet::MAX_ATOMS;
use super::{Event, Registers};
use crate::trace::TraceError;

/// Alignment Synchronization, Trace Info and Trace On.
const START: [u8; 16] = [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0x80, 1, 1, 0, TRACE_ON];
/// A Context packet of Non-secure AArch64 at EL0, up to its context ID.
const USER_CONTEXT: [u8; 2] = [0x81, 0xb0];
const TRACE_ON: u8 = 0x04;
/// Where the first timestamp is.
const TIMESTAMP_AT: usize = START.len() + USER_CONTEXT.len() + size_of::<u32>();

/// The trace of one thread, from consecutive turns of one source without a return stack.
pub struct Transcript {
    traces_waits: bool,
    bytes: Vec<u8>,
    /// How many of them are sure to be the thread's. An address can come before its context.
    own: usize,
    /// Whether the next address is the target of the thread's last branch.
    has_branched: bool,
    address: u64,
    timestamp: Option<u64>,
}

impl Transcript {
    /// Begins with the timestamp `ticks`, unless the trace turns out to have one. perf needs it.
    pub(super) fn new(thread: u32, traces_waits: bool, ticks: u64) -> Self {
        let mut bytes = [&START[..], &USER_CONTEXT, &thread.to_le_bytes()].concat();
        bytes.extend(timestamp(ticks, u64::MAX));
        Self {
            traces_waits,
            bytes,
            own: 0,
            has_branched: false,
            address: 0,
            timestamp: None,
        }
    }

    /// The registers of a unit that could have written it.
    pub fn registers(&self) -> Registers {
        Registers {
            idr0: 0x2801_cea1,
            idr1: 0x4100_fff0,
            idr2: 0x5000_1088 | u32::from(self.traces_waits) << 31,
            idr8: 0,
            // Context IDs and timestamps.
            configr: 1 | 1 << 6 | 1 << 11,
            devarch: 0x4770_5a13,
        }
    }

    /// The trace, which is empty if no instruction ran.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes[..self.own]
    }

    fn commit(&mut self, has_branched: bool) {
        (self.own, self.has_branched) = (self.bytes.len(), has_branched);
    }

    fn atoms(&mut self, AtomRun { bits, mut count }: AtomRun) {
        while count > 0 {
            let rest = bits << (u64::BITS - count);
            let run = (rest.leading_ones() + 1).min(count).min(MAX_ATOMS);
            let listed = rest.reverse_bits() as u8;
            let (header, taken) = match (run, count) {
                (4.., _) => {
                    let ends_in_n = (rest << (run - 1)).leading_ones() == 0;
                    (0xc0 | u8::from(ends_in_n) << 5 | (run - 4) as u8, run)
                }
                (_, 1) => (0xf6 | listed & 1, 1),
                (_, 2) => (0xd8 | listed & 3, 2),
                _ => (0xf8 | listed & 7, 3),
            };
            self.bytes.push(header);
            count -= taken;
            self.commit(true);
        }
    }

    /// Writes the target of a branch, or where tracing starts.
    pub(super) fn target(&mut self, address: u64) {
        self.address(address);
        if self.has_branched {
            self.commit(false);
        }
    }

    fn address(&mut self, address: u64) {
        let (low, middle) = ((address >> 2) as u8 & 0x7f, (address >> 9) as u8);
        match address ^ self.address {
            ..0x200 => self.bytes.extend([0x95, low]),
            0x200..0x2_0000 => self.bytes.extend([0x95, low | 0x80, middle]),
            _ => self.long_address(0x9d, address),
        }
        self.address = address;
    }

    fn long_address(&mut self, header: u8, address: u64) {
        let low = [2, 9].map(|shift| (address >> shift) as u8 & 0x7f);
        self.bytes.push(header);
        self.bytes.extend(low);
        self.bytes.extend(&address.to_le_bytes()[2..]);
        self.address = address;
    }

    fn element(&mut self, element: Element) {
        match element {
            Element::Atoms(atoms) => self.atoms(atoms),
            Element::Address(address) => self.target(address),
            // In ETE, the other kinds have no address or do not exist.
            Element::Exception {
                kind: kind @ 1..0x18,
                return_address,
            } => {
                self.bytes.extend([0x06, (kind as u8) << 1 | 1]);
                self.address(return_address);
                self.commit(false);
            }
            Element::SourceAddress(address) => {
                self.long_address(0xb8, address);
                self.commit(true);
            }
            Element::Q(count) => {
                self.bytes.push(count.map_or(0xaf, |_| 0xac));
                let count = count.into_iter().map(u64::from);
                self.bytes.extend(count.flat_map(|it| groups(it, it)));
                self.commit(true);
            }
            Element::TraceOn | Element::Diverted | Element::Exception { .. } => {
                self.bytes.push(TRACE_ON);
                self.has_branched = false;
            }
            Element::Note(Event::Timestamp(ticks)) => self.timestamp(ticks),
            Element::Note(_) | Element::Context(_) | Element::TraceInfo | Element::Unseen => {}
        }
    }

    fn timestamp(&mut self, ticks: u64) {
        let Some(last) = self.timestamp.replace(ticks) else {
            let first = self.bytes[TIMESTAMP_AT..].iter_mut();
            return (first.zip(timestamp(ticks, u64::MAX))).for_each(|(old, new)| *old = new);
        };
        let is_own = self.own == self.bytes.len();
        self.bytes.extend(timestamp(ticks, ticks ^ last));
        if is_own {
            self.own = self.bytes.len();
        }
    }
}

/// A Timestamp packet that covers the bits in `changed`.
fn timestamp(ticks: u64, changed: u64) -> impl Iterator<Item = u8> {
    std::iter::once(0x02).chain(groups(ticks, changed))
}

/// `value` in groups of seven bits, up to the highest bit of `needed`. A ninth group has eight.
fn groups(value: u64, needed: u64) -> impl Iterator<Item = u8> {
    let last = (needed.checked_ilog2().unwrap_or(0) / 7).min(8);
    (0..=last).map(move |index| match (index, (value >> (7 * index)) as u8) {
        (8, bits) => bits,
        (_, bits) => bits & 0x7f | u8::from(index < last) << 7,
    })
}

/// Passes over a turn, and writes it down.
pub(super) struct Scribe<'a, 'b, E>(pub &'a mut Transcript, pub &'a mut Bystander<'b, E>);

impl<E: FnMut(Event)> Consumer for Scribe<'_, '_, E> {
    fn atoms(&mut self, atoms: AtomRun) {
        self.element(Element::Atoms(atoms));
    }

    fn address(&mut self, address: u64) {
        self.element(Element::Address(address));
    }

    fn element(&mut self, element: Element) {
        self.0.element(element);
        match element {
            Element::Atoms(atoms) => self.1.atoms(atoms),
            _ => self.1.element(element),
        }
    }

    fn fail(&mut self, error: TraceError) {
        self.0.element(Element::Diverted);
        self.1.fail(error);
    }
}
