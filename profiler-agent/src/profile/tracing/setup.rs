//! How a recording's Intel PT was set up, from `AUXTRACE_INFO`.

use crate::capture::PtTiming;
use crate::trace::pt::Timing;

/// `PERF_AUXTRACE_INTEL_PT`.
const INTEL_PT: u32 = 1;

// The indexes of the words, as in tools/perf/util/intel-pt.h. Older files end sooner.
const PMU_TYPE: usize = 0;
const SNAPSHOT_MODE: usize = 8;
const MTC_PERIOD_BITS: usize = 11;
const TSC_TICKS: usize = 12;
const CRYSTAL_TICKS: usize = 13;
const NOMINAL_RATIO: usize = 15;
const FILTER_LENGTH: usize = 16;

#[derive(Default)]
pub struct Setup {
    pub timing: Timing,
    /// Whether each piece is a copy of an overwrite buffer, as from `perf record --snapshot`.
    pub is_snapshot: bool,
    filters: Vec<Filter>,
}

/// A range of file offsets, or of kernel addresses if there is no path.
struct Filter {
    path: Option<String>,
    start: u64,
    size: u64,
}

impl Setup {
    /// That of this machine's live trace.
    pub fn live() -> Self {
        let asked = PtTiming::get();
        Self {
            timing: Timing {
                mtc_period: asked.mtc_period,
                tsc_per_crystal: asked.tsc_per_crystal,
                nominal_ratio: asked.nominal_ratio,
            },
            ..Self::default()
        }
    }

    pub fn read(kind: u32, words: &[[u8; 8]], configs: &[(u32, u64)]) -> Option<Self> {
        let word = |index: usize| words.get(index).map_or(0, |word| u64::from_le_bytes(*word));
        let mut configs = configs.iter();
        let config = configs.find(|(pmu, _)| u64::from(*pmu) == word(PMU_TYPE));
        let period = config.map_or(0, |(_, config)| config & word(MTC_PERIOD_BITS));
        let text = words.get(FILTER_LENGTH + 1..).unwrap_or_default();
        let text = text.as_flattened().get(..word(FILTER_LENGTH) as usize);
        let text = String::from_utf8_lossy(text.unwrap_or_default());
        (kind == INTEL_PT).then(|| Self {
            timing: Timing {
                mtc_period: period.unbounded_shr(word(MTC_PERIOD_BITS).trailing_zeros()) as u8,
                tsc_per_crystal: (word(TSC_TICKS) as u32, word(CRYSTAL_TICKS) as u32),
                nominal_ratio: word(NOMINAL_RATIO) as u8,
            },
            is_snapshot: word(SNAPSHOT_MODE) != 0,
            filters: text.split(',').filter_map(Filter::parse).collect(),
        })
    }

    pub fn has_filters(&self) -> bool {
        !self.filters.is_empty()
    }

    /// Whether a filter takes in `offset` of the file at `path`, or else that kernel address.
    pub fn is_in_filter(&self, path: Option<&str>, offset: u64) -> bool {
        self.filters.iter().any(|filter| {
            filter.path.as_deref() == path && offset.wrapping_sub(filter.start) < filter.size
        })
    }
}

impl Filter {
    /// Reads `filter 0xSTART/0xSIZE[@PATH]`, which is how perf passes one to the kernel.
    fn parse(text: &str) -> Option<Self> {
        let text = text.trim().strip_prefix("filter ")?;
        let (range, path) = match text.split_once('@') {
            Some((range, path)) => (range, Some(path.trim().to_owned())),
            None => (text, None),
        };
        let hex = |number: &str| u64::from_str_radix(number.trim().strip_prefix("0x")?, 16).ok();
        let (start, size) = range.split_once('/')?;
        Some(Self {
            path,
            start: hex(start)?,
            size: hex(size)?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn filters_are_ranges_of_files_or_of_the_kernel() {
        let text = b"filter 0x1000/0x20@/bin/a,tracestop 0x0/0x9,filter 0xff00/0x8\0\0\0";
        let mut words = vec![[0; 8]; FILTER_LENGTH];
        words.push((text.len() as u64 - 3).to_le_bytes());
        words.extend(text.as_chunks().0);
        let setup = Setup::read(INTEL_PT, &words, &[]).unwrap();
        assert!(setup.is_in_filter(Some("/bin/a"), 0x101f) && setup.is_in_filter(None, 0xff00));
        assert!(!setup.is_in_filter(Some("/bin/a"), 0x1020) && !setup.is_in_filter(None, 0));
        assert!(!setup.is_in_filter(Some("/bin/b"), 0x1000));
        for cut in 0..words.len() {
            assert!(
                !Setup::read(INTEL_PT, &words[..cut], &[])
                    .unwrap()
                    .has_filters()
            );
        }
    }
}
