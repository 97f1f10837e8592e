//! The timeline against the instruction log, and as Perfetto's own code reads it.

mod calls;
mod perfetto;

use std::fs::File;

use anyhow::Result;
use profiler_agent::image::Source;
use profiler_agent::perf_data::PerfData;
use profiler_agent::profile::{Builder, Listeners, Profile};
use profiler_agent::unwind::Store;
use tests::generator::layout::Capture;

fn builder(listeners: Listeners<'_>) -> Result<Builder<'_>> {
    let source = Source::Recording {
        symfs: None,
        kcore: None,
        build_ids: Default::default(),
    };
    Ok(Builder::new(source, Store::new(None)?, listeners))
}

fn decode(capture: &Capture, listeners: Listeners<'_>) -> Result<Profile> {
    let mut builder = builder(listeners)?;
    PerfData::open(File::open(capture.save()?)?)?.read(|record| builder.add(record))?;
    Ok(builder.take())
}

fn timeline(capture: &Capture) -> Result<Profile> {
    let listeners = Listeners {
        timeline: true,
        ..Listeners::default()
    };
    decode(capture, listeners)
}
