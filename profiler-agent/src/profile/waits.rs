//! Turns the records of waits into stacks with their time.

use foldhash::HashMap;
use profiler_ebpf::wait::{BLOCKED, RUNNABLE, THROTTLED, Times};

use super::captures::{Captures, Strand};
use super::namer::Namer;
use super::{Profile, Span, Stack, State, Weight};
use crate::record::{Mark, Occasion, Sample};

const STATES: [(usize, State); 3] = [
    (BLOCKED, State::Blocked),
    (RUNNABLE, State::Runnable),
    (THROTTLED, State::Throttled),
];

/// A wait that has yet to end.
struct Open {
    /// Its stack, without a leaf for the state. The period is the time that the profile has had.
    span: Span,
    mark: Mark,
    strand: Option<Strand>,
    /// A fuller stack, which is right if the wait lasts until this starts.
    late: Option<Span>,
}

impl Open {
    fn lasted_until(&mut self, time: u64) {
        if let Some(late) = self.late.take_if(|late| late.start <= time) {
            self.span.stack = late.stack;
        }
    }
}

pub struct Waits {
    /// By global thread ID.
    open: HashMap<u32, Open>,
    /// The global ID of each thread that has an open wait.
    threads: HashMap<u32, u32>,
    has_timeline: bool,
}

impl Waits {
    pub fn new(has_timeline: bool) -> Self {
        Self {
            open: HashMap::default(),
            threads: HashMap::default(),
            has_timeline,
        }
    }

    /// Takes a record with the stack of a wait.
    pub fn stack(
        &mut self,
        sample: &Sample<'_>,
        occasion: Occasion,
        mark: Mark,
        mut stack: Stack,
        namer: &mut Namer,
    ) {
        drop_own_frames(&mut stack, &namer.profile);
        let span = Span {
            start: sample.time,
            period: 0,
            tid: sample.task.tid,
            stack,
        };
        // These stand for many waits, so they have no place on a timeline.
        for part in parts(&span, &mark, mark.times, namer)
            .into_iter()
            .filter(|_| mark.is_profiled != 0)
        {
            add(&mut namer.profile, part.stack, part.period, 1);
        }
        if occasion == Occasion::WaitBegins {
            self.threads.insert(span.tid, mark.thread);
            let strand = Strand::of(sample, &mark);
            self.open.insert(
                mark.thread,
                Open {
                    span,
                    mark,
                    strand,
                    late: None,
                },
            );
        }
    }

    /// Takes a stack that was read after the wait of `mark` began.
    pub fn improve(&mut self, mark: &Mark, mut late: Span, namer: &Namer) {
        drop_own_frames(&mut late.stack, &namer.profile);
        if let Some(open) = self.open.get_mut(&mark.thread) {
            open.late = Some(late);
        }
    }

    /// Takes the end of a wait.
    pub fn end(&mut self, time: u64, mark: &Mark, captures: &mut Captures, namer: &mut Namer) {
        let Some(mut open) = self.open.remove(&mark.thread) else {
            return;
        };
        self.threads.remove(&open.span.tid);
        open.lasted_until(time);
        open.span.start = time.saturating_sub(mark.times.iter().sum());
        let mut had = open.span.period;
        for part in parts(&open.span, &open.mark, mark.times, namer) {
            if open.mark.is_profiled != 0 {
                let known = had.min(part.period);
                had -= known;
                add(
                    &mut namer.profile,
                    part.stack.clone(),
                    part.period - known,
                    1,
                );
                if self.has_timeline && known < part.period {
                    let rest = Span {
                        start: part.start + known,
                        period: part.period - known,
                        ..part.clone()
                    };
                    namer.profile.timeline.add_span(rest);
                }
            }
            if let Some(strand) = open.strand {
                captures.hold(strand, part);
            }
        }
    }

    /// Says that a thread has run or ended. If it still has a wait, the record of its end was lost.
    pub fn forget(&mut self, tid: u32) {
        if let Some(thread) = self.threads.remove(&tid) {
            self.open.remove(&thread);
        }
    }

    /// Gives the profile the open waits up to `now`, so that a long one does not arrive all at once.
    pub fn credit(&mut self, now: u64, namer: &mut Namer) {
        for open in self
            .open
            .values_mut()
            .filter(|open| open.mark.is_profiled != 0)
        {
            open.lasted_until(now);
            let from = open.span.start + open.span.period;
            let mut times = [0; 3];
            times[usize::from(open.mark.state) % 3] = now.saturating_sub(from);
            for part in parts(&open.span, &open.mark, times, namer) {
                open.span.period += part.period;
                if self.has_timeline {
                    namer.profile.timeline.add_span(Span {
                        start: from,
                        ..part.clone()
                    });
                }
                add(&mut namer.profile, part.stack, part.period, 0);
            }
        }
    }

    /// The stacks that outlast the current profile.
    pub fn held(&mut self) -> impl Iterator<Item = &mut Span> {
        self.open
            .values_mut()
            .flat_map(|open| std::iter::once(&mut open.span).chain(&mut open.late))
    }
}

/// A span for each state that has time, one after the other from the start of `span`.
fn parts(span: &Span, mark: &Mark, times: Times, namer: &mut Namer) -> Vec<Span> {
    let mut start = span.start;
    let part = |(index, state): (usize, State)| {
        let name = match state {
            State::Blocked => format!("[blocked: {}]", reason(&span.stack, mark, &namer.profile)),
            _ => format!("[{}]", state.name()),
        };
        let leaf = namer.state_frame(&name);
        let frames = std::iter::once(leaf)
            .chain(span.stack.frames.iter().copied())
            .collect();
        let period = times[index];
        start += period;
        Span {
            start: start - period,
            period,
            tid: span.tid,
            stack: Stack {
                frames,
                state,
                ..span.stack
            },
        }
    };
    STATES
        .into_iter()
        .filter(|(index, _)| times[*index] != 0)
        .map(part)
        .collect()
}

fn add(profile: &mut Profile, stack: Stack, period: u64, samples: u64) {
    *profile.stacks.entry(stack).or_default() += Weight { samples, period };
}

/// The system call that waits, or else what brought the thread into the kernel.
fn reason(stack: &Stack, mark: &Mark, profile: &Profile) -> String {
    if let Ok(number) = usize::try_from(mark.syscall) {
        return syscalls::Sysno::new(number).map_or_else(
            || format!("system call {number}"),
            |call| call.name().to_owned(),
        );
    }
    let is_fault = |function| profile.function(function).0.ends_with("handle_mm_fault");
    let is_fault = profile.functions_of(stack).any(is_fault);
    if is_fault { "page fault" } else { "kernel" }.to_owned()
}

/// Drops the frames of the tracepoint and of the eBPF program, which are above the scheduler's.
fn drop_own_frames(stack: &mut Stack, profile: &Profile) {
    let is_own = |function| {
        let (name, module) = profile.function(function);
        module.is_kernel && (name.contains("bpf_") || name.starts_with("__traceiter_"))
    };
    let own = profile
        .functions_of(stack)
        .take_while(|&function| is_own(function))
        .count();
    stack.frames.drain(..own.min(stack.frames.len() - 1));
}
