//! `snapshot --when`: gathers slow calls until there are enough.

use std::time::Duration;

use anyhow::{Error, anyhow};
use tokio::sync::oneshot;

use crate::capture::Status;
use crate::probe::Rule;
use crate::profile::{Builder, Profile};

pub struct Catch {
    rules: Vec<Rule>,
    wanted: usize,
    caught: Profile,
    /// Dropped when there is no reason to go on.
    waiting: Option<oneshot::Sender<()>>,
}

impl Catch {
    /// The receiver is done once `wanted` calls are caught, or no more can be.
    pub fn new(rules: &[Rule], wanted: u32) -> (Self, oneshot::Receiver<()>) {
        let (waiting, done) = oneshot::channel();
        let catch = Self {
            rules: rules.to_vec(),
            wanted: wanted as usize,
            caught: Profile::default(),
            waiting: Some(waiting),
        };
        (catch, done)
    }

    pub fn count(&self) -> usize {
        self.caught.timeline.slow.len()
    }

    pub fn is_full(&self) -> bool {
        self.count() == self.wanted
    }

    /// Takes the calls that have ended. All else that `builder` has gathered is dropped.
    pub fn collect(&mut self, builder: &mut Builder<'_>, status: &Status) {
        let mut totals = builder.take().totals;
        totals.samples = 0;
        (totals.truncated, totals.unwound_by_agent) = Default::default();
        self.caught.totals += totals;
        let room = self.wanted - self.count();
        for capture in builder.take_captures().iter().take(room) {
            self.caught.absorb(capture, true, |_| true);
        }
        let triggers = &status.triggers[..self.rules.len()];
        if self.is_full() || triggers.iter().all(|trigger| trigger.disarmed != 0) {
            self.waiting = None;
        }
    }

    /// The calls, or why there are none.
    pub fn finish(self, status: &Status) -> Result<Profile, Error> {
        if self.count() != 0 {
            if self.count() < self.wanted {
                log::warn!("caught {} of {} calls", self.count(), self.wanted);
            }
            return Ok(self.caught);
        }
        let explain = |(rule, trigger): (&Rule, &crate::capture::TriggerStatus)| {
            let (name, tally) = (rule.name(), &trigger.tally);
            let longest = Duration::from_nanos(tally.longest_ns);
            match tally.buckets.iter().sum::<u64>() {
                _ if tally.no_room != 0 => format!(
                    "the rings had no room for {} slow calls of `{name}`",
                    tally.no_room
                ),
                0 => format!("no call of `{name}` was seen from start to end"),
                calls => format!("the longest of {calls} calls of `{name}` took {longest:.2?}"),
            }
        };
        let reasons: Vec<_> = self
            .rules
            .iter()
            .zip(&status.triggers)
            .map(explain)
            .collect();
        Err(anyhow!("no slow call was caught: {}", reasons.join("; ")))
    }
}
