//! What happened when. Times are nanoseconds of the perf clock, and a `u32` other than a thread ID
//! is an index into the profile.

use std::sync::Arc;
use std::time::SystemTime;

use super::Stack;

/// The most memory that the samples and waits of one timeline take.
const MAX_SPAN_BYTES: usize = 128 << 20;
/// The most traced calls that it holds.
const MAX_CALLS: usize = 2_000_000;

/// The parts of a profile that have a time.
#[derive(Clone, Debug, Default)]
pub struct Timeline {
    /// Samples and waits.
    pub spans: Vec<Span>,
    /// The calls that trace showed. Each comes before those that it made, and after those that
    /// its thread made earlier.
    pub calls: Vec<TracedCall>,
    /// Those of watched functions, whether or not `calls` has them.
    pub watched: Vec<TracedCall>,
    /// The calls that a trigger caught.
    pub slow: Vec<SlowCall>,
    /// The samples and waits that there was no room for.
    pub spans_left_out: u64,
    /// The same of traced calls.
    pub calls_left_out: u64,
    /// How many of `spans` have been weighed, and their bytes.
    pub weighed: (usize, usize),
}

impl Timeline {
    /// Adds a sample or a wait, or else counts it as left out.
    pub fn add_span(&mut self, span: Span) {
        let bytes = |span: &Span| size_of::<Span>() + size_of_val(&span.stack.frames[..]);
        if self.weighed.0 != self.spans.len() {
            self.weighed = (self.spans.len(), self.spans.iter().map(bytes).sum());
        }
        let total = self.weighed.1 + bytes(&span);
        if total > MAX_SPAN_BYTES {
            self.spans_left_out += 1;
        } else {
            self.spans.push(span);
            self.weighed = (self.spans.len(), total);
        }
    }

    /// Adds a traced call, or else counts it as left out.
    pub fn add_call(&mut self, call: TracedCall) {
        match self.room_for_calls() {
            0 => self.calls_left_out += 1,
            _ => self.calls.push(call),
        }
    }

    /// How many more traced calls it takes.
    pub fn room_for_calls(&self) -> usize {
        MAX_CALLS.saturating_sub(self.calls.len().max(self.watched.len()))
    }

    /// What it lacks for want of room, in words.
    pub fn shortfall(&self) -> impl Iterator<Item = String> {
        let spans = format!("samples and waits: it holds {} MiB", MAX_SPAN_BYTES >> 20);
        let calls = format!("traced calls: it holds {MAX_CALLS}");
        [(self.spans_left_out, spans), (self.calls_left_out, calls)]
            .into_iter()
            .filter(|(count, _)| *count > 0)
            .map(|(count, what)| format!("the timeline lacks its last {count} {what}"))
    }

    /// Each stack, with the time at which its span or its call began.
    pub fn stacks_mut(&mut self) -> impl Iterator<Item = (u64, &mut Stack)> {
        let spans = self.spans.iter_mut();
        let slow = self.slow.iter_mut();
        (spans.map(|span| (span.start, &mut span.stack)))
            .chain(slow.map(|call| (call.start, &mut call.stack)))
    }

    /// Drops the samples and waits of all events but `measures`, which become `into`.
    pub fn keep_measures(&mut self, measures: &[usize], into: u32) {
        self.spans.retain_mut(|span| {
            let measure = std::mem::replace(&mut span.stack.measure, into);
            measures.contains(&(measure as usize))
        });
    }

    /// An ID that no thread has, for the trace of one `queue` that is of its idle task or of no
    /// known task.
    pub fn stand_in_tid(queue: u32, is_idle: bool) -> u32 {
        (if is_idle {
            1_000_000_000
        } else {
            2_000_000_000
        }) + queue % 1_000_000
    }
}

/// A sample or a wait.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Span {
    /// The time of the sample, or the start of the wait.
    pub start: u64,
    /// The period of the sample, or the length of the wait.
    pub period: u64,
    /// The thread.
    pub tid: u32,
    /// Where it was.
    pub stack: Stack,
}

/// One call in hardware trace.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TracedCall {
    /// When it began, or the trace did.
    pub start: u64,
    /// When it ended, or the trace did.
    pub end: u64,
    /// The thread's owner.
    pub owner: u32,
    /// The thread.
    pub tid: u32,
    /// The function.
    pub function: u32,
    /// The number of calls around it.
    pub depth: u32,
    /// Whether it began before the trace.
    pub is_cut_at_start: bool,
    /// Whether it went on after the trace.
    pub is_cut_at_end: bool,
    /// Whether the calls around it reach the root of the stack.
    pub is_anchored: bool,
    /// Whether its trace had timing packets. If not, its times only count instructions.
    pub is_timed: bool,
}

/// A call that took longer than its trigger's threshold.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SlowCall {
    /// The trigger's name.
    pub trigger: Arc<str>,
    /// When it began.
    pub start: u64,
    /// When it ended.
    pub end: u64,
    /// The same by the wall clock.
    pub ended_at: SystemTime,
    /// The thread on which it ended.
    pub tid: u32,
    /// The stack there.
    pub stack: Stack,
    /// The samples that were taken during it.
    pub samples: u32,
    /// How much of it hardware trace covers.
    pub traced_ns: u64,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spans_are_bounded_and_room_comes_back() {
        let mut timeline = Timeline::default();
        let add = |timeline: &mut Timeline| {
            timeline.add_span(Span {
                start: 0,
                period: 1,
                tid: 1,
                stack: Stack {
                    frames: vec![0; MAX_SPAN_BYTES / 4 / 10],
                    ..Stack::default()
                },
            })
        };
        (0..12).for_each(|_| add(&mut timeline));
        assert_eq!((timeline.spans.len(), timeline.spans_left_out), (9, 3));
        assert_eq!(timeline.shortfall().count(), 1);
        timeline.spans.truncate(4);
        (0..6).for_each(|_| add(&mut timeline));
        assert_eq!((timeline.spans.len(), timeline.spans_left_out), (9, 4));
    }
}
