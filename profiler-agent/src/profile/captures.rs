//! Holds the samples and waits of probed calls, and makes a profile of each call that was slow.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::SystemTime;

use foldhash::HashMap;

use super::namer::Namer;
use super::{Importer, Profile, SlowCall, Span, Stack, State, TracedCall, Weight};
use crate::process::wall_time;
use crate::record::{Mark, Sample};

/// A strand keeps its last so many samples and waits.
const MAX_STRAND_SPANS: usize = 1 << 14;
/// Past this many in all, the strand with the most loses half.
const MAX_SPANS: usize = 1 << 16;

/// A thread or a goroutine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Strand {
    pid: u32,
    id: u64,
}

impl Strand {
    pub fn of(sample: &Sample<'_>, mark: &Mark) -> Option<Self> {
        (mark.strand != 0).then_some(Self {
            pid: sample.task.pid,
            id: mark.strand,
        })
    }

    /// It is then known by an address, which is never as small as a thread ID.
    fn is_goroutine(self) -> bool {
        self.id > u32::MAX.into()
    }
}

#[derive(Default)]
struct Held {
    spans: VecDeque<Span>,
    /// The end of the last span that was dropped.
    lacks_until: u64,
}

impl Held {
    /// Drops the oldest `count` spans, and returns that.
    fn forget(&mut self, count: usize) -> usize {
        let last = self.spans.drain(..count).next_back();
        self.lacks_until = last.map_or(self.lacks_until, |last| end(&last));
        count
    }
}

struct Caught {
    trigger: Arc<str>,
    ended_at: SystemTime,
    /// The call, with the stack at its end.
    call: Span,
    /// Its samples and waits.
    spans: Vec<Span>,
    /// The time at its start of which nothing is known any more.
    forgotten_ns: u64,
    /// For a goroutine, the frame that stands for the time in which no thread ran it.
    parked: Option<Span>,
    /// Whether it may have had time off the CPU that is in no wait.
    may_lack_waits: bool,
}

#[derive(Default)]
pub struct Captures {
    strands: HashMap<Strand, Held>,
    spans: usize,
    caught: Vec<Caught>,
    done: Vec<Profile>,
}

impl Captures {
    /// Takes a sample or a wait of a call that may turn out to be slow.
    pub fn hold(&mut self, strand: Strand, span: Span) {
        let held = self.strands.entry(strand).or_default();
        held.spans.push_back(span);
        self.spans += 1;
        if held.spans.len() > MAX_STRAND_SPANS {
            self.spans -= held.forget(1);
        } else if self.spans > MAX_SPANS
            && let Some(largest) = self
                .strands
                .values_mut()
                .max_by_key(|held| held.spans.len())
        {
            self.spans -= largest.forget(largest.spans.len().div_ceil(2));
        }
    }

    /// Drops what a strand did before `time`.
    pub fn release_until(&mut self, strand: Strand, time: u64) {
        if let Some(held) = self.strands.get_mut(&strand) {
            self.spans -= held.forget(held.spans.partition_point(|span| end(span) < time));
        }
    }

    /// Says that a strand has left its calls.
    pub fn release(&mut self, strand: Strand) {
        self.spans -= self
            .strands
            .remove(&strand)
            .map_or(0, |held| held.spans.len());
    }

    /// Says that a process has ended, with any goroutines that were in calls.
    pub fn release_process(&mut self, pid: u32) {
        let released = self.strands.extract_if(|strand, _| strand.pid == pid);
        self.spans -= released.map(|(_, held)| held.spans.len()).sum::<usize>();
    }

    /// Takes the end of a slow call.
    pub fn catch(
        &mut self,
        sample: &Sample<'_>,
        mark: &Mark,
        trigger: Arc<str>,
        stack: Stack,
        namer: &mut Namer,
    ) {
        let unwinding = sample
            .monotonic_ns
            .unwrap_or(0)
            .saturating_sub(mark.times[0]);
        let last = sample.time.saturating_sub(unwinding);
        let first = last.saturating_sub(sample.period);
        let strand = Strand::of(sample, mark);
        let held = strand.and_then(|strand| self.strands.get(&strand));
        let within = |span: &Span| match span.stack.state {
            State::Running => (first..=sample.time).contains(&span.start).then(|| Span {
                start: span.start.min(last),
                ..span.clone()
            }),
            _ => {
                let start = span.start.max(first);
                let period = end(span)
                    .min(last)
                    .checked_sub(start)
                    .filter(|&period| period != 0)?;
                Some(Span {
                    start,
                    period,
                    ..span.clone()
                })
            }
        };
        let call = Span {
            start: first,
            period: sample.period,
            tid: sample.task.tid,
            stack,
        };
        let parked = strand.is_some_and(Strand::is_goroutine).then(|| {
            let mut parked = call.clone();
            parked
                .stack
                .frames
                .insert(0, namer.state_frame("[blocked: goroutine parked]"));
            parked.stack.state = State::Blocked;
            parked
        });
        self.caught.push(Caught {
            trigger,
            ended_at: wall_time(sample).unwrap_or_else(SystemTime::now),
            spans: held
                .iter()
                .flat_map(|held| &held.spans)
                .filter_map(within)
                .collect(),
            forgotten_ns: held.map_or(0, |held| held.lacks_until.min(last).saturating_sub(first)),
            call,
            may_lack_waits: parked.is_some() || mark.state != 0,
            parked,
        });
    }

