//! Keeps the pages of handed-over stacks until their samples are released.

use std::time::{Duration, Instant};

use foldhash::HashMap;
use profiler_ebpf::annotation::StackPage;
use profiler_ebpf::unwind::End;

use crate::record::{Sample, StackCopy, Start};

/// Pages whose sample has not come by then have lost it.
const LONGEST_WAIT: Duration = Duration::from_secs(3);

#[derive(Default)]
pub struct Handovers {
    by_ticket: HashMap<u64, (Instant, Vec<StackPage>)>,
    /// The pages of the sample that is being consumed.
    current: Vec<StackPage>,
}

impl Handovers {
    pub fn add(&mut self, pages: &[StackPage], now: Instant) {
        for pages in pages.chunk_by(|a, b| a.ticket == b.ticket) {
            self.by_ticket
                .entry(pages[0].ticket)
                .or_insert((now, Vec::new()))
                .1
                .extend_from_slice(pages);
        }
    }

    /// Gives `sample` its pages.
    pub fn attach<'a>(&'a mut self, sample: &mut Sample<'a>) {
        if let Some(rest) = &mut sample.user_stack.rest
            && let Start::HandedOver(_, ticket) = rest.start
        {
            self.current = self
                .by_ticket
                .remove(&ticket)
                .map(|(_, pages)| pages)
                .unwrap_or_default();
            if self.current.is_empty() {
                sample.user_stack.end = Some(End::NoRoom);
            }
            rest.copy = StackCopy::Pages(&self.current);
        }
    }

    /// Drops the pages that have waited too long by `now`.
    pub fn expire(&mut self, now: Instant) {
        self.current = Vec::new();
        self.by_ticket
            .retain(|_, (arrived, _)| now.saturating_duration_since(*arrived) < LONGEST_WAIT);
    }
}
