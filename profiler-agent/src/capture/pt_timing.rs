//! The finer timing packets of Intel PT. TSC packets alone come only once in 2 KiB of trace.

use std::path::Path;
use std::sync::LazyLock;

const SYSFS: &str = "/sys/bus/event_source/devices/intel_pt";

/// An MTC packet every 2^3 ticks of the crystal, as perf has it: a third of a microsecond.
const MTC_PERIOD: u32 = 3;
/// A CYC packet at most every 2^7 cycles. More would crowd the branches out of a snapshot.
const CYC_THRESHOLD: u32 = 8;

/// What live trace is asked for, and what a decoder needs to read it. Without them, all is 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PtTiming {
    /// The bits of the event's config, which are those of `IA32_RTIT_CTL`.
    pub config: u64,
    /// An MTC packet counts 2 to this power ticks of the crystal clock.
    pub mtc_period: u8,
    /// The TSC ticks so many times in so many ticks of the crystal clock.
    pub tsc_per_crystal: (u32, u32),
    /// The ratio of the TSC to the bus clock.
    pub nominal_ratio: u8,
}

impl PtTiming {
    /// The bit of `config` that asks for CYC packets.
    pub const CYC: u64 = 1 << 1;
    /// The same for MTC packets.
    pub const MTC: u64 = 1 << 9;
    /// The bits that hold their period.
    pub const MTC_PERIOD: u64 = 15 << 14;
    const CYC_THRESHOLD: u64 = 15 << 19;

    /// What this machine's PMU offers.
    pub fn get() -> Self {
        static TIMING: LazyLock<PtTiming> = LazyLock::new(|| {
            PtTiming::read(|file| std::fs::read_to_string(Path::new(SYSFS).join(file)).ok())
        });
        *TIMING
    }

    fn read(file: impl Fn(&str) -> Option<String>) -> Self {
        let capability = |name: &str| {
            let text = file(&format!("caps/{name}"))?;
            u16::from_str_radix(text.trim(), 16).ok()
        };
        // Of the values that a capability lists as bits.
        let nearest = |kind: &str, values: &str, wanted: u32| {
            let offered = capability(kind)
                .filter(|&has| has != 0)
                .and(capability(values))?;
            let offered = (0..u16::BITS).filter(|value| offered >> value & 1 != 0);
            offered.min_by_key(|value| value.abs_diff(wanted))
        };
        let field = |bits: u64, value: u32| u64::from(value) << bits.trailing_zeros();
        let crystal = file("tsc_art_ratio").and_then(|text| {
            let (tsc, crystal) = text.trim().split_once(':')?;
            Some((tsc.parse().ok()?, crystal.parse().ok()?))
        });
        let ratio = file("max_nonturbo_ratio").and_then(|text| text.trim().parse().ok());

        // A hypervisor may offer the packets and hide the ratios that give them a meaning.
        let mut timing = Self::default();
        if let Some(crystal @ (1.., 1..)) = crystal
            && let Some(period) = nearest("mtc", "mtc_periods", MTC_PERIOD)
        {
            timing.config |= Self::MTC | field(Self::MTC_PERIOD, period);
            (timing.mtc_period, timing.tsc_per_crystal) = (period as u8, crystal);
        }
        if let Some(ratio @ 1..) = ratio
            && let Some(threshold) = nearest("psb_cyc", "cycle_thresholds", CYC_THRESHOLD)
        {
            timing.config |= Self::CYC | field(Self::CYC_THRESHOLD, threshold);
            timing.nominal_ratio = ratio;
        }
        timing
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(changes: &[(&str, &str)]) -> PtTiming {
        let skylake = [
            ("caps/mtc", "1"),
            ("caps/mtc_periods", "249"),
            ("caps/psb_cyc", "1"),
            ("caps/cycle_thresholds", "3fff"),
            ("tsc_art_ratio", "216:2"),
            ("max_nonturbo_ratio", "26"),
        ];
        PtTiming::read(|name| {
            let (_, text) = changes.iter().chain(&skylake).find(|it| it.0 == name)?;
            Some(format!("{text}\n"))
        })
    }

    #[test]
    fn asks_only_for_what_is_offered_and_can_be_read() {
        let expected = PtTiming {
            config: 0x40_c202,
            mtc_period: 3,
            tsc_per_crystal: (216, 2),
            nominal_ratio: 26,
        };
        assert_eq!(read(&[]), expected);
        assert_eq!(read(&[("caps/mtc_periods", "240")]).config, 0x41_8202);
        assert_eq!(read(&[("tsc_art_ratio", "0:0")]).config, 0x40_0002);
        assert_eq!(read(&[("caps/psb_cyc", "0")]).config, 0xc202 - 2);
        assert_eq!(PtTiming::read(|_| None), PtTiming::default());
    }
}
