//! Where each slice goes. None of these waits for a disk or a network.

use std::sync::Arc;
use std::time::Instant;

use crate::capture::Status;
use crate::http::Observed;
use crate::profile::Slice;

pub struct Consumers {
    pub observed: Arc<Observed>,
}

impl Consumers {
    pub fn give(&self, slice: &Arc<Slice>, status: &Status) {
        self.observed
            .update(|metrics| metrics.update(&slice.profile, status, Instant::now()));
    }
}
