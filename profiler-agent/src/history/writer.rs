//! The thread that turns slices into files.

use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use flate2::Compression;

use super::captures::Captures;
use super::health::Health;
use super::layout::{self, Listing, Sum, Window};
use super::recorder::Recorded;
use super::shelf::Shelf;
use super::usage::Usage;
use super::{Millis, Period, Settings, lock};
use crate::output::About;
use crate::output::pprof::{self, Selection};
use crate::profile::{Measure, Profile};

/// A sum is of the windows of this long, or of as many as have this many stacks between them.
const SUM_LENGTH: Millis = 300_000;
const SUM_STACKS: usize = 250_000;
/// A clock that jumps further than this must hold for [`CLOCK_TRIAL`] before files expire by it. Or
/// else one wrong time would erase all history.
const CLOCK_STEP: Millis = 600_000;
const CLOCK_TRIAL: Millis = 3_600_000;

/// Windows that follow each other, and await their sum.
#[derive(Default)]
struct Run {
    windows: Vec<Window>,
    stacks: usize,
    measure: Option<Measure>,
}

/// Whether the time can be trusted, going by the windows so far.
#[derive(Default)]
struct Clock {
    /// The end of the last window.
    last: Option<Millis>,
    /// How much longer it is on trial.
    trial: Millis,
}

impl Clock {
    fn pass(&mut self, window: Period) {
        let before = self.last.replace(window.end).unwrap_or(window.start);
        self.trial = match window.start - before > CLOCK_STEP {
            true => CLOCK_TRIAL,
            false => self.trial - window.length(),
        };
    }
}

pub struct Writer {
    state_dir: PathBuf,
    settings: Arc<Mutex<Settings>>,
    health: Health,
    shelf: Shelf,
    captures: Captures,
    run: Run,
    clock: Clock,
    /// A full disk is reported once.
    is_failing: bool,
}

impl Writer {
    pub fn new(
        state_dir: PathBuf,
        listing: Listing,
        settings: Arc<Mutex<Settings>>,
        health: Health,
    ) -> Self {
        let folders = [layout::WINDOWS, layout::SUMS];
        let mut shelf = Shelf::new(&state_dir, &folders, health.window_bytes.clone());
        let mut clock = Clock::default();
        for window in &listing.windows {
            // A trial outlasts a restart.
            clock.pass(window.period);
            shelf.adopt(window.number, window.period.end, window.path());
        }
        // A sum goes with the first of its windows.
        for sum in &listing.sums {
            shelf.adopt(sum.first, 0, sum.path());
        }
        Self {
            captures: Captures::open(&state_dir, health.capture_bytes.clone()),
            state_dir,
            settings,
            health,
            shelf,
            run: Run::default(),
            clock,
            is_failing: false,
        }
    }

    pub fn run(mut self, slices: impl IntoIterator<Item = Recorded>) {
        let mut open: Option<(Window, Profile)> = None;
        for Recorded { slice, window, .. } in slices {
            let settings = *lock(&self.settings);
            for capture in &slice.captures {
                let stored = self.captures.store(capture, settings.max_capture_bytes);
                if !self.succeeded(stored, "a capture") {
                    self.health.captures_dropped.inc();
                }
            }
            if let Some((full, profile)) = open.take_if(|(open, _)| open.number != window.number) {
                self.close(full, profile);
            }
            let (open, profile) = open.get_or_insert_with(|| (window, Profile::default()));
            *open = window;
            if !settings.retention.is_zero() {
                profile.absorb(&slice.profile, false, |_| true);
            }
        }
        if let Some((window, profile)) = open {
            self.close(window, profile);
        }
    }

    fn close(&mut self, window: Window, profile: Profile) {
        let settings = *lock(&self.settings);
        self.expire(window.period, &settings);
        if settings.retention.is_zero() {
            return;
        }
        let content = match window.is_idle {
            true => Ok(Vec::new()),
            false => encode(&profile, window.period),
        };
        let (stacks, measure) = (profile.stacks.len(), pprof::sampled(&profile).cloned());
        drop(profile);
        let put = |content: Vec<u8>| self.put(&window, window.path(), &content);
        let written = content.and_then(put);
        if !self.succeeded(written, "a window of history") {
            return self.health.write_failed.inc();
        }

        let run = &self.run;
        if let (Some(first), Some(last)) = (run.windows.first(), run.windows.last())
            && (last.number + 1 != window.number
                || !(0..=SUM_LENGTH).contains(&(window.period.end - first.period.start))
                || run.stacks + stacks > SUM_STACKS
                || (run.measure.as_ref().zip(measure.as_ref())).is_some_and(|(a, b)| a != b))
        {
            let windows = std::mem::take(&mut self.run).windows;
            // Without their sum, they only take longer to read.
            if let Err(error) = self.sum(&windows) {
                log::debug!("no sum of windows was written: {error:#}");
            }
        }
        self.run.windows.push(window);
        self.run.stacks += stacks;
        self.run.measure = self.run.measure.take().or(measure);
    }

    /// Reads the windows back, so that their sum takes memory for a moment only.
    fn sum(&mut self, windows: &[Window]) -> Result<()> {
        let sampled = windows.iter().filter(|window| !window.is_idle);
        let (2.., [first, .., last]) = (sampled.clone().count(), windows) else {
            return Ok(());
        };
        let mut profile = Profile::default();
        for window in sampled {
            let file = std::fs::read(self.state_dir.join(window.path()))?;
            pprof::read(&file, Selection::ALL, &mut profile)?;
        }
        let sum = Sum {
            first: first.number,
            last: last.number,
        };
        let (start, end) = (first.period.start, last.period.end);
        let content = encode(&profile, Period { start, end })?;
        self.put(first, sum.path(), &content)
    }

    fn put(&mut self, window: &Window, path: PathBuf, content: &[u8]) -> Result<()> {
        let limit = lock(&self.settings).max_bytes;
        let removed = self.shelf.make_room(&[content.len()], limit)?;
        self.health.size_limit.inc_by(removed);
        (self.shelf).put(window.number, window.period.end, path, content)
    }

    fn expire(&mut self, now: Period, settings: &Settings) {
        let retention = Millis::try_from(settings.retention.as_millis()).unwrap_or(Millis::MAX);
        self.clock.pass(now);
        if self.clock.trial <= 0 || retention == 0 {
            self.shelf.expire(now.end.saturating_sub(retention));
        }
    }

    fn succeeded(&mut self, result: Result<()>, what: &str) -> bool {
        match (&result, self.is_failing) {
            (Err(error), false) => log::warn!("{what} is lost, and more may be: {error:#}"),
            (Ok(()), true) => log::info!("{what} could be written again"),
            _ => {}
        }
        self.is_failing = result.is_err();
        !self.is_failing
    }
}

fn encode(profile: &Profile, period: Period) -> Result<Vec<u8>> {
    let about = About {
        time: Some(period.time()),
        ..About::default()
    };
    let mut content = Vec::new();
    let gzip = (Usage::of(profile).header()).write(&mut content, Compression::new(3));
    pprof::write_to(gzip, profile, &about)?;
    Ok(content)
}
