//! The time of each packet (SDM, "Tracking Time").

use super::packet::Packet;
use super::time::{ticks_between, widen_tsc};

/// What turns MTC and CYC packets into TSC ticks. Where a value is 0, they are ignored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Timing {
    /// An MTC packet counts 2 to this power ticks of the crystal clock.
    pub mtc_period: u8,
    /// The TSC ticks so many times in so many ticks of the crystal clock (CPUID leaf 15H).
    pub tsc_per_crystal: (u32, u32),
    /// The ratio of the TSC to the bus clock, which is the highest one without turbo.
    pub nominal_ratio: u8,
}

/// What a TMA packet has tied to the TSC.
#[derive(Clone, Copy)]
struct Crystal {
    /// The TSC at the crystal tick before the TMA.
    tsc: u64,
    /// The crystal ticks since then, up to the last MTC.
    elapsed: u64,
    /// The low bits of the crystal clock, at the TMA or the last MTC.
    count: u32,
    /// How many of them are known.
    bits: u32,
}

/// Follows the timing packets of one processor. Only the low 56 bits of its times have meaning.
#[derive(Clone, Copy, Default)]
pub(super) struct Clock {
    timing: Timing,
    now: Option<u64>,
    last_tsc: Option<u64>,
    crystal: Option<Crystal>,
    core_ratio: u8,
    /// A time, and the core cycles since.
    anchor: u64,
    cycles: u64,
    follows_cyc: bool,
    /// Whether an overflow may have dropped cycles since the anchor.
    lost_cycles: bool,
}

impl Clock {
    /// An estimate from cycles can run ahead of the next TSC packet by about this many ticks.
    const SLIP: i64 = 1 << 16;

    pub fn new(timing: Timing) -> Self {
        Self {
            timing,
            ..Self::default()
        }
    }

    pub fn reset(&mut self) {
        *self = Self::new(self.timing);
    }

    /// The time of the last timing packet. Later packets are no older.
    #[inline]
    pub fn now(&self) -> Option<u64> {
        self.now
    }

    #[inline]
    pub fn follows_cyc(&self) -> bool {
        self.follows_cyc
    }

    /// Takes any packet, and returns whether [`Self::now`] is its very time.
    #[inline]
    pub fn take(&mut self, packet: Packet) -> bool {
        let follows_cyc = self.follows_cyc;
        if packet != Packet::Pad {
            self.follows_cyc = matches!(packet, Packet::Cyc(_));
        }
        match packet {
            Packet::Tsc(tsc) => {
                self.tsc(tsc);
                return true;
            }
            Packet::Mtc(payload) => return self.mtc(payload, follows_cyc).is_some(),
            Packet::Cyc(cycles) => return self.cyc(cycles).is_some() && !self.lost_cycles,
            Packet::Tma { ctc, fast_counter } => {
                self.crystal = self.last_tsc.map(|tsc| Crystal {
                    tsc: tsc.wrapping_sub(fast_counter.into()),
                    elapsed: 0,
                    count: ctc.into(),
                    bits: u16::BITS,
                });
            }
            Packet::Cbr(ratio) if ratio != self.core_ratio => {
                self.core_ratio = ratio;
                (self.anchor, self.cycles) = (self.now.unwrap_or(0), 0);
            }
            Packet::Ovf => self.lost_cycles = true,
            _ => {}
        }
        false
    }

    fn tsc(&mut self, tsc: u64) {
        let tsc = widen_tsc(tsc, self.now.unwrap_or(tsc));
        (self.last_tsc, self.crystal) = (Some(tsc), None);
        let is_slip = |now: &u64| (0..Self::SLIP).contains(&ticks_between(tsc, *now));
        self.now = self.now.filter(is_slip).or(Some(tsc));
        // Counting afresh also makes up for the CYC that erratum SKL168 drops before a PSB.
        self.anchor_at(tsc);
    }

    fn mtc(&mut self, payload: u8, follows_cyc: bool) -> Option<()> {
        let (crystal, period) = (
            self.crystal.as_mut()?,
            u32::from(self.timing.mtc_period & 15),
        );
        let (count, bits) = (u32::from(payload) << period, period + u8::BITS);
        // With a long period, a TMA lacks the top bits of the payload.
        let mask = (1 << bits.min(crystal.bits)) - 1;
        let ticks = (count.wrapping_sub(crystal.count).wrapping_sub(1) & mask) + 1;
        (crystal.count, crystal.bits) = (count, bits);
        crystal.elapsed = crystal.elapsed.wrapping_add(ticks.into());
        let (tsc_ticks, crystal_ticks) = self.timing.tsc_per_crystal;
        let elapsed = crystal.elapsed.wrapping_mul(tsc_ticks.into());
        let tsc = crystal
            .tsc
            .wrapping_add(elapsed.checked_div(crystal_ticks.into())?);
        self.advance(tsc);
        // Otherwise the next CYC also counts cycles from before this packet.
        if follows_cyc || self.lost_cycles {
            self.anchor_at(tsc);
        }
        Some(())
    }

    fn cyc(&mut self, cycles: u64) -> Option<()> {
        self.now?;
        self.cycles = self.cycles.wrapping_add(cycles);
        let scaled = self.cycles.checked_mul(self.timing.nominal_ratio.into());
        let ticks = scaled.filter(|_| self.timing.nominal_ratio != 0)?;
        self.advance(
            self.anchor
                .wrapping_add(ticks.checked_div(self.core_ratio.into())?),
        );
        Some(())
    }

    fn anchor_at(&mut self, tsc: u64) {
        (self.anchor, self.cycles, self.lost_cycles) = (tsc, 0, false);
    }

    fn advance(&mut self, tsc: u64) {
        if self.now.is_some_and(|now| ticks_between(now, tsc) > 0) {
            self.now = Some(tsc);
        }
    }
}
