//! Reading perf.data: made-up recordings of every form, and the public corpus.

mod corpus;
mod damage;
mod fields;
mod forms;
mod meaning;
mod order;

use std::io::{Seek, Write};

use anyhow::Result;
use profiler_agent::perf_data::{Ending, PerfData};
use profiler_agent::record::{Address, Record, Sample};
use tempfile::NamedTempFile;
use tests::writer;

fn on_disk(bytes: &[u8]) -> Result<NamedTempFile> {
    let mut file = NamedTempFile::new()?;
    file.write_all(bytes)?;
    file.rewind()?;
    Ok(file)
}

fn open(bytes: &[u8]) -> Result<PerfData> {
    PerfData::open(on_disk(bytes)?.into_file())
}

/// What `pick` makes of each record of a file.
fn records<T>(
    data: PerfData,
    mut pick: impl FnMut(Record<'_>) -> Option<T>,
) -> Result<(Vec<T>, Ending)> {
    let mut picked = Vec::new();
    let ending = data.read(|record| picked.extend(pick(record)))?;
    Ok((picked, ending))
}

/// What `pick` makes of each sample of a file that is whole.
fn samples<T>(data: PerfData, mut pick: impl FnMut(&Sample<'_>) -> T) -> Result<Vec<T>> {
    let (picked, ending) = records(data, |record| match record {
        Record::Sample(sample) => Some(pick(&sample)),
        _ => None,
    })?;
    anyhow::ensure!(
        ending.damage.is_none() && ending.skipped.is_none(),
        "{ending:?}"
    );
    Ok(picked)
}

fn numbers(words: &[Address]) -> Vec<u64> {
    words.iter().copied().map(u64::from_le_bytes).collect()
}
