//! The slices of one thread, a track for each kind.

use std::io::{Result, Write};
use std::ops::Range;

use super::interning::Table;
use super::schema::{MODE_KERNEL, MODE_USER, PerfSample, TracePacket};
use super::stream::{Slice, Stream, Value};
use super::threads::Drawn;
use crate::output::TRUNCATED;
use crate::profile::{SlowCall, Span, Stack, State, TracedCall};

impl<'a, W: Write> Stream<'a, W> {
    pub fn slow_call(&mut self, track: u64, call: &SlowCall, parts: &[Drawn<'_>]) -> Result<()> {
        let mut waited = [0; State::ALL.len()];
        for (stack, extent) in parts {
            waited[stack.state as usize] += extent.end - extent.start;
        }
        let waited = |state: State| Value::Number(waited[state as usize]);
        let ended_at = humantime::format_rfc3339_micros(call.ended_at).to_string();
        let slice = Slice {
            name: self.names.string(Table::Event, &call.trigger),
            category: "slow",
            arguments: &[
                ("samples", Value::Number(call.samples.into())),
                ("blocked_ns", waited(State::Blocked)),
                ("runnable_ns", waited(State::Runnable)),
                ("throttled_ns", waited(State::Throttled)),
                ("traced_ns", Value::Number(call.traced_ns)),
                ("ended_at", Value::Text(&ended_at)),
                ("stack", Value::Stack(&call.stack)),
            ],
        };
        self.begin(track, call.start, &slice)?;
        self.end(track, call.end.max(call.start))
    }

    /// Draws those that are waits. A long one comes in pieces.
    pub fn waits<'s>(&mut self, track: u64, drawn: impl Iterator<Item = Drawn<'s>>) -> Result<()> {
        let waits =
            drawn.filter(|(stack, extent)| stack.state != State::Running && !extent.is_empty());
        let mut waits = waits.peekable();
        while let Some((stack, mut extent)) = waits.next() {
            while let Some((_, more)) =
                waits.next_if(|next| next.0 == stack && next.1.start == extent.end)
            {
                extent.end = more.end;
            }
            self.wait(track, stack, extent)?;
        }
        Ok(())
    }

    fn wait(&mut self, track: u64, stack: &Stack, extent: Range<u64>) -> Result<()> {
        let leaf = self.profile.functions_of(stack).next();
        let leaf = leaf.map_or("", |leaf| self.profile.function(leaf).0);
        let name = leaf.trim_start_matches('[').trim_end_matches(']');
        let slice = Slice {
            name: self.names.string(Table::Event, name),
            category: "wait",
            arguments: &[
                ("state", Value::Text(stack.state.name())),
                ("stack", Value::Stack(stack)),
            ],
        };
        self.begin(track, extent.start, &slice)?;
        self.end(track, extent.end)
    }

    /// `count` is the sum of the periods so far.
    pub fn sample(&mut self, pid: u32, span: &'a Span, count: u64) -> Result<()> {
        let leaf = self.profile.functions_of(&span.stack).next();
        let is_kernel = leaf.is_some_and(|leaf| self.profile.function(leaf).1.is_kernel);
        let sample = PerfSample {
            pid,
            tid: span.tid,
            callstack_iid: self.names.callstack(&span.stack),
            cpu_mode: if is_kernel { MODE_KERNEL } else { MODE_USER },
            timebase_count: count,
        };
        self.packet(TracePacket {
            timestamp: Some(span.start),
            perf_sample: Some(sample),
            ..TracePacket::default()
        })
    }

    /// Draws each stack over its extent, with one slice for a frame that neighbours share. Given
    /// `outer`, its frames are left out, and so are the kernel's frames of a wait.
    pub fn stacks<'s>(
        &mut self,
        track: u64,
        category: &str,
        drawn: impl Iterator<Item = Drawn<'s>>,
        outer: Option<&Stack>,
    ) -> Result<()> {
        let (mut open, mut names, mut last_end) = (Vec::new(), Vec::new(), 0);
        let outer = outer.map_or_else(Vec::new, |outer| self.profile.functions_of(outer).collect());
        for (stack, extent) in drawn.filter(|(_, extent)| !extent.is_empty()) {
            let functions = || self.profile.functions_of(stack).rev();
            let hidden = (functions().zip(outer.iter().rev()))
                .take_while(|(function, outer)| function == *outer)
                .count();
            let is_brief = !outer.is_empty() && stack.state != State::Running;
            let is_shown =
                |&function: &u32| !is_brief || !self.profile.function(function).1.is_kernel;
            let functions = functions().skip(hidden).filter(is_shown);
            names.clear();
            if stack.truncated && hidden == 0 {
                names.push(self.names.string(Table::Event, TRUNCATED));
            }
            names.extend(functions.map(|function| self.names.function(function)));
            let shared = std::iter::zip(&open, &names)
                .take_while(|(old, new)| old == new && extent.start == last_end)
                .count();
            (shared..open.len()).try_for_each(|_| self.end(track, last_end))?;
            for &name in &names[shared..] {
                let slice = Slice {
                    name,
                    category,
                    arguments: &[],
                };
                self.begin(track, extent.start, &slice)?;
            }
            std::mem::swap(&mut open, &mut names);
            last_end = extent.end;
        }
        open.iter().try_for_each(|_| self.end(track, last_end))
    }

    /// `calls` are in the order in which they began, each before those that it made.
    pub fn calls(&mut self, track: u64, calls: &[&TracedCall]) -> Result<()> {
        // Each with the end of its slice.
        let (mut open, mut now) = (Vec::<(&TracedCall, u64)>::new(), 0);
        for call in calls {
            // Captures of calls within one another have the same trace.
            let mut deeper = open.iter().rev().take_while(|it| it.0.depth >= call.depth);
            if deeper.any(|(other, _)| other.end > call.start) {
                continue;
            }
            let is_over = |(other, _): &mut (&TracedCall, u64)| {
                other.depth >= call.depth || other.end <= call.start && other.end < call.end
            };
            while let Some((_, end)) = open.pop_if(is_over) {
                now = now.max(end);
                self.end(track, now)?;
            }
            now = now.max(call.start);
            let marks = [
                (call.is_cut_at_start, "cut_at_start"),
                (call.is_cut_at_end, "cut_at_end"),
                (open.is_empty() && !call.is_anchored, "unanchored"),
                (open.is_empty() && !call.is_timed, "untimed"),
            ];
            let marks = marks.into_iter().filter(|(is_so, _)| *is_so);
            let marks: Vec<_> = marks.map(|(_, mark)| (mark, Value::Flag(true))).collect();
            let is_cut = call.is_cut_at_start || call.is_cut_at_end;
            let slice = Slice {
                name: self.names.function(call.function),
                category: if is_cut { "cut_call" } else { "call" },
                arguments: &marks,
            };
            self.begin(track, now, &slice)?;
            let limit = open.last().map_or(u64::MAX, |&(_, end)| end);
            // A slice without a length is drawn as a wide arrow.
            open.push((call, call.end.min(limit).max(now.saturating_add(1))));
        }
        open.iter().rev().try_for_each(|&(_, end)| {
            now = now.max(end);
            self.end(track, now)
        })
    }
}
