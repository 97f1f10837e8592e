//! A question to the history, and its answer.

use std::path::Path;

use anyhow::{Result, ensure};
use serde_json::{Map, Value};

use super::layout::Listing;
use super::plan::Plan;
use super::recorder::Recent;
use super::{Coverage, Filter, Period};
use crate::output::pprof::{self, Selection};
use crate::output::{About, Format};
use crate::profile::{Owner, Profile, State, Weight};

/// What sets stacks apart. The less that is, the more are alike, and the quicker they merge.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Detail {
    /// All that is stored.
    All,
    /// Functions, and the names of threads.
    Threads,
    /// Functions and workloads.
    Workloads,
    /// Functions, and the names of processes.
    Processes,
}

impl Detail {
    /// What `format` shows.
    pub fn of(format: Format) -> Self {
        match format {
            Format::Pprof | Format::Perfetto => Self::All,
            _ => Self::Threads,
        }
    }
}

/// What is asked of the history.
#[derive(Clone, Debug)]
pub struct Query {
    /// A stored window counts whole if any of it is in this.
    pub range: Period,
    /// Whose samples.
    pub filter: Filter,
    /// Leaves out the windows up to this one, which the asker has read for itself.
    pub after: u64,
    /// How much of the files is kept.
    pub detail: Detail,
    /// Whether it wants a timeline, which only the flight recorder has.
    pub is_timed: bool,
    /// It fails rather than hold more stacks.
    pub max_stacks: usize,
    /// How many threads read the files.
    pub threads: usize,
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

impl Query {
    /// All of `range`, in detail.
    pub fn new(range: Period) -> Self {
        Self {
            range,
            filter: Filter::default(),
            after: 0,
            detail: Detail::All,
            threads: 1,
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

    /// Adds what it wants of a pprof file to `into`, and returns the file's counts.
    pub(super) fn read(&self, file: &[u8], into: &mut Profile) -> Result<Map<String, Value>> {
        let selection = Selection {
            owner: &|owner| self.owner(owner),
            addresses: self.detail == Detail::All,
        };
        pprof::read(file, selection, into)
    }

    fn owner(&self, owner: Owner) -> Option<Owner> {
        if !self.filter.admits(&owner) {
            return None;
        }
        let mut kept = Owner::default();
        match self.detail {
            Detail::All => kept = owner,
            Detail::Threads => kept.comm = owner.comm,
            Detail::Workloads => kept.workload = owner.workload,
            Detail::Processes => kept.process = owner.process,
        }
        Some(kept)
    }

    pub(super) fn check(&self, profile: &Profile) -> Result<()> {
        ensure!(
            profile.stacks.len() <= self.max_stacks,
            TooLarge(self.max_stacks)
        );
        Ok(())
    }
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

    /// Adds what `query` wants of an agent's answer.
    pub fn add_pprof(&mut self, file: &[u8], query: &Query) -> Result<()> {
        let mut counts = query.read(file, &mut self.profile)?;
        let coverage = counts.remove("coverage").unwrap_or_default();
        self.coverage.extend(serde_json::from_value(coverage)?);
        self.settle();
        Ok(())
    }

    /// What the outputs say of it.
    pub fn about(&self, title: String) -> About {
        let coverage = serde_json::json!(self.coverage);
        About {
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
                profile.operations.retain(|stack, _| stack.measure != other);
                profile.branches.retain(|edge, _| edge.measure != other);
            }
        }
        profile.totals.samples = samples;
        let traced = profile.traced.values().map(|traced| traced.instructions);
        profile.totals.trace.instructions = traced.sum();
        self.coverage.join();
    }
}
