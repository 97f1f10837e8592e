//! The flight recorder: the last minute of slices, with their timelines.

use std::collections::VecDeque;
use std::sync::Arc;

use super::cutter::Cutter;
use super::health::Health;
use super::layout::Window;
use super::{Millis, Period};
use crate::profile::{Profile, Slice, Stack};

/// A minute, and the time that it takes to ask for one.
const KEPT: Millis = 65_000;
/// A busy CPU at 97 Hz needs about 3 MiB for the minute.
const BYTES_PER_CPU: usize = 4 << 20;
const LEAST_BYTES: usize = 32 << 20;

/// A slice and its place.
#[derive(Clone)]
pub struct Recorded {
    pub slice: Arc<Slice>,
    /// How many came before it.
    pub number: u64,
    pub period: Period,
    /// Its window, as far as that had come.
    pub window: Window,
}

/// The recorder's slices at one moment, oldest first.
pub type Recent = Vec<Recorded>;

pub struct Recorder {
    cutter: Cutter,
    /// Each with its size.
    slices: VecDeque<(Recorded, usize)>,
    count: u64,
    /// The slices' lengths are added up, so that setting the clock does not empty the recorder.
    length: Millis,
    bytes: usize,
    pub max_bytes: usize,
    health: Health,
}

impl Recorder {
    pub fn new(next_window: u64, health: Health) -> Self {
        // The agent's own affinity and quota say nothing of how much it samples.
        let cpus = aya::util::online_cpus().map_or(1, |cpus| cpus.len());
        Self {
            cutter: Cutter::new(next_window),
            slices: VecDeque::new(),
            count: 0,
            length: 0,
            bytes: 0,
            max_bytes: LEAST_BYTES.max(cpus * BYTES_PER_CPU),
            health,
        }
    }

    pub fn add(&mut self, slice: Arc<Slice>) -> Recorded {
        let (period, window) = self.cutter.place(&slice);
        let profiles = slice.captures.iter().chain([&slice.profile]);
        let bytes = profiles.map(size).sum();
        let recorded = Recorded {
            slice,
            number: self.count,
            period,
            window,
        };
        self.count += 1;
        self.length += period.length();
        self.bytes += bytes;
        self.slices.push_back((recorded.clone(), bytes));
        while self.slices.len() > 1 {
            let (length, bytes) = (self.slices[0].0.period.length(), self.slices[0].1);
            if self.length - length < KEPT {
                if self.bytes <= self.max_bytes {
                    break;
                }
                self.health.recorder_full.inc();
            }
            self.slices.pop_front();
            self.length -= length;
            self.bytes -= bytes;
        }
        recorded
    }

    pub fn cut(&mut self) {
        self.cutter.cut();
    }

    pub fn recent(&self) -> Recent {
        self.slices.iter().map(|(slice, _)| slice.clone()).collect()
    }
}

/// About the memory that `profile` holds. Its names are shared with other slices.
fn size(profile: &Profile) -> usize {
    // The allocator's share, and a hash table's.
    const OVERHEAD: usize = 32;
    let timeline = &profile.timeline;
    let spans = timeline.spans.iter().map(|span| &span.stack);
    let stacks = (profile.stacks.keys()).chain(profile.traced_stacks.keys());
    let stack = |stack: &Stack| size_of::<Stack>() + 2 * OVERHEAD + 4 * stack.frames.capacity();
    let entries = [
        profile.functions.len(),
        profile.frames.len(),
        profile.traced.len(),
        profile.branches.len(),
        2 * (profile.owners.len() + profile.modules.len()),
    ];
    size_of::<Profile>()
        + stacks.chain(spans).map(stack).sum::<usize>()
        + entries.iter().sum::<usize>() * 2 * OVERHEAD
        + size_of_val(&timeline.calls[..])
}