    /// Whether a slow call awaits its profile.
    pub fn has_caught(&self) -> bool {
        !self.caught.is_empty()
    }

    /// Every stack that is held.
    pub fn held(&mut self) -> impl Iterator<Item = &mut Span> {
        let caught = self.caught.iter_mut();
        let caught = caught.flat_map(|caught| {
            caught
                .spans
                .iter_mut()
                .chain([&mut caught.call])
                .chain(&mut caught.parked)
        });
        self.strands
            .values_mut()
            .flat_map(|held| &mut held.spans)
            .chain(caught)
    }

    /// Makes a profile of each call that was caught. Their stacks are of `from`.
    pub fn cut(&mut self, from: &Profile) {
        self.done
            .extend(self.caught.drain(..).map(|caught| caught.profile(from)));
    }

    pub fn take(&mut self) -> Vec<Profile> {
        std::mem::take(&mut self.done)
    }
}

impl Caught {
    fn profile(self, from: &Profile) -> Profile {
        let mut profile = Profile::default();
        let mut copy = Importer::new(&mut profile, from);
        let call = copy.span(&self.call);
        let spans: Vec<_> = self.spans.iter().map(|span| copy.span(span)).collect();
        let parked = self.parked.as_ref().map(|span| copy.span(span));
        let (start, end) = (call.start, call.start + call.period);
        let is_within = |traced: &&TracedCall| {
            traced.tid == call.tid && traced.start <= end && traced.end >= start
        };
        let clip = |traced: &TracedCall| TracedCall {
            start: traced.start.max(start),
            end: traced.end.min(end),
            is_cut_at_start: traced.is_cut_at_start || traced.start < start,
            is_cut_at_end: traced.is_cut_at_end || traced.end > end,
            ..copy.call(traced)
        };
        let calls: Vec<_> = from
            .timeline
            .calls
            .iter()
            .filter(is_within)
            .map(clip)
            .collect();

        // Waits are exact, so the rest was on a CPU, and the samples share it out.
        let (samples, waits): (Vec<_>, Vec<_>) = spans
            .iter()
            .partition(|span| span.stack.state == State::Running);
        let waited: u64 = waits.iter().map(|wait| wait.period).sum();
        let mut running = call.period.saturating_sub(waited + self.forgotten_ns);
        let mut add = |stack: &Stack, period| {
            *profile.stacks.entry(stack.clone()).or_default() += Weight { samples: 1, period }
        };
        let sampled = samples.iter().map(|sample| sample.period).sum::<u64>();
        let margin = samples.first().map_or(0, |sample| sample.period);
        if self.may_lack_waits && running > sampled + margin {
            parked
                .iter()
                .for_each(|parked| add(&parked.stack, running - sampled));
            running = sampled;
        }
        waits.iter().for_each(|wait| add(&wait.stack, wait.period));
        samples
            .iter()
            .for_each(|sample| add(&sample.stack, running / samples.len() as u64));

        profile.totals.samples = samples.len() as u64;
        profile.timeline.slow.push(SlowCall {
            trigger: self.trigger,
            start,
            end,
            ended_at: self.ended_at,
            tid: call.tid,
            stack: call.stack,
            samples: samples.len() as u32,
            traced_ns: covered(&calls),
        });
        (profile.timeline.spans, profile.timeline.calls) = (spans, calls);
        profile
    }
}

fn end(span: &Span) -> u64 {
    span.start
        + if span.stack.state == State::Running {
            0
        } else {
            span.period
        }
}

/// The time within any of `calls`.
fn covered(calls: &[TracedCall]) -> u64 {
    let mut times: Vec<_> = calls.iter().map(|call| (call.start, call.end)).collect();
    times.sort_unstable();
    let add = |(total, until): (u64, u64), (start, end): (u64, u64)| {
        (total + end.saturating_sub(start.max(until)), until.max(end))
    };
    times.into_iter().fold((0, 0), add).0
}
