//! Sends profiles to an OTLP receiver and to Pyroscope. `docs/push.md` has the protocols' details.

mod client;
mod counters;
mod headers;
mod otlp;
mod outbox;
mod pyroscope;
mod series;
mod settings;

use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;

pub use counters::Counters;
pub use settings::{Exporter, Settings};

use crate::profile::{Measure, Profile, Slice, State};
use client::{Client, Request};
use outbox::Outbox;

/// How long the end of the agent, or a reload, waits for what is queued.
const PATIENCE: Duration = Duration::from_secs(2);
/// A window with more stacks is sent before its time.
const MAX_STACKS: usize = 100_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Protocol {
    Otlp,
    Pyroscope,
}

impl Protocol {
    fn name(self) -> &'static str {
        ["otlp", "pyroscope"][self as usize]
    }
}

/// What is sent together. Its samples are of one event.
struct Window {
    profile: Profile,
    event: Option<Measure>,
    start: SystemTime,
    end: SystemTime,
    opened: Instant,
}

/// Gathers slices, and queues them for the receivers. It never waits for the network, except for a
/// moment when it is dropped.
pub struct Pusher {
    interval: Duration,
    window: Option<Window>,
    outboxes: Vec<(Protocol, Outbox)>,
}

impl Pusher {
    /// Returns `None` if `settings` name no receiver.
    pub fn start(settings: &Settings, counters: &Counters) -> Result<Option<Self>> {
        let mut outboxes = Vec::new();
        for (protocol, exporter) in settings.exporters() {
            let client = Client::new(protocol, exporter, settings.timeout)?;
            let outbox = Outbox::start(client, settings, counters.of(protocol))?;
            outboxes.push((protocol, outbox));
        }
        Ok((!outboxes.is_empty()).then(|| Self {
            interval: settings.interval,
            window: None,
            outboxes,
        }))
    }

    /// Takes the next slice.
    pub fn add(&mut self, slice: &Slice) {
        let mut stacks = slice.profile.stacks.keys();
        let sample = stacks.find(|stack| stack.state == State::Running);
        let event = sample.map(|stack| &slice.profile.measures[stack.measure as usize]);
        let so_far = self.window.as_ref().and_then(|open| open.event.as_ref());
        if event.zip(so_far).is_some_and(|(new, old)| new != old) {
            self.flush();
        }
        let window = self.window.get_or_insert_with(|| Window {
            profile: Profile::default(),
            event: None,
            start: slice.start,
            end: slice.end,
            opened: Instant::now(),
        });
        window.profile.absorb(&slice.profile, false, |_| true);
        window.event = window.event.take().or_else(|| event.cloned());
        window.end = slice.end;
        // The second test holds where the clock has been set back.
        if window.duration().max(window.opened.elapsed()) >= self.interval
            || window.profile.stacks.len() >= MAX_STACKS
        {
            self.flush();
        }
    }

    fn flush(&mut self) {
        let window = self.window.take();
        let Some(window) = window.filter(|window| !window.profile.stacks.is_empty()) else {
            return;
        };
        let series = series::split(&window.profile);
        for (protocol, outbox) in &self.outboxes {
            match protocol {
                Protocol::Otlp => outbox.add(otlp::request(&window, &series)),
                Protocol::Pyroscope => series
                    .iter()
                    .for_each(|series| outbox.add(pyroscope::request(&window, series))),
            }
        }
    }
}

impl Drop for Pusher {
    fn drop(&mut self) {
        self.flush();
        let deadline = Instant::now() + PATIENCE;
        let outboxes = || self.outboxes.iter().map(|(_, outbox)| outbox);
        outboxes().for_each(Outbox::close);
        outboxes().for_each(|outbox| outbox.wait(deadline));
    }
}

impl Window {
    fn duration(&self) -> Duration {
        self.end.duration_since(self.start).unwrap_or_default()
    }
}

fn unix_nanos(time: SystemTime) -> u64 {
    let since = time.duration_since(SystemTime::UNIX_EPOCH);
    since.unwrap_or_default().as_nanos() as u64
}
