//! Merges a range of the history.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use super::layout::{Listing, Sum, Window};
use super::recorder::Recent;
use super::{Coverage, Filter, Period};
use crate::output::pprof::{self, Selection};
use crate::profile::{Owner, Profile, State, Weight};

/// More damaged files than this are only counted.
const MAX_WARNINGS: usize = 10;

/// What is asked of the history.
#[derive(Clone, Debug)]
pub struct Query {
    /// A stored window counts whole if any of it is in this.
    pub range: Period,
    /// Whose samples.
    pub filter: Filter,
    /// Leaves out the windows up to this one, which the asker has read for itself.
    pub after: u64,
    /// Whether addresses, processes and labels are kept. Without them, far more stacks are alike.
    pub is_detailed: bool,
    /// Whether it wants a timeline, which only the flight recorder has.
    pub is_timed: bool,
    /// It fails rather than hold more stacks.
    pub max_stacks: usize,
}

/// A merged range.
#[derive(Default)]
pub struct Answer {
    /// The samples and the waits.
    pub profile: Profile,
    /// The time that they are from.
    pub coverage: Coverage,
    /// The number of the last stored window that was read.
    pub last_window: u64,
}

/// A range has more stacks than its query allows.
#[derive(Debug)]
pub(super) struct TooLarge(usize);

impl std::fmt::Display for TooLarge {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let limit = self.0;
        write!(
            out,
            "that is over {limit} different stacks: narrow the range or the scope"
        )
    }
}

/// One file to read, and the windows that it holds.
pub(super) struct Part {
    pub sum: Option<Sum>,
    pub windows: Vec<Window>,
}

/// Where the data of a range is. Nothing is in it twice.
pub(super) struct Plan {
    pub state_dir: PathBuf,
    pub parts: Vec<Part>,
    pub slices: Recent,
}

impl Query {
    /// All of `range`, in detail.
    pub fn new(range: Period) -> Self {
        Self {
            range,
            filter: Filter::default(),
            after: 0,
            is_detailed: true,
            is_timed: false,
            max_stacks: 10_000_000,
        }
    }

    /// Answers from the files alone, whether or not an agent is writing more.
    pub fn of_files(&self, state_dir: &Path) -> Result<Answer> {
        Plan::new(&Listing::read(state_dir)?, Vec::new(), self).merge(self)
    }

    /// From the oldest stored moment to the newest.
    pub fn stored(state_dir: &Path) -> Result<Option<Period>> {
        let windows = Listing::read(state_dir)?.windows.into_iter();
        Ok(windows.map(|window| window.period).reduce(|a, b| Period {
            start: a.start.min(b.start),
            end: a.end.max(b.end),
        }))
    }

    fn owner(&self, owner: Owner) -> Option<Owner> {
        self.filter.admits(&owner).then(|| match self.is_detailed {
            true => owner,
            false => Owner {
                comm: owner.comm,
                workload: owner.workload,
                ..Owner::default()
            },
        })
    }

    pub(super) fn check(&self, profile: &Profile) -> Result<()> {
        ensure!(
            profile.stacks.len() <= self.max_stacks,
            TooLarge(self.max_stacks)
        );
        Ok(())
    }
}

impl Plan {
    pub fn new(listing: &Listing, mut recent: Recent, query: &Query) -> Self {
        let range = query.range;
        let is_wanted = |window: &Window| {
            !query.is_timed
                && window.number > query.after
                && window.period.within(range).length() != 0
        };
        let mut windows: Vec<_> = listing.windows.iter().copied().filter(is_wanted).collect();
        // The recorder is finer than the files, so it has the say on the windows that it holds. It may
        // have lost the beginning of its oldest.
        if let Some(oldest) = recent.first().cloned() {
            let number = oldest.window.number;
            let lost = Period {
                start: oldest.window.period.start,
                end: oldest.period.start,
            };
            let needs_lost = lost.within(range).length() != 0;
            windows.retain(|at| at.number < number || at.number == number && needs_lost);
            if windows.last().is_some_and(|last| last.number == number) {
                recent.retain(|slice| slice.window.number != number);
            } else if oldest.window.is_idle && needs_lost && number > query.after {
                // It is still open, and nothing is missed of it.
                windows.push(Window {
                    period: lost,
                    ..oldest.window
                });
            }
        }
        recent.retain(|at| at.window.number > query.after && at.period.is_centred_in(range));

        let (mut parts, mut rest) = (Vec::new(), &windows[..]);
        while let Some(first) = rest.first() {
            let at = listing.sums.partition_point(|sum| sum.first < first.number);
            let sum = listing.sums.get(at).copied().filter(|sum| {
                let last = rest.get((sum.last - sum.first) as usize);
                sum.first == first.number && last.is_some_and(|last| last.number == sum.last)
            });
            let count = sum.map_or(1, |sum| (sum.last - sum.first) as usize + 1);
            let windows = rest[..count].to_vec();
            parts.push(Part { sum, windows });
            rest = &rest[count..];
        }
        Self {
            state_dir: listing.state_dir.clone(),
            parts,
            slices: recent,
        }
    }

