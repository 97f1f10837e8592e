//! What a running agent remembers: its last minute in memory, days of profiles on disk, and the
//! captures of its triggers. `docs/history.md` describes the files.

mod captures;
mod chart;
mod coverage;
mod cutter;
mod filter;
mod flame;
mod health;
mod layout;
mod moment;
mod page;
mod plan;
mod query;
mod recorder;
mod routes;
mod shelf;
#[cfg(test)]
mod tests;
mod usage;
mod writer;

use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, SyncSender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::JoinHandle;
use std::time::Duration;

use anyhow::{Context, Result};
use prometheus::core::Collector;
use tokio::sync::watch;

pub use coverage::{Coverage, Millis, Period, millis};
pub use filter::Filter;
pub use moment::range;
pub use page::page;
pub use query::{Answer, Detail, Query};
pub use routes::routes;

use crate::profile::Slice;
use health::Health;
use recorder::{Recent, Recorded, Recorder};

/// How many slices can wait for a slow disk. They are the recorder's too, so they cost no memory.
const QUEUE: usize = 120;

/// How much is kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Settings {
    /// How long profiles are kept. With zero, none is written.
    pub retention: Duration,
    /// The most that they take on disk.
    pub max_bytes: u64,
    /// The same for captures.
    pub max_capture_bytes: u64,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            retention: Duration::from_secs(72 * 3600),
            max_bytes: 2 << 30,
            max_capture_bytes: 256 << 20,
        }
    }
}

/// The memory of one agent.
pub struct History {
    state_dir: PathBuf,
    settings: Arc<Mutex<Settings>>,
    recorder: Mutex<Recorder>,
    writer: Mutex<Option<(SyncSender<Recorded>, JoinHandle<()>)>>,
    /// The number of slices so far.
    added: watch::Sender<u64>,
    health: Health,
}

impl History {
    /// Goes on from what is in `state_dir`, which the caller has to itself.
    pub fn start(state_dir: &Path, settings: Settings) -> Result<Arc<Self>> {
        let (settings, health) = (Arc::new(Mutex::new(settings)), Health::new()?);
        let listing = layout::Listing::read(state_dir)?;
        let recorder = Recorder::new(listing.next_number(), health.clone());
        let (queue, slices) = mpsc::sync_channel(QUEUE);
        let thread = std::thread::Builder::new().name("history".into()).spawn({
            let (state_dir, settings) = (state_dir.to_owned(), Arc::clone(&settings));
            let health = health.clone();
            move || writer::Writer::new(state_dir, listing, settings, health).run(slices)
        });
        let thread = thread.context("starting the history's thread")?;
        Ok(Arc::new(Self {
            state_dir: state_dir.to_owned(),
            settings,
            recorder: Mutex::new(recorder),
            writer: Mutex::new(Some((queue, thread))),
            added: watch::Sender::new(0),
            health,
        }))
    }

    /// Takes the next slice, empty or not. It never waits for the disk.
    pub fn add(&self, slice: &Arc<Slice>) {
        let recorded = lock(&self.recorder).add(Arc::clone(slice));
        self.added.send_replace(recorded.number + 1);
        if let Some((queue, _)) = &*lock(&self.writer)
            && queue.try_send(recorded).is_err()
        {
            // No window may span the hole.
            lock(&self.recorder).cut();
            self.health.queue_full.inc();
            (self.health.captures_dropped).inc_by(slice.captures.len() as u64);
        }
    }

    /// Applies new limits, from the next slice on.
    pub fn configure(&self, settings: Settings) {
        *lock(&self.settings) = settings;
    }

    /// Writes the open window, and waits for that.
    pub fn close(&self) {
        let writer = lock(&self.writer).take();
        if let Some((queue, thread)) = writer {
            drop(queue);
            // The thread has printed its panic.
            let _ = thread.join();
        }
    }

    /// Its metrics.
    pub fn collectors(&self) -> Vec<Box<dyn Collector>> {
        self.health.collectors()
    }

    /// Answers from the files and the flight recorder.
    pub fn answer(&self, query: &Query) -> Result<Answer> {
        self.plan(query)?.merge(query)
    }

    fn plan(&self, query: &Query) -> Result<plan::Plan> {
        // In this order, no window can leave the recorder unseen.
        let recent = self.recent();
        let listing = layout::Listing::read(&self.state_dir)?;
        Ok(plan::Plan::new(&listing, recent, query))
    }

    fn recent(&self) -> Recent {
        lock(&self.recorder).recent()
    }
}

/// Stores `slices` as an agent would, but at the pace of the disk. No agent may run in `state_dir`.
pub fn store(
    state_dir: &Path,
    settings: Settings,
    slices: impl IntoIterator<Item = Slice>,
) -> Result<()> {
    let (listing, health) = (layout::Listing::read(state_dir)?, Health::new()?);
    let mut recorder = Recorder::new(listing.next_number(), health.clone());
    let settings = Arc::new(Mutex::new(settings));
    writer::Writer::new(state_dir.to_owned(), listing, settings, health)
        .run(slices.into_iter().map(|slice| recorder.add(slice.into())));
    Ok(())
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
