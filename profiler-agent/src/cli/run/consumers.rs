//! Where each slice goes. None of these waits for a disk or a network.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::exporters::Feed;
use crate::capture::Status;
use crate::history::History;
use crate::http::Observed;
use crate::logging::audit;
use crate::profile::{Profile, Slice};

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
        slice.captures.iter().for_each(audit_capture);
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

fn audit_capture(capture: &Profile) {
    for call in &capture.timeline.slow {
        let owner = &capture.owners[call.stack.owner as usize];
        let seconds = Duration::from_nanos(call.end.saturating_sub(call.start)).as_secs_f64();
        audit(
            "capture",
            &[
                ("trigger", &call.trigger),
                ("pid", &owner.pid),
                ("comm", &owner.comm),
                ("seconds", &seconds),
            ],
        );
    }
}