    pub fn merge(&self, query: &Query) -> Result<Answer> {
        let mut answer = Answer::default();
        let selection = Selection {
            owner: &|owner| query.owner(owner),
            addresses: query.is_detailed,
        };
        let read = |path: PathBuf, into: &mut Profile| {
            let file = std::fs::read(self.state_dir.join(path))?;
            pprof::read(&file, selection, into).map(drop)
        };
        let (profile, coverage) = (&mut answer.profile, &mut answer.coverage);
        let mut damaged = 0;
        for Part { sum, windows } in &self.parts {
            let is_read = sum.is_some_and(|sum| read(sum.path(), profile).is_ok());
            for window in windows {
                answer.last_window = window.number;
                if window.is_idle {
                    coverage.add(window.period.within(query.range), true);
                    continue;
                }
                match (!is_read).then(|| read(window.path(), profile)) {
                    None | Some(Ok(())) => coverage.add(window.period, false),
                    // It has expired since it was listed.
                    Some(Err(error)) if is_gone(&error) => {}
                    Some(Err(error)) => {
                        damaged += 1;
                        let path = self.state_dir.join(window.path());
                        let warning = format!("skipped {}: {error:#}", path.display());
                        (coverage.warnings).extend((damaged <= MAX_WARNINGS).then_some(warning));
                    }
                }
            }
            query.check(profile)?;
        }
        if let more @ 1.. = damaged.saturating_sub(MAX_WARNINGS) {
            (coverage.warnings).push(format!("skipped {more} more files that cannot be read"));
        }
        answer.add_slices(&self.slices, query)?;
        answer.settle();
        Ok(answer)
    }
}

fn is_gone(error: &anyhow::Error) -> bool {
    let error = error.downcast_ref::<std::io::Error>();
    error.is_some_and(|error| error.kind() == ErrorKind::NotFound)
}

impl Answer {
    pub(super) fn add_slices(&mut self, slices: &Recent, query: &Query) -> Result<()> {
        let keep = |owner: &Owner| query.filter.admits(owner);
        for recorded in slices {
            (self.profile).absorb(&recorded.slice.profile, query.is_timed, keep);
            self.coverage.add(recorded.period, recorded.window.is_idle);
            query.check(&self.profile)?;
        }
        Ok(())
    }

    /// Adds what an agent has answered, as pprof.
    pub fn add_pprof(&mut self, file: &[u8]) -> Result<()> {
        let mut counts = pprof::read(file, Selection::ALL, &mut self.profile)?;
        let coverage = counts.remove("coverage").unwrap_or_default();
        self.coverage.extend(serde_json::from_value(coverage)?);
        self.settle();
        Ok(())
    }

    /// What the outputs say of it.
    pub fn about(&self, title: String) -> crate::output::About {
        let coverage = serde_json::json!(self.coverage);
        crate::output::About {
            title,
            time: self.coverage.bounds().map(Period::time),
            counts: [("coverage".to_owned(), coverage)].into_iter().collect(),
        }
    }

    /// Leaves one event, since periods of different ones cannot be added, and counts what is left.
    pub(super) fn settle(&mut self) {
        let profile = &mut self.profile;
        let mut weights = vec![Weight::default(); profile.measures.len()];
        for (stack, &weight) in &profile.stacks {
            if stack.state == State::Running {
                weights[stack.measure as usize] += weight;
            }
        }
        let most = (0..).zip(&weights).max_by_key(|(_, weight)| weight.samples);
        let (kept, samples) = most.map_or((0, 0), |(at, weight)| (at, weight.samples));
        for (other, weight) in (0..).zip(&weights) {
            if other != kept && weight.samples != 0 {
                let [kept, name] = [kept, other].map(|at| &profile.measures[at as usize].name);
                self.coverage.warnings.push(format!(
                    "left out {} samples of {name}: a profile shows one event, and most are of {kept}",
                    weight.samples
                ));
                let stacks = &mut profile.stacks;
                stacks.retain(|stack, _| stack.measure != other || stack.state != State::Running);
                profile.branches.retain(|edge, _| edge.measure != other);
            }
        }
        profile.totals.samples = samples;
        let traced = profile.traced.values().map(|traced| traced.instructions);
        profile.totals.trace.instructions = traced.sum();
        self.coverage.join();
    }
}
