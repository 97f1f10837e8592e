//! Pushing, on a thread of its own: encoding a profile takes longer than the worker can spare.

use std::sync::Arc;
use std::sync::mpsc::{self, SyncSender};
use std::thread::JoinHandle;

use anyhow::{Context, Result};
use prometheus::{IntCounter, Registry};

use crate::profile::Slice;
use crate::push::{Counters, Pusher, Settings};

/// Half a minute's worth. The flight recorder holds the same slices, so they cost no memory.
const QUEUE: usize = 120;

/// The metrics of pushing, which outlive a reload.
pub struct Exporters {
    counters: Counters,
    dropped: IntCounter,
}

impl Exporters {
    pub fn new(registry: &Registry) -> Result<Self> {
        let dropped = IntCounter::new(
            "profiler_push_ticks_dropped_total",
            "Ticks of up to half a second that were not pushed, because encoding fell behind.",
        )?;
        registry.register(Box::new(dropped.clone()))?;
        let counters = Counters::new(registry)?;
        Ok(Self { counters, dropped })
    }

    /// Returns `None` if `settings` name no receiver.
    pub fn start(&self, settings: &Settings) -> Result<Option<Feed>> {
        let Some(mut pusher) = Pusher::start(settings, &self.counters)? else {
            return Ok(None);
        };
        let (queue, slices) = mpsc::sync_channel::<Arc<Slice>>(QUEUE);
        let thread = std::thread::Builder::new()
            .name("encoder".into())
            .spawn(move || slices.iter().for_each(|slice| pusher.add(&slice)));
        Ok(Some(Feed {
            queue,
            thread: thread.context("starting the encoder's thread")?,
            dropped: self.dropped.clone(),
        }))
    }
}

/// Dropping this sends what is left, in the background.
pub struct Feed {
    queue: SyncSender<Arc<Slice>>,
    thread: JoinHandle<()>,
    dropped: IntCounter,
}

impl Feed {
    pub fn offer(&self, slice: &Arc<Slice>) {
        if self.queue.try_send(Arc::clone(slice)).is_err() {
            self.dropped.inc();
        }
    }

    /// Sends what is left, and gives the receivers a moment to take it.
    pub fn finish(self) {
        drop(self.queue);
        // The thread has printed its panic.
        let _ = self.thread.join();
    }
}
