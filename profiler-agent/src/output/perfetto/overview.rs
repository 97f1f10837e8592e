//! A track that has each slow call above what it did. Perfetto's UI opens with every process
//! folded, but shows a track that has no parent and some child.

use std::io::{Result, Write};

use super::Thread;
use super::interning::Table;
use super::schema::TrackDescriptor;
use super::stream::{Slice, Stream};

const CATEGORY: &str = "overview";

/// A call that overlaps an earlier one is shown only in its thread.
pub fn write<'a>(
    threads: impl Iterator<Item = &'a Thread<'a>>,
    stream: &mut Stream<'_, impl Write>,
) -> Result<()> {
    let calls = threads.flat_map(|thread| thread.slow.iter().map(move |call| (*call, thread)));
    let mut calls: Vec<_> = calls.collect();
    if calls.is_empty() {
        return Ok(());
    }
    calls.sort_by_key(|(call, _)| call.start);
    let track = |name: &str, parent_uuid| TrackDescriptor {
        name: name.to_owned(),
        parent_uuid,
        ..TrackDescriptor::default()
    };
    let overview = stream.track(track("Overview of slow calls", 0))?;
    let (places, mut now) = (stream.track(track("thread", overview))?, 0);
    for (call, thread) in calls {
        if call.start < now {
            continue;
        }
        now = call.end.max(call.start);
        let place = format!("{} {}", thread.owner.comm, call.tid);
        for (track, name) in [(overview, &*call.trigger), (places, &place)] {
            let slice = Slice {
                name: stream.names.string(Table::Event, name),
                category: CATEGORY,
                arguments: &[],
            };
            stream.begin(track, call.start, &slice)?;
        }
        let first = (thread.extents).partition_point(|extent| extent.end <= call.start);
        let drawn = thread.drawn(first);
        let within = drawn
            .take_while(|(_, extent)| extent.start < now)
            .map(|(stack, extent)| (stack, extent.start.max(call.start)..extent.end.min(now)));
        stream.stacks(overview, CATEGORY, within, Some(&call.stack))?;
        stream.end(overview, now)?;
        stream.end(places, now)?;
    }
    Ok(())
}
