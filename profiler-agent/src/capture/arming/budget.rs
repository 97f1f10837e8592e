//! What a trigger may cost.

use std::time::Duration;

/// What a hit of a probe is taken to cost its thread.
const HIT: Duration = Duration::from_micros(2);
/// How long a trigger stays disarmed.
const REST: Duration = Duration::from_secs(300);

#[derive(Debug, PartialEq, Eq)]
pub enum Verdict {
    Unchanged,
    Disarm(String),
    Rearm,
}

pub struct Budget {
    /// Of one CPU.
    percent: u32,
    hits: u64,
    /// How much longer it is disarmed.
    rest: Option<Duration>,
    pub overruns: u64,
}

impl Budget {
    pub fn new(percent: u32) -> Self {
        Self {
            percent,
            hits: 0,
            rest: None,
            overruns: 0,
        }
    }

    pub fn is_met(&self) -> bool {
        self.rest.is_none()
    }

    /// Takes the total of hits, `elapsed` after the last.
    pub fn check(&mut self, hits: u64, elapsed: Duration) -> Verdict {
        let new_hits = hits.saturating_sub(std::mem::replace(&mut self.hits, hits));
        if let Some(rest) = self.rest {
            self.rest = rest.checked_sub(elapsed);
            return if self.is_met() {
                Verdict::Rearm
            } else {
                Verdict::Unchanged
            };
        }
        let rate = new_hits as f64 / elapsed.as_secs_f64();
        let cost = 100.0 * rate * HIT.as_secs_f64();
        if cost <= self.percent.into() {
            return Verdict::Unchanged;
        }
        self.rest = Some(REST);
        self.overruns += 1;
        Verdict::Disarm(format!(
            "{rate:.0} hits a second cost about {cost:.0}% of a CPU, and --probe-budget is {}; it is tried again in {}",
            self.percent,
            humantime::format_duration(REST)
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_trigger_rests_after_an_overrun() {
        let (mut budget, second) = (Budget::new(5), Duration::from_secs(1));
        assert_eq!(budget.check(24_000, second), Verdict::Unchanged);
        assert!(matches!(budget.check(50_000, second), Verdict::Disarm(_)));
        assert_eq!(budget.check(900_000, REST - second), Verdict::Unchanged);
        assert_eq!(budget.check(900_000, 2 * second), Verdict::Rearm);
        assert_eq!(
            (budget.check(900_100, second), budget.overruns),
            (Verdict::Unchanged, 1)
        );
    }
}
