//! Stretches of wall-clock time, and which of them an answer stands on.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

/// Milliseconds since 1970.
pub type Millis = i64;

/// A shorter hole is the jitter of ticks.
pub const SEAM: Millis = 250;

/// `time`, as the history keeps it.
pub fn millis(time: SystemTime) -> Millis {
    let since = time.duration_since(UNIX_EPOCH).unwrap_or_default();
    since.as_millis() as Millis
}

/// From `start` up to `end`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
pub struct Period {
    /// Its first moment.
    pub start: Millis,
    /// The moment after it.
    pub end: Millis,
}

impl Period {
    /// Its length, or 0 if it ends before it starts.
    pub fn length(self) -> Millis {
        (self.end - self.start).max(0)
    }

    /// The part of it that is in `other`.
    pub fn within(self, other: Self) -> Self {
        Self {
            start: self.start.max(other.start),
            end: self.end.min(other.end),
        }
    }

    /// Whether a tick counts as within `range`. Of ranges that follow each other, one has it.
    pub fn is_centred_in(self, range: Self) -> bool {
        (range.start..range.end).contains(&self.start.midpoint(self.end))
    }

    /// As `About::time` has it.
    pub fn time(self) -> (SystemTime, Duration) {
        let duration = |millis: Millis| Duration::from_millis(millis.max(0) as u64);
        (UNIX_EPOCH + duration(self.start), duration(self.length()))
    }
}

/// What an answer was made of.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(default)]
pub struct Coverage {
    /// When the agent was watching, in order. Between two of these is a gap.
    pub covered: Vec<Period>,
    /// How much of that is in stretches without a sample.
    pub idle_ms: Millis,
    /// What was left out, and why.
    pub warnings: Vec<String>,
}

impl Coverage {
    /// Adds a stretch. [`Self::join`] must follow.
    pub(super) fn add(&mut self, period: Period, is_idle: bool) {
        self.idle_ms += if is_idle { period.length() } else { 0 };
        self.covered
            .extend((period.length() != 0).then_some(period));
    }

    /// Sorts the stretches, and makes one of those that touch.
    pub(super) fn join(&mut self) {
        self.covered.sort_unstable();
        self.covered.dedup_by(|next, last| {
            let touches = next.start <= last.end + SEAM;
            if touches {
                last.end = last.end.max(next.end);
            }
            touches
        });
    }

    /// Adds that of another answer.
    pub fn extend(&mut self, other: Self) {
        self.covered.extend(other.covered);
        self.idle_ms += other.idle_ms;
        self.warnings.extend(other.warnings);
        self.join();
    }

    /// From the first moment that is covered to the last.
    pub fn bounds(&self) -> Option<Period> {
        Some(Period {
            start: self.covered.first()?.start,
            end: self.covered.last()?.end,
        })
    }

    /// The time that is covered.
    pub fn total(&self) -> Millis {
        self.covered.iter().map(|period| period.length()).sum()
    }

    /// What it lacks of `range`. At either end, a tick is not missed.
    pub fn gaps(&self, range: Period) -> Vec<Period> {
        let starts = [range.start].into_iter();
        let starts = starts.chain(self.covered.iter().map(|period| period.end));
        let ends = self.covered.iter().map(|period| period.start);
        let gaps = starts.zip(ends.chain([range.end]));
        gaps.map(|(start, end)| Period { start, end })
            .filter(|gap| {
                let is_at_edge = gap.start == range.start || gap.end == range.end;
                gap.length() > if is_at_edge { 1500 } else { 0 }
            })
            .collect()
    }
}
