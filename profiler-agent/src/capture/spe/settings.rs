//! `--event spe`, with its terms as perf spells them.

/// A few thousand records a second from a busy core.
const DEFAULT_PERIOD: u64 = 1 << 19;
/// `PMSIRR_EL1.INTERVAL`. The driver drops the other bits.
const PERIOD_BITS: u64 = 0xffff_ff00;
/// The driver's terms that only choose among operations.
const FILTERS: [&str; 5] = [
    "load_filter",
    "store_filter",
    "branch_filter",
    "event_filter",
    "min_latency",
];

/// What SPE is asked for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SpeSettings {
    /// The operations from one sampled operation to the next.
    pub(super) period: u64,
    pub(super) filters: Vec<(&'static str, u64)>,
    pub(super) exclude_user: bool,
    pub(super) exclude_kernel: bool,
}

impl SpeSettings {
    /// Reads `spe`, `spe:u` or `arm_spe/period=4096,load_filter/u`. Any other event gives `None`.
    pub fn parse(text: &str) -> Option<Result<Self, String>> {
        let text = text.trim().to_ascii_lowercase().replace('-', "_");
        let (name, rest) = text.split_at(text.find(['/', ':']).unwrap_or(text.len()));
        let (terms, modifiers) = match rest.strip_prefix('/') {
            Some(rest) => rest.split_once('/').unwrap_or((rest, "")),
            None => ("", rest),
        };
        // perf names the first PMU, which on most machines has all CPUs.
        matches!(name, "spe" | "arm_spe" | "arm_spe_0")
            .then(|| Self::of(terms, modifiers.trim_start_matches(':')))
    }

    fn of(terms: &str, modifiers: &str) -> Result<Self, String> {
        if !matches!(modifiers, "" | "u" | "k" | "uk" | "ku") {
            return Err("the modifiers of spe are u and k".into());
        }
        let mut settings = Self {
            period: DEFAULT_PERIOD,
            filters: Vec::new(),
            exclude_user: modifiers == "k",
            exclude_kernel: modifiers == "u",
        };
        for term in terms
            .split(',')
            .map(str::trim)
            .filter(|term| !term.is_empty())
        {
            let (name, value) = term.split_once('=').unwrap_or((term, "1"));
            let value = match value.strip_prefix("0x") {
                Some(digits) => u64::from_str_radix(digits, 16),
                None => value.parse(),
            };
            let value = value.map_err(|_| format!("{name} takes a number"))?;
            match (name, FILTERS.iter().find(|filter| **filter == name)) {
                (_, Some(filter)) => {
                    settings.filters.retain(|(name, _)| name != filter);
                    settings.filters.push((filter, value));
                }
                ("period", _) if (256..=PERIOD_BITS).contains(&value) => {
                    settings.period = value & PERIOD_BITS
                }
                ("period", _) => return Err(format!("period is outside of 256 to {PERIOD_BITS}")),
                ("ts_enable" | "jitter", _) if value == 1 => {}
                _ => {
                    return Err(format!(
                        "the terms of spe are period, {}",
                        FILTERS.join(", ")
                    ));
                }
            }
        }
        Ok(settings)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn takes_events_as_perf_spells_them() {
        let expected = SpeSettings {
            period: 4096,
            filters: vec![("load_filter", 1), ("event_filter", 8)],
            exclude_user: false,
            exclude_kernel: true,
        };
        for text in [
            "spe/period=4096,load_filter,event_filter=8/u",
            "arm_spe_0/ts_enable=1,load_filter=1, event_filter=0x8,period=4100/:u",
        ] {
            assert_eq!(SpeSettings::parse(text), Some(Ok(expected.clone())));
        }
        for text in ["spe", " SPE ", "arm_spe//", "spe:k"] {
            assert_eq!(
                SpeSettings::parse(text).unwrap().unwrap().period,
                DEFAULT_PERIOD
            );
        }
        for text in [
            "spe:p",
            "spe/period=0/",
            "spe/period=x/",
            "spe/pa_enable=1/",
        ] {
            assert!(SpeSettings::parse(text).unwrap().is_err(), "{text}");
        }
        assert_eq!(SpeSettings::parse("speed"), None);
    }
}
