//! The time in a trace.

use super::framer::{Consumer, Framer};
use super::packet::Packet;
use crate::trace::TraceError;

/// Returns the 64-bit time nearest to `near` whose low 56 bits are `tsc`.
pub fn widen_tsc(tsc: u64, near: u64) -> u64 {
    near.wrapping_add_signed(ticks_between(near, tsc))
}

/// The ticks from one time to another, by their low 56 bits, which may have wrapped.
pub(super) fn ticks_between(from: u64, to: u64) -> i64 {
    (to.wrapping_sub(from) << 8) as i64 >> 8
}

/// Lists the TSC packets of one buffer from its first PSB on, as [`Timestamps::scan`] does.
pub fn timestamps(bytes: &[u8]) -> impl Iterator<Item = (usize, u64)> + use<> {
    Timestamps::default().scan(bytes)
}

/// Finds the TSC packets in consecutive pieces of a trace. After a gap, start a new one.
#[derive(Default)]
pub struct Timestamps {
    framer: Framer,
    in_psb: bool,
}

impl Timestamps {
    /// Lists the offset and the 56-bit value of each TSC packet of the next piece.
    ///
    /// A TSC among a PSB's status packets has the offset of the PSB. What began in an earlier
    /// piece has offset 0.
    pub fn scan(&mut self, piece: &[u8]) -> impl Iterator<Item = (usize, u64)> + use<> {
        let mut scan = Scan {
            psb: self.in_psb.then_some(0),
            found: Vec::new(),
        };
        self.framer.feed(piece, &mut scan);
        self.in_psb = scan.psb.is_some();
        scan.found.into_iter()
    }
}

struct Scan {
    /// The offset of the PSB whose status packets these are.
    psb: Option<usize>,
    found: Vec<(usize, u64)>,
}

impl Consumer for Scan {
    #[inline]
    fn packet(&mut self, packet: Packet, offset: usize) -> Result<(), TraceError> {
        match packet {
            Packet::Psb => self.psb = Some(offset),
            Packet::PsbEnd | Packet::Ovf => self.psb = None,
            Packet::Tsc(tsc) => self.found.push((self.psb.unwrap_or(offset), tsc)),
            _ => {}
        }
        Ok(())
    }

    fn fail(&mut self, _: TraceError) {
        self.psb = None;
    }
}
