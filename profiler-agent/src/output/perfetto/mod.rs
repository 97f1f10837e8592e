//! `perfetto`: the timeline, as Perfetto's protobuf. `docs/timeline.md` describes the tracks.

mod extents;
mod interning;
mod overview;
mod schema;
mod stream;
mod threads;
mod tracks;

use std::collections::BTreeMap;
use std::io::{Result, Write};
use std::time::UNIX_EPOCH;

use crate::profile::{Profile, Timeline};
use schema::{
    BOOTTIME, Clock, ClockSnapshot, PerfSampleDefaults, ProcessDescriptor, REALTIME,
    ThreadDescriptor, Timebase, TracePacket, TracePacketDefaults, TrackDescriptor,
};
use stream::Stream;
use threads::{Thread, is_sample};

pub fn write(profile: &Profile, out: &mut impl Write) -> Result<()> {
    warn(&profile.timeline);
    let mut stream = Stream::new(profile, out);
    preamble(&mut stream)?;
    let processes = threads::group(profile);
    overview::write(processes.values().flat_map(BTreeMap::values), &mut stream)?;
    for (&pid, threads) in &processes {
        let owners = threads.values().map(|thread| thread.owner);
        let mut names = owners.flat_map(|owner| [&owner.process, &owner.comm]);
        let name = names.find(|name| !name.is_empty());
        let process = stream.track(TrackDescriptor {
            process: Some(ProcessDescriptor {
                pid: pid as i32,
                process_name: name.map_or_else(String::new, |name| name.to_string()),
            }),
            ..TrackDescriptor::default()
        })?;
        for (&tid, thread) in threads {
            thread.write(tid, process, &mut stream)?;
        }
    }
    samples(&mut stream)
}

fn warn(timeline: &Timeline) {
    timeline.shortfall().for_each(|lack| log::warn!("{lack}"));
    if timeline.spans.is_empty() && timeline.calls.is_empty() && timeline.slow.is_empty() {
        log::warn!("there are no samples, so the timeline is empty");
    } else if timeline.spans.len() > 1 && timeline.spans.iter().all(|span| span.start == 0) {
        log::warn!("the samples have no times, so all are at the start of the timeline");
    }
}

/// Names the sampled event, and ties the timeline to the wall clock where a slow call does.
fn preamble(stream: &mut Stream<'_, impl Write>) -> Result<()> {
    let timeline = &stream.profile.timeline;
    let sample = timeline.spans.iter().find(|span| is_sample(span));
    let name = sample.map(|span| &stream.profile.measures[span.stack.measure as usize].name);
    let timebase = name.map(|name| Timebase {
        name: name.to_string(),
    });
    let clocks = timeline.slow.first().and_then(|call| {
        let wall = call.ended_at.duration_since(UNIX_EPOCH).ok()?.as_nanos() as u64;
        let clocks = [(BOOTTIME, call.end), (REALTIME, wall)].map(|(clock_id, timestamp)| Clock {
            clock_id,
            timestamp,
        });
        Some(ClockSnapshot {
            clocks: clocks.into(),
        })
    });
    stream.packet(TracePacket {
        clock_snapshot: clocks.map(Box::new),
        trace_packet_defaults: Some(Box::new(TracePacketDefaults {
            perf_sample_defaults: Some(PerfSampleDefaults { timebase }),
        })),
        ..TracePacket::default()
    })
}

fn samples(stream: &mut Stream<'_, impl Write>) -> Result<()> {
    let (profile, mut count) = (stream.profile, 0u64);
    let spans = profile.timeline.spans.iter();
    let mut samples: Vec<_> = spans.filter(|span| is_sample(span)).collect();
    samples.sort_by_key(|span| span.start);
    samples.into_iter().try_for_each(|span| {
        count = count.saturating_add(span.period);
        stream.sample(profile.owners[span.stack.owner as usize].pid, span, count)
    })
}

impl Thread<'_> {
    fn write(&self, tid: u32, process: u64, stream: &mut Stream<'_, impl Write>) -> Result<()> {
        let parent_uuid = stream.track(TrackDescriptor {
            parent_uuid: process,
            thread: Some(ThreadDescriptor {
                pid: self.owner.pid as i32,
                tid: (tid as i32).into(),
                thread_name: self.owner.comm.to_string(),
            }),
            ..TrackDescriptor::default()
        })?;
        let track = |name: &str| TrackDescriptor {
            name: format!("{} {name}", self.owner.comm),
            parent_uuid,
            ..TrackDescriptor::default()
        };

        // Calls that are matched by an argument can overlap. Viewers merge tracks of one name.
        let mut lanes = Vec::<(u64, u64)>::new();
        for (call, parts) in self.slow.iter().zip(&self.parts) {
            let free = lanes.iter().position(|&(_, end)| end <= call.start);
            let lane = free.unwrap_or(lanes.len());
            if free.is_none() {
                lanes.push((stream.track(track("slow calls"))?, 0));
            }
            lanes[lane].1 = call.end;
            stream.slow_call(lanes[lane].0, call, parts)?;
        }
        if !self.spans.iter().all(|span| is_sample(span)) {
            let waits = stream.track(track("waits"))?;
            stream.waits(waits, self.drawn(0))?;
        }
        if !self.spans.is_empty() {
            let stacks = stream.track(track("stacks"))?;
            stream.stacks(stacks, "stack", self.drawn(0), None)?;
        }
        if !self.calls.is_empty() {
            let calls = stream.track(track("traced calls"))?;
            stream.calls(calls, &self.calls)?;
        }
        Ok(())
    }
}
