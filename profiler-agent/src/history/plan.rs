//! Finds where the data of a range is, and reads it.

use std::io::ErrorKind;
use std::path::PathBuf;

use anyhow::Result;

use super::Period;
use super::layout::{Listing, Sum, Window};
use super::query::{Answer, Query};
use super::recorder::Recent;
use crate::profile::Profile;

/// More damaged files than this are only counted.
const MAX_WARNINGS: usize = 10;

/// One file to read, and the windows that it holds.
pub struct Part {
    pub sum: Option<Sum>,
    pub windows: Vec<Window>,
}

/// Where the data of a range is. Nothing is in it twice.
pub struct Plan {
    pub state_dir: PathBuf,
    pub parts: Vec<Part>,
    pub slices: Recent,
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
        let threads = query.threads.min(self.parts.len()).max(1);
        let share = |first| self.read(self.parts.iter().skip(first).step_by(threads), query);
        let mut answer = std::thread::scope(|scope| {
            let others =
                Vec::from_iter((1..threads).map(|first| scope.spawn(move || share(first))));
            let mut answer = share(0)?;
            for other in others {
                let other = other.join().expect("reading does not panic")?;
                answer.profile.absorb(&other.profile, false, |_| true);
                answer.coverage.extend(other.coverage);
                answer.last_window = answer.last_window.max(other.last_window);
            }
            query.check(&answer.profile).map(|()| answer)
        })?;
        let warnings = &mut answer.coverage.warnings;
        if let more @ 1.. = warnings.len().saturating_sub(MAX_WARNINGS) {
            warnings.truncate(MAX_WARNINGS);
            warnings.push(format!("skipped {more} more files that cannot be read"));
        }
        answer.add_slices(&self.slices, query)?;
        answer.settle();
        Ok(answer)
    }

    fn read<'a>(&self, parts: impl Iterator<Item = &'a Part>, query: &Query) -> Result<Answer> {
        let mut answer = Answer::default();
        let read = |path: PathBuf, into: &mut Profile| {
            let file = std::fs::read(self.state_dir.join(path))?;
            query.read(&file, into).map(drop)
        };
        let (profile, coverage) = (&mut answer.profile, &mut answer.coverage);
        for Part { sum, windows } in parts {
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
                        let path = self.state_dir.join(window.path());
                        (coverage.warnings).push(format!("skipped {}: {error:#}", path.display()));
                    }
                }
            }
            query.check(profile)?;
        }
        Ok(answer)
    }
}

fn is_gone(error: &anyhow::Error) -> bool {
    let error = error.downcast_ref::<std::io::Error>();
    error.is_some_and(|error| error.kind() == ErrorKind::NotFound)
}
