//! One AUX buffer's trace, as samples or as a stream.

use super::clock::{Clock, Timing};
use super::decoder::Decoder;
use super::framer::Framer;
use super::overlap::{Overlap, Tail};
use super::psb::{PSB, SyncPoint, sync_points};
use super::status::Status;
use super::time::ticks_between;
use crate::trace::flow::{Flow, Walk};
use crate::trace::{Began, BlockGraph, CodeMemory, Outcome, Sink, Skip};

/// The state of decoding one AUX buffer: that of a CPU, or of a thread.
///
/// Each call decodes all that its bytes prove, so nothing needs flushing at the end.
#[derive(Default)]
pub struct Queue {
    framer: Framer,
    status: Status,
    clock: Clock,
    flow: Flow,
    previous: Tail,
    /// Whether decoding stopped where `previous` ends.
    is_open: bool,
}

impl Queue {
    /// A queue whose MTC and CYC packets refine its time.
    pub fn new(timing: Timing) -> Self {
        Self {
            clock: Clock::new(timing),
            ..Self::default()
        }
    }

    /// Decodes the part of an AUX sample that the queue's previous sample did not hold.
    ///
    /// `since_tsc` is when the thread was last switched in. With it, only trace that is known to
    /// be no older is decoded.
    pub fn sample(
        &mut self,
        bytes: &[u8],
        since_tsc: Option<u64>,
        graph: &mut BlockGraph,
        memory: &mut impl CodeMemory,
        sink: &mut impl Sink,
    ) -> Outcome {
        let mut outcome = Outcome::default();
        let points = sync_points(bytes);
        let Some(first) = points.first() else {
            outcome.skip(Skip::BeforeSync, bytes.len());
            return outcome;
        };
        let is_own = |tsc: Option<u64>| {
            since_tsc.is_none_or(|since| tsc.is_some_and(|tsc| ticks_between(since, tsc) >= 0))
        };
        // The bytes before `seen` are old, and PSBs before `new` were decoded or refused.
        let (seen, new) = match self.previous.overlap(bytes, &points) {
            Overlap::Contained => {
                outcome.skip(Skip::Overlap, bytes.len());
                return outcome;
            }
            Overlap::Joined { end, padding } => {
                if self.is_open && is_own(self.previous.tsc) && self.framer.retract(padding) {
                    outcome.skip(Skip::Overlap, end);
                    outcome.began = Began::Continued;
                    outcome += self.stream(&bytes[end..], graph, memory, sink);
                    self.previous.keep(bytes, &points);
                    return outcome;
                }
                // A PSB whose time the previous sample cut off has led to nothing yet.
                let is_cut = |point: &&SyncPoint| {
                    point.offset < end && point.tsc.is_some() && point.tsc != self.previous.tsc
                };
                let last_seen = points.iter().rfind(|point| point.offset + PSB.len() <= end);
                let cut = last_seen.filter(is_cut).map(|point| point.offset);
                (end, cut.unwrap_or(end - (PSB.len() - 1)))
            }
            Overlap::Gap { new } if new <= first.offset => (0, 0),
            Overlap::Gap { new } => (new, new),
        };
        outcome += self.gap();
        self.previous.keep(bytes, &points);

        let mut unseen = points.iter().filter(|point| point.offset >= new);
        let sync = unseen.clone().next().map_or(bytes.len(), |psb| psb.offset);
        let own = unseen.find(|point| is_own(point.tsc));
        let start = own.map_or(bytes.len(), |point| point.offset);
        outcome.skip(Skip::Overlap, seen.min(sync));
        outcome.skip(Skip::BeforeSync, sync.saturating_sub(seen));
        outcome.skip(Skip::BeforeSwitchIn, start - sync);
        if let Some(point) = own {
            self.is_open = true;
            outcome.began = point.tsc.map_or(Began::Untimed, Began::AtTsc);
            outcome += self.stream(&bytes[start..], graph, memory, sink);
        }
        outcome
    }

    /// Decodes the next piece of a whole trace. Pieces may be cut anywhere.
    ///
    /// `memory` may be another address space on each call.
    pub fn stream(
        &mut self,
        bytes: &[u8],
        graph: &mut BlockGraph,
        memory: &mut impl CodeMemory,
        sink: &mut impl Sink,
    ) -> Outcome {
        let mut decoder = Decoder {
            status: &mut self.status,
            clock: &mut self.clock,
            walk: Walk::new(&mut self.flow, graph, memory, sink),
        };
        let mut outcome = self.framer.feed(bytes, &mut decoder);
        outcome += decoder.walk.end();
        outcome
    }

    /// Says that the trace has ended, or that what comes next does not follow on.
    ///
    /// The outcome counts the calls that were left open.
    pub fn gap(&mut self) -> Outcome {
        self.framer = Framer::default();
        self.status = Status::default();
        self.clock.reset();
        self.previous.clear();
        self.is_open = false;
        let mut outcome = Outcome::default();
        outcome.cut_calls = self.flow.abandon();
        outcome
    }
}
