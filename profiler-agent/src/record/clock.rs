//! The conversion between the TSC, which stamps hardware trace, and the perf clock.

/// `time_shift`, `time_mult` and `time_zero` of `struct perf_event_mmap_page`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TscClock {
    shift: u16,
    mult: u32,
    zero: u64,
}

impl TscClock {
    /// Returns `None` for values that no kernel gives.
    pub fn new(shift: u16, mult: u32, zero: u64) -> Option<Self> {
        (shift < 64 && mult != 0).then_some(Self { shift, mult, zero })
    }

    /// The shift, the multiplier and the zero, as perf.data stores them.
    pub fn parts(&self) -> [u64; 3] {
        [self.shift.into(), self.mult.into(), self.zero]
    }

    /// The perf time of `tsc`.
    pub fn time(&self, tsc: u64) -> u64 {
        self.zero
            .wrapping_add(((u128::from(tsc) * u128::from(self.mult)) >> self.shift) as u64)
    }

    /// The first TSC value at or after the perf `time`.
    pub fn tsc(&self, time: u64) -> u64 {
        // `zero` may stand for a negative number, and a time before it for any early TSC.
        let elapsed = (time.wrapping_sub(self.zero) as i64).max(0) as u128;
        (elapsed << self.shift).div_ceil(self.mult.into()) as u64
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn converts_both_ways() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..1000 {
            let zero = random.i64(-1 << 40..1 << 40) as u64;
            let clock = TscClock::new(31, random.u32(400_000_000..2_000_000_000), zero).unwrap();
            let time = random.u64(1 << 41..1 << 55);
            let tsc = clock.tsc(time);
            assert_eq!(clock.time(tsc), time);
            assert!(clock.time(tsc - 1) < time);
        }
    }
}
