//! OpenCSD's own test captures, from silicon and from Arm's models.

use std::fs::File;

use anyhow::{Context, Result, ensure};
use flate2::read::GzDecoder;
use profiler_agent::trace::etm::Event;
use profiler_agent::trace::{Skip, TraceError};
use tests::reference::opencsd::listing::{self, Events};
use tests::reference::opencsd::{self, Snapshot};
use tests::reference::same;
use tests::rig::{corpus, require};

use crate::{COMPILER, decode, snapshot};

/// Compares the events of each source that `keep` selects, and returns how many there were.
pub fn compare(ours: &Events, theirs: &Events, keep: fn(&Event) -> bool) -> Result<usize> {
    let ids: std::collections::BTreeSet<_> = ours.keys().chain(theirs.keys()).collect();
    let mut compared = 0;
    for id in ids {
        let [ours, theirs] = [ours, theirs].map(|events| {
            let events = events.get(id).into_iter().flatten();
            events.copied().filter(keep).collect::<Vec<_>>()
        });
        same(&ours, &theirs).with_context(|| format!("trace ID {id:#x}"))?;
        compared += ours.len();
    }
    Ok(compared)
}

pub fn is_range(event: &Event) -> bool {
    matches!(event, Event::Range { .. })
}

#[test]
fn every_listing_has_our_ranges_exceptions_and_times() -> Result<()> {
    let Some(root) = corpus("coresight") else {
        return Ok(());
    };
    let mut compared = 0;
    for folder in root.read_dir()? {
        let folder = folder?.path();
        for file in folder.join("expected").read_dir().into_iter().flatten() {
            let path = file?.path();
            // The same trace as in the plain listing, with ranges cut in another way.
            if path.to_string_lossy().contains("src_addr_N") {
                continue;
            }
            let Snapshot { buffers, code } = Snapshot::open(&folder)?;
            let text = std::io::read_to_string(GzDecoder::new(File::open(&path)?))?;
            let listed = listing::parse(&text)?;
            ensure!(!listed.is_empty(), "{} lists no buffer", path.display());
            for (name, theirs) in listed {
                let buffer = buffers.iter().find(|buffer| buffer.name == name);
                let ours = decode(buffer.context("no such buffer")?, &code)?;
                assert_eq!(ours.outcome.errors(TraceError::BadPacket), 0, "{path:?}");
                compared += compare(&ours.events, &theirs, |_| true)
                    .with_context(|| format!("{name} in {}", path.display()))?;
            }
        }
    }
    assert!(compared > 40_000, "only {compared} events were compared");
    Ok(())
}

#[test]
fn a_compiler_s_trace_has_the_library_s_ranges() -> Result<()> {
    let Some(Snapshot { buffers, code }) = snapshot(COMPILER)? else {
        return Ok(());
    };
    if !require(opencsd::available(), "OpenCSD") {
        return Ok(());
    }
    let ours = decode(&buffers[0], &code)?;
    let theirs = opencsd::ranges(&buffers[0], &code)?;
    assert_eq!(compare(&ours.events, &theirs, is_range)?, 1_740_344);
    assert_eq!(ours.outcome.instructions, 7_581_461);
    assert_eq!(ours.outcome.total_errors(), 0);
    Ok(())
}

/// This capture comes without the kernel that it ran.
#[test]
fn missing_code_is_counted_and_stops_nothing() -> Result<()> {
    let Some(Snapshot { buffers, code }) = snapshot("etm4-juno-ret-stck")? else {
        return Ok(());
    };
    let outcome = decode(&buffers[0], &code)?.outcome;
    assert!(outcome.errors(TraceError::MissingCode) > 1000);
    assert_eq!(
        outcome.errors(TraceError::MissingCode),
        outcome.total_errors()
    );
    assert_eq!(outcome.skipped_bytes(Skip::AfterError), 0);
    Ok(())
}

#[test]
fn aarch32_is_reported_by_name() -> Result<()> {
    let Some(Snapshot { buffers, code }) = snapshot("ete-ete_ip")? else {
        return Ok(());
    };
    let outcome = decode(&buffers[0], &code)?.outcome;
    assert!(outcome.errors(TraceError::AArch32) > 0 && outcome.instructions > 0);
    assert_eq!(outcome.errors(TraceError::AArch32), outcome.total_errors());
    Ok(())
}
