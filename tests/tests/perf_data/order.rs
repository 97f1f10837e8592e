//! Time order, and the memory that it takes.

use std::fs;

use anyhow::Result;
use fastrand::Rng;
use profiler_agent::perf_data::PerfData;
use profiler_agent::record::Record;
use tests::bench::perf_data::cost;
use tests::host::command;
use tests::rig::require_programs;

use crate::writer::*;
use crate::{on_disk, open, records, samples};

const CPUS: u64 = 3;

/// Samples of 1 KiB, with the times 1 to `count`. Each pass takes `pass` of them, CPU by CPU.
fn rings(count: u64, pass: u64, cpus: std::ops::Range<u64>, has_rounds: bool) -> Recording {
    let event = Event {
        sample_type: IP | TID | TIME | RAW,
        ..Event::default()
    };
    let (mut recording, mut sample) = (Recording::of(std::slice::from_ref(&event)), Sample::at(0));
    sample.raw = vec![0; 988];
    // The first CPU is far busier than the others.
    let cpu_of = |time: u64| if time % 16 < CPUS { time % 16 } else { 0 };
    for start in (1..=count).step_by(pass as usize) {
        for cpu in cpus.clone() {
            for time in (start..=count.min(start + pass - 1)).filter(|&time| cpu_of(time) == cpu) {
                sample.time = time;
                event.sample(&mut recording.records, &sample);
            }
        }
        if has_rounds {
            recording.records.record(68, 0, |out| out);
        }
    }
    recording
}

/// What `perf record --threads` leaves.
fn folder(count: u64) -> Result<tempfile::TempDir> {
    let (folder, mut header) = (tempfile::tempdir()?, rings(0, 1, 0..0, false));
    header.records.record(82, 0, |out| out);
    let mut header = header.file();
    header[72 + 24 / 8] |= 1;
    fs::write(folder.path().join("data"), header)?;
    for cpu in 0..CPUS {
        let mut ring = rings(count, count, cpu..cpu + 1, false);
        if cpu == 1 {
            ring = ring.compressed(81, 60_000, &mut Rng::with_seed(1));
        }
        fs::write(
            folder.path().join(format!("data.{cpu}")),
            ring.records.bytes,
        )?;
    }
    Ok(folder)
}

#[test]
fn samples_come_in_time_order_with_rounds_or_without() -> Result<()> {
    const COUNT: u64 = 20_000;
    let folder = folder(COUNT)?;
    for data in [
        open(&rings(COUNT, 500, 0..CPUS, true).file())?,
        open(&rings(COUNT, 9000, 0..CPUS, true).file())?,
        open(&rings(COUNT, COUNT, 0..CPUS, false).pipe())?,
        PerfData::open_path(folder.path())?,
        PerfData::open_path(&folder.path().join("data"))?,
    ] {
        assert!(
            samples(data, |sample| sample.time)?
                .into_iter()
                .eq(1..=COUNT)
        );
    }
    Ok(())
}

#[test]
fn a_folder_says_what_it_lacks_and_where_its_kernel_is() -> Result<()> {
    let folder = folder(160)?;
    let kcore = folder.path().join("kcore_dir/kcore");
    fs::create_dir(folder.path().join("kcore_dir"))?;
    fs::write(&kcore, "")?;
    fs::remove_file(folder.path().join("data.1"))?;
    let data = PerfData::open_path(folder.path())?;
    assert_eq!(data.origin().kcore, Some(kcore));
    let (found, ending) = records(data, |_| Some(()))?;
    assert_eq!(
        (found.len(), ending.damage.unwrap().to_string()),
        (150, "data.1 is missing".into())
    );
    let alone = open(&fs::read(folder.path().join("data"))?).err().unwrap();
    assert!(alone.to_string().contains("give the folder"));
    Ok(())
}

#[test]
fn where_only_samples_have_times_the_file_s_order_holds() -> Result<()> {
    let event = Event {
        flags: 0,
        ..Event::default()
    };
    let mut recording = Recording::of(std::slice::from_ref(&event));
    for (time, name) in [(1, "before"), (2, "after")] {
        event.comm(&mut recording.records, &Sample::at(0), name);
        event.sample(&mut recording.records, &Sample::at(time));
    }
    let (found, _) = records(open(&recording.file())?, |record| {
        Some(matches!(record, Record::Sample(_)))
    })?;
    assert_eq!(found, [false, true, false, true]);
    Ok(())
}

#[test]
fn memory_does_not_follow_the_size_of_the_file() -> Result<()> {
    if !require_programs(&["time"]) {
        return Ok(());
    }
    let peak = |path: &std::path::Path| {
        cost(command("decode -f folded").arg(path)).map(|cost| cost.peak_mib)
    };
    let peaks = |count| -> Result<_> {
        Ok([
            peak(on_disk(&rings(count, 500, 0..CPUS, true).file())?.path())?,
            peak(on_disk(&rings(count, count, 0..CPUS, false).file())?.path())?,
            peak(folder(count)?.path())?,
        ])
    };
    let (small, large) = (peaks(6000)?, peaks(60_000)?);
    assert!(
        small
            .iter()
            .zip(large)
            .all(|(small, large)| large < small + 5.0),
        "{small:?} {large:?} MiB"
    );
    Ok(())
}
