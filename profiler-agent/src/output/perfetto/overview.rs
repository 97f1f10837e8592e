//! A track that has each slow call above what it did. Perfetto's UI opens with every process
//! folded, but shows a track that has no parent and some child.

use std::io::{Result, Write};

use super::interning::Table;
use super::schema::TrackDescriptor;
use super::stream::{Slice, Stream};
use super::threads::Thread;

const CATEGORY: &str = "overview";

/// A call that overlaps an earlier one is shown only in its thread.
pub fn write<'a>(
    threads: impl Iterator<Item = &'a Thread<'a>>,
    stream: &mut Stream<'_, impl Write>,
) -> Result<()> {
    let calls = threads.flat_map(|thread| {
        (thread.slow.iter().zip(&thread.parts)).map(|(call, parts)| (*call, parts, thread.owner))
    });
    let mut calls: Vec<_> = calls.collect();
    if calls.is_empty() {
        return Ok(());
    }
    calls.sort_by_key(|(call, ..)| call.start);
    let track = |name: &str, parent_uuid| TrackDescriptor {
        name: name.to_owned(),
        parent_uuid,
        ..TrackDescriptor::default()
    };
    let overview = stream.track(track("Overview of slow calls", 0))?;
    let (places, mut now) = (stream.track(track("thread", overview))?, 0);
    for (call, parts, owner) in calls {
        if call.start < now {
            continue;
        }
        now = call.end.max(call.start);
        let place = format!("{} {}", owner.comm, call.tid);
        for (track, name) in [(overview, &*call.trigger), (places, &place)] {
            let slice = Slice {
                name: stream.names.string(Table::Event, name),
                category: CATEGORY,
                arguments: &[],
            };
            stream.begin(track, call.start, &slice)?;
        }
        stream.stacks(overview, CATEGORY, parts.iter().cloned(), Some(&call.stack))?;
        stream.end(overview, now)?;
        stream.end(places, now)?;
    }
    Ok(())
}
