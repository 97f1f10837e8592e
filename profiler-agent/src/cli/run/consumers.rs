//! Where each slice goes. None of these waits for a disk or a network.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use super::exporters::Feed;
use crate::capture::Status;
use crate::history::History;
use crate::http::Observed;
use crate::profile::Slice;

pub struct Consumers {
    pub observed: Arc<Observed>,
    pub history: Arc<History>,
    feed: Mutex<Option<Feed>>,
}

impl Consumers {
    pub fn new(observed: Arc<Observed>, history: Arc<History>, feed: Option<Feed>) -> Self {
        Self {
            observed,
            history,
            feed: Mutex::new(feed),
        }
    }

    pub fn give(&self, slice: &Arc<Slice>, status: &Status) {
        self.history.add(slice);
        self.feed().iter().for_each(|feed| feed.offer(slice));
        self.observed
            .update(|metrics| metrics.update(&slice.profile, status, Instant::now()));
    }

    /// Each slice goes to either the old exporters or the new.
    pub fn push_to(&self, feed: Option<Feed>) {
        *self.feed() = feed;
    }

    /// Waits until what they hold has been written and sent.
    pub fn finish(&self) {
        self.history.close();
        self.feed().take().into_iter().for_each(Feed::finish);
    }

    fn feed(&self) -> MutexGuard<'_, Option<Feed>> {
        self.feed.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
