//! The state of the packet protocol.

use super::packet::Ip;
use crate::trace::Transfer;

/// What the packets so far say that the processor is doing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Phase {
    /// It runs nothing that is traced.
    #[default]
    Off,
    /// It runs traced code.
    On,
    /// An event struck at this address, and a TIP will say where it led.
    Interrupted(u64, Transfer),
    /// It dropped packets, and will say where it goes on.
    Overflowed,
    /// It has said so, but by erratum APL12 tracing may be off all the same.
    Restarted(u64),
    /// It runs traced code that could not be followed. The address is that of the last packet,
    /// if it was a TIP from which decoding can go on once a TNT follows.
    Lost(Option<u64>),
}

/// The last TNT packet, which tells whether the TIPs after it may have been deferred.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum LastTnt {
    /// There was none since the last packet that no TIP can be deferred past.
    #[default]
    None,
    /// It had room left, so a later packet forced it out.
    Partial,
    /// It may have been sent because it was full.
    Full,
}

impl LastTnt {
    pub fn of(count: u8) -> Self {
        match count {
            6 | 47 => Self::Full,
            _ => Self::Partial,
        }
    }

    #[inline]
    pub fn of_short(header: u8) -> Self {
        match header >> 7 {
            0 => Self::Partial,
            _ => Self::Full,
        }
    }
}

#[derive(Default)]
pub(super) struct Status {
    pub phase: Phase,
    pub last_ip: u64,
    /// Whether a packet that set `last_ip` was dropped.
    pub last_ip_is_stale: bool,
    pub last_tnt: LastTnt,
    /// From a MODE.Exec packet, which takes effect at the next address.
    pub next_bitness: Option<u8>,
    pub is_16_bit: bool,
    /// Whether the next FUP only gives the address for the packet before it, so has no TIP.
    pub fup_is_bound: bool,
    /// Whether the next FUP is that of an aborted transaction.
    pub aborts: bool,
    /// Whether the processor may compress the return from a call that the walk has not seen.
    pub missed_calls: bool,
    /// Between PSB and PSBEND: the address of the FUP, once there was one.
    pub psb: Option<Option<u64>>,
}

impl Status {
    #[inline]
    pub fn expand(&mut self, ip: Option<Ip>) -> Option<u64> {
        self.last_ip = ip?.expand(self.last_ip);
        self.last_ip_is_stale &= !ip?.is_whole();
        Some(self.last_ip)
    }

    pub fn begin_psb(&mut self) {
        (self.last_ip, self.last_ip_is_stale) = (0, false);
        (self.last_tnt, self.aborts) = (LastTnt::None, false);
        self.psb = Some(None);
    }

    /// Whether the place to go on from is still to be found or confirmed.
    #[inline]
    pub fn is_seeking(&self) -> bool {
        matches!(
            self.phase,
            Phase::Overflowed | Phase::Restarted(_) | Phase::Lost(_)
        )
    }
}
