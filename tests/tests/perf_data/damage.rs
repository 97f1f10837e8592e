//! Files that are cut, unfinished or corrupt.

use std::fs;

use anyhow::Result;
use fastrand::Rng;
use profiler_agent::image::Source;
use profiler_agent::perf_data::PerfData;
use profiler_agent::profile::Builder;
use profiler_agent::record::Record;
use profiler_agent::unwind::Store;

use crate::forms::varied;
use crate::writer::*;
use crate::{open, records};

fn count_samples(data: PerfData) -> Result<(usize, String)> {
    let (found, ending) = records(data, |record| {
        matches!(record, Record::Sample(_)).then_some(())
    })?;
    Ok((
        found.len(),
        ending
            .damage
            .map(|damage| format!("{damage:#}"))
            .unwrap_or_default(),
    ))
}

#[test]
fn every_cut_yields_the_records_before_it_and_says_where_it_is() -> Result<()> {
    const SIZE: usize = 64;
    let mut recording = Recording::of(&[Event::default()]);
    (1..=5).for_each(|time| Event::default().sample(&mut recording.records, &Sample::at(time)));
    let mut killed = recording.file();
    killed[48..56].fill(0);
    for (bytes, has_end) in [
        (recording.file(), true),
        (killed, true),
        (recording.pipe(), false),
    ] {
        let start = memchr::memmem::find(&bytes, &recording.records.bytes).unwrap();
        for len in 0..5 * SIZE {
            let (found, damage) = count_samples(open(&bytes[..start + len])?)?;
            assert_eq!(found, len / SIZE);
            let expected = format!(
                "stopped at byte {}: the file is cut short",
                start + found * SIZE
            );
            assert_eq!(
                damage.starts_with(&expected),
                has_end || len % SIZE != 0,
                "{damage}"
            );
        }
    }
    Ok(())
}

#[test]
fn a_cut_in_a_compressed_stream_is_noticed() -> Result<()> {
    let mut recording = varied(false);
    recording
        .records
        .bytes
        .truncate(recording.records.bytes.len() - 12);
    let (found, damage) = count_samples(open(
        &recording.compressed(83, 500, &mut Rng::with_seed(1)).pipe(),
    )?)?;
    assert!(
        found == 20 && damage.contains("cut short"),
        "{found} {damage}"
    );
    Ok(())
}

#[test]
fn corruption_never_panics_or_hangs() -> Result<()> {
    let random = &mut Rng::with_seed(3);
    let mut files = vec![
        varied(false).file(),
        varied(true).file(),
        varied(true).pipe(),
    ];
    files.push(varied(false).compressed(83, 500, random).pipe());
    for name in [
        "perf-data/mstange-sleep.compressed/sleep.compressed.data",
        "perf-data/mstange-fibo.compressed2.pipe/fibo.compressed2.pipe.data",
        "perf-data/quipper-piped.header_features-4.16/perf.data.piped.header_features-4.16",
        "coresight/simpleperf-etm-formatted/perf_etm.data",
    ] {
        files.extend(tests::rig::corpus(name).map(fs::read).transpose()?);
    }
    let (empty, mut opened) = (tempfile::tempdir()?, 0);
    for round in 0..4000 {
        let mut bytes = files[round % files.len()].clone();
        for _ in 0..random.usize(1..6) {
            // Headers are small, and have most of the offsets and sizes.
            let reach = bytes.len().min(128 << random.u32(..12));
            let (at, noise) = (random.usize(..reach - 8), random.u64(..));
            let value = random
                .choice([0, 1, 8, u64::MAX, 1 << 63, noise, noise & 0xff])
                .unwrap();
            let width = 1 << random.u32(..4);
            bytes[at / width * width..][..width].copy_from_slice(&value.to_le_bytes()[..width]);
        }
        let Ok(mut data) = open(&bytes) else { continue };
        data.split_groups();
        let source = Source::Recording {
            symfs: Some(empty.path().into()),
            kcore: None,
            build_ids: data.origin().build_ids.clone(),
        };
        let mut builder = Builder::new(source, Store::new(None)?, Default::default());
        _ = data.read(|record| builder.add(record));
        opened += usize::from(builder.take().totals.samples != 0);
    }
    assert!(opened > 1000, "{opened}");
    Ok(())
}
