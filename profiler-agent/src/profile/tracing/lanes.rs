//! Decodes the queues of a whole trace side by side, and merges their steps in time order.

use std::collections::{BTreeMap, VecDeque};

use super::backlog::Stretch;
use super::consumers::Consumers;
use super::decoder::Decoder;
use super::worker::Kind;
use crate::profile::namer::Namer;
use crate::trace::Step;

/// The trace that all queues together decode at a time into steps, which take hundreds of times
/// the room, and the least for each.
const WAVE_BYTES: usize = 64 << 10;
const LEAST_BYTES: usize = 2 << 10;

/// The steps of a stretch, from `next` on.
struct Decoded {
    stretch: Stretch,
    steps: Vec<(u64, Step)>,
    next: usize,
}

#[derive(Default)]
struct Lane {
    waiting: VecDeque<Stretch>,
    decoded: VecDeque<Decoded>,
    decoded_bytes: usize,
}

impl Lane {
    /// The time of the next step, if it has been decoded.
    fn time(&self) -> Option<u64> {
        let first = self.decoded.front()?;
        // What was lost before a gap may be as old as the last step.
        let is_gap = first.next == 0 && matches!(first.stretch.job.kind, Kind::AfterGap);
        Some(if is_gap { 0 } else { first.steps[first.next].0 })
    }

    /// Takes stretches of up to `bytes` bytes in all. The last may be a part of one.
    fn take(&mut self, mut bytes: usize, into: &mut Vec<Stretch>) {
        while let Some(first) = self.waiting.front_mut().filter(|_| bytes > 0) {
            if first.job.bytes.len() <= bytes {
                bytes -= first.job.bytes.len();
                into.extend(self.waiting.pop_front());
                continue;
            }
            let mut part = first.clone();
            first.job.bytes.start += std::mem::take(&mut bytes);
            (first.job.kind, first.is_sudden) = (Kind::Next, false);
            part.job.bytes.end = first.job.bytes.start;
            into.push(part);
        }
    }
}

#[derive(Default)]
pub struct Lanes {
    lanes: BTreeMap<u32, Lane>,
    waiting_bytes: usize,
}

impl Lanes {
    pub fn push(&mut self, stretch: Stretch) {
        self.waiting_bytes += stretch.job.bytes.len();
        let lane = self.lanes.entry(stretch.job.queue).or_default();
        lane.waiting.push_back(stretch);
    }

    pub fn bytes(&self) -> usize {
        self.waiting_bytes
    }

    /// Decodes and passes on all trace up to the time `horizon`, and perhaps some more.
    pub fn run(
        &mut self,
        horizon: u64,
        decoder: &mut Decoder,
        consumers: &mut Consumers<'_>,
        namer: &mut Namer,
    ) {
        loop {
            self.decode(decoder, namer);
            if !self.merge(horizon, consumers, namer) {
                break;
            }
        }
        self.lanes
            .retain(|_, lane| !lane.waiting.is_empty() || !lane.decoded.is_empty());
    }

    fn decode(&mut self, decoder: &mut Decoder, namer: &mut Namer) {
        let share = match decoder.shared.wants_steps {
            true => (WAVE_BYTES / self.lanes.len().max(1)).max(LEAST_BYTES),
            false => usize::MAX,
        };
        let mut wave = Vec::new();
        for lane in self
            .lanes
            .values_mut()
            .filter(|lane| lane.decoded_bytes <= share)
        {
            lane.take(share, &mut wave);
        }
        let jobs = wave
            .iter()
            .map(|stretch| (&stretch.job, stretch.thread.as_ref()));
        let done = decoder.run(jobs, &mut namer.images);
        for (stretch, done) in wave.into_iter().zip(done) {
            let (totals, bytes) = (&mut namer.profile.totals, stretch.job.bytes.len());
            self.waiting_bytes -= bytes;
            if stretch.is_unowned {
                totals.unowned_trace_bytes += bytes as u64;
                totals.trace.cut_calls += done.outcome.cut_calls;
            } else {
                totals.trace += done.outcome;
            }
            if !done.steps.is_empty() {
                let lane = self.lanes.entry(stretch.job.queue).or_default();
                lane.decoded_bytes += bytes;
                lane.decoded.push_back(Decoded {
                    stretch,
                    steps: done.steps,
                    next: 0,
                });
            }
        }
    }

    /// Passes on steps, oldest first. Returns whether it stopped for want of decoded ones.
    fn merge(&mut self, horizon: u64, consumers: &mut Consumers<'_>, namer: &mut Namer) -> bool {
        let mut lanes: Vec<_> = self.lanes.values_mut().collect();
        let is_starved = |lane: &Lane| lane.decoded.is_empty() && !lane.waiting.is_empty();
        if lanes.iter().any(|lane| is_starved(lane)) {
            return true;
        }
        let heads = lanes.iter().enumerate();
        let mut heads: std::collections::BTreeSet<_> = heads
            .filter_map(|(index, lane)| Some((lane.time()?, index)))
            .collect();
        while let Some((_, index)) = heads.pop_first().filter(|(time, _)| *time <= horizon) {
            let lane = &mut *lanes[index];
            let limit = heads
                .first()
                .map_or(horizon, |(time, _)| horizon.min(*time));
            let Some(Decoded {
                stretch,
                steps,
                next,
            }) = lane.decoded.front_mut()
            else {
                continue;
            };
            if std::mem::take(&mut stretch.is_sudden) | (*next == 0 && stretch.is_unowned) {
                let is_gap = matches!(
                    std::mem::replace(&mut stretch.job.kind, Kind::Next),
                    Kind::AfterGap
                );
                consumers.interrupt(
                    stretch.thread.as_deref(),
                    stretch.job.queue,
                    is_gap || stretch.is_unowned,
                );
            }
            let due = steps[*next..]
                .iter()
                .take_while(|(time, _)| *time <= limit)
                .count();
            if let Some(thread) = &stretch.thread {
                consumers.steps(thread, stretch.job.queue, steps, *next..*next + due, namer);
            }
            *next += due;
            if *next == steps.len() {
                lane.decoded_bytes -= stretch.job.bytes.len();
                lane.decoded.pop_front();
            }
            if is_starved(lane) {
                return true;
            }
            heads.extend(lane.time().map(|time| (time, index)));
        }
        false
    }
}
