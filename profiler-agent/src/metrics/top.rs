//! Counters for the hottest label sets, and one for all the rest.
//!
//! Each amount goes to exactly one series, so rates add up. A series that loses its place stops
//! growing but stays until it has been scraped, and one that returns goes on from its old value.

use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use prometheus::CounterVec;

/// The value of every label of the series that takes the rest.
pub const OTHER: &str = "other";

/// How long a series that does not grow is exported.
pub const EXPIRY: Duration = Duration::from_secs(5 * 60);
/// The same for a series that was displaced, and whose place is needed.
const DISPLACED_EXPIRY: Duration = Duration::from_secs(2 * 60);
/// How long the value of an expired series is remembered. Prometheus has forgotten it by then.
pub const MEMORY: Duration = Duration::from_secs(60 * 60);
/// Heat halves in this time.
const HALF_LIFE: Duration = Duration::from_secs(30);
/// How much hotter a newcomer must be than the series that it displaces.
const MARGIN: f64 = 2.0;
/// The label sets whose heat is followed, for each place.
const CANDIDATES_PER_PLACE: usize = 4;

pub type Labels = Vec<Arc<str>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    /// It has no series.
    Candidate,
    /// Its series grows.
    Counted,
    /// Its series is still exported, while its amounts go to the rest.
    Displaced,
}

struct Entry<const N: usize> {
    state: State,
    /// Recent amounts of the first family.
    heat: f64,
    totals: [f64; N],
    /// When its series last grew, if it has had one.
    grew: Option<Instant>,
}

/// `N` families that share their label sets, which are ranked by the first.
pub struct Top<const N: usize> {
    families: [CounterVec; N],
    other: Vec<&'static str>,
    /// How many label sets may be exported.
    places: usize,
    entries: HashMap<Labels, Entry<N>>,
    updated: Option<Instant>,
}

impl<const N: usize> Top<N> {
    /// The families have `label_count` labels, and will have at most `series` in all.
    pub fn new(families: [CounterVec; N], label_count: usize, series: usize) -> Self {
        let other = vec![OTHER; label_count];
        families
            .iter()
            .for_each(|family| _ = family.with_label_values(&other));
        Self {
            families,
            other,
            places: series / N - 1,
            entries: HashMap::default(),
            updated: None,
        }
    }

    pub fn update(&mut self, amounts: impl Iterator<Item = (Labels, [f64; N])>, now: Instant) {
        self.age(now);
        let mut sums = HashMap::<Labels, [f64; N]>::default();
        for (labels, amounts) in amounts {
            sums.entry(labels)
                .or_insert([0.0; N])
                .iter_mut()
                .zip(amounts)
                .for_each(|(sum, amount)| *sum += amount);
        }
        let mut hottest_first = Vec::with_capacity(sums.len());
        for (labels, amounts) in sums {
            let new = Entry {
                state: State::Candidate,
                heat: 0.0,
                totals: [0.0; N],
                grew: None,
            };
            let entry = self.entries.entry(labels.clone()).or_insert(new);
            entry.heat += amounts[0];
            hottest_first.push((entry.heat, labels, amounts));
        }
        hottest_first.sort_unstable_by(|a, b| b.0.total_cmp(&a.0));
        self.promote(hottest_first.iter().map(|(_, labels, _)| labels));

        for (_, labels, amounts) in hottest_first {
            let entry = self
                .entries
                .get_mut(&labels)
                .filter(|entry| entry.state == State::Counted);
            let labels = if entry.is_some() {
                texts(&labels)
            } else {
                self.other.clone()
            };
            self.families
                .iter()
                .zip(amounts)
                .for_each(|(family, amount)| family.with_label_values(&labels).inc_by(amount));
            if let Some(entry) = entry {
                entry
                    .totals
                    .iter_mut()
                    .zip(amounts)
                    .for_each(|(total, amount)| *total += amount);
                entry.grew = Some(now);
            }
        }
        self.trim();
    }

    fn age(&mut self, now: Instant) {
        let elapsed = self
            .updated
            .replace(now)
            .map_or(Duration::ZERO, |updated| now - updated);
        let cooling = 0.5f64.powf(elapsed.div_duration_f64(HALF_LIFE));
        for (labels, entry) in &mut self.entries {
            entry.heat *= cooling;
            let still = entry.grew.map_or(Duration::ZERO, |grew| now - grew);
            match entry.state {
                State::Candidate if still > MEMORY => (entry.grew, entry.totals) = (None, [0.0; N]),
                State::Counted | State::Displaced
                    if still > EXPIRY
                        || entry.state == State::Displaced && still > DISPLACED_EXPIRY =>
                {
                    entry.state = State::Candidate;
                    self.families
                        .iter()
                        .for_each(|family| _ = family.remove_label_values(&texts(labels)));
                }
                _ => {}
            }
        }
    }

    /// Gives series to those of `hottest_first` that deserve one.
    fn promote<'a>(&mut self, hottest_first: impl Iterator<Item = &'a Labels>) {
        let in_state = |state| {
            self.entries
                .iter()
                .filter(move |(_, entry)| entry.state == state)
        };
        let mut coldest_last: Vec<_> = in_state(State::Counted)
            .map(|(labels, entry)| (entry.heat, labels.clone()))
            .collect();
        coldest_last.sort_unstable_by(|a, b| b.0.total_cmp(&a.0));
        // A quarter of the places are kept for the displaced, so that a newcomer need not wait.
        let mut free_to_count = (self.places - self.places / 4).saturating_sub(coldest_last.len());
        let mut free_to_export =
            self.places - coldest_last.len() - in_state(State::Displaced).count();

        for labels in hottest_first {
            let Entry {
                state,
                heat,
                totals,
                ..
            } = self.entries[labels];
            if state == State::Counted || state == State::Candidate && free_to_export == 0 {
                continue;
            }
            if free_to_count > 0 {
                free_to_count -= 1;
            } else if let Some((_, coldest)) =
                coldest_last.pop_if(|(coldest, _)| heat > *coldest * MARGIN)
            {
                self.set_state(&coldest, State::Displaced);
            } else {
                break;
            }
            self.set_state(labels, State::Counted);
            if state == State::Candidate {
                free_to_export -= 1;
                self.families
                    .iter()
                    .zip(totals)
                    .for_each(|(family, total)| {
                        family.with_label_values(&texts(labels)).inc_by(total)
                    });
            }
        }
    }

    fn set_state(&mut self, labels: &Labels, state: State) {
        self.entries
            .entry(labels.clone())
            .and_modify(|entry| entry.state = state);
    }

    /// Forgets the coldest of the candidates that have no value to remember.
    fn trim(&mut self) {
        let keep = CANDIDATES_PER_PLACE * self.places;
        let mut heats: Vec<_> = self
            .entries
            .values()
            .filter(|entry| entry.grew.is_none())
            .map(|entry| entry.heat)
            .collect();
        if heats.len() > keep {
            let (_, &mut limit, _) = heats.select_nth_unstable_by(keep, |a, b| b.total_cmp(a));
            self.entries
                .retain(|_, entry| entry.grew.is_some() || entry.heat > limit);
        }
    }
}

fn texts(labels: &Labels) -> Vec<&str> {
    labels.iter().map(|label| &**label).collect()
}
