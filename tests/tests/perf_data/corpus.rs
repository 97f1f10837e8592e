//! Other people's recordings.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use profiler_agent::perf_data::PerfData;
use profiler_agent::record::Sample;
use serde_json::Value;
use tests::host::command;
use tests::reference::same;
use tests::rig::{corpus, output, require_programs};

use crate::{on_disk, samples};

fn recordings(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    for entry in folder.read_dir()? {
        let path = entry?.path();
        if path.is_dir() {
            found.extend(recordings(&path)?);
        } else if fs::read(&path)?.starts_with(b"PERFILE2") {
            found.push(path);
        }
    }
    Ok(found)
}

/// The branch stack as `perf script` prints it, up to the cycles.
pub fn branches(sample: &Sample<'_>) -> Vec<String> {
    let describe = |[from, to, flags]: [u64; 3]| {
        let letter = |bit: u32, letter| (flags >> bit & 1 != 0).then_some(letter);
        let prediction = letter(1, 'P').or(letter(0, 'M'));
        let [a, b, c] =
            [prediction, letter(2, 'X'), letter(3, 'A')].map(|letter| letter.unwrap_or('-'));
        format!("{from:#x}/{to:#x}/{a}/{b}/{c}/{}", flags >> 4 & 0xffff)
    };
    let entries = sample.branch_stack.entries.iter();
    entries
        .map(|entry| describe(entry.map(u64::from_le_bytes)))
        .collect()
}

/// The words of perf's line, with each branch cut as [`branches`] has it.
pub fn words(line: &str) -> Vec<String> {
    let cut = |word: &str| Vec::from_iter(word.split('/').take(6)).join("/");
    line.split_whitespace().map(cut).collect()
}

/// perf 6.1 refuses an attr longer than its own 128 bytes, so that of a file with one event is cut.
fn for_older_perf(file: &Path) -> Result<Vec<u8>> {
    let mut bytes = fs::read(file)?;
    let word = |at: usize| bytemuck::pod_read_unaligned::<u64>(&bytes[at..at + 8]) as usize;
    let (entry, attr) = (word(16), word(24));
    if entry > 128 + 16 && word(32) == entry {
        bytes.copy_within(attr + entry - 16..attr + entry, attr + 128);
        bytes[attr + 4] = 128;
        [16, 32].into_iter().for_each(|size| bytes[size] = 128 + 16);
    }
    Ok(bytes)
}

#[test]
fn every_file_opens_with_the_sample_count_that_perf_gives() -> Result<()> {
    let Some(table) = corpus("sample-counts.tsv") else {
        return Ok(());
    };
    let (root, mut rows) = (table.with_file_name(""), fs::read_to_string(&table)?);
    // No perf at hand reads these. They were counted by their record headers, after `zstd -d`.
    rows += "intel-pt/quipper-piped.intel_pt-4.14/perf.data.piped.intel_pt-4.14\t11\n\
             perf-data/mstange-fibo.compressed2.pipe/fibo.compressed2.pipe.data\t547\n\
             perf-data/mstange-sleep.compressed2.pipe/sleep.compressed2.pipe.data\t7\n\
             perf-data/mstange-sleep.compressed2/sleep.compressed2.data\t7";
    let mut unlisted = recordings(&root)?;
    for row in rows.lines().skip(1) {
        let (name, samples) = row.split_once('\t').context("a row has two columns")?;
        let ended = command("decode -f summary").arg(root.join(name)).output()?;
        let errors = String::from_utf8(ended.stderr)?;
        assert!(
            ended.status.success() && !errors.contains("damaged"),
            "{name}: {errors}"
        );
        let summary: Value = serde_json::from_slice(&ended.stdout)?;
        assert_eq!(summary["samples"], samples.parse::<u64>()?, "{name}");
        unlisted.retain(|path| !path.ends_with(name));
    }
    for path in unlisted {
        output(command("decode -f summary").arg(path))?;
    }
    Ok(())
}

#[test]
fn branch_entries_equal_those_of_perf() -> Result<()> {
    let Some(folder) = corpus("lbr").filter(|_| require_programs(&["perf"])) else {
        return Ok(());
    };
    let mut entries = 0;
    for path in recordings(&folder)? {
        let ours = samples(PerfData::open_path(&path)?, branches)?;
        let copy = on_disk(&for_older_perf(&path)?)?;
        let mut perf = Command::new("perf");
        let script = output(
            perf.args(["script", "-F", "brstack", "-i"])
                .arg(copy.path()),
        )?;
        same(&ours, &Vec::from_iter(script.lines().map(words)))
            .with_context(|| path.display().to_string())?;
        entries += ours.concat().len();
    }
    assert!(entries > 35_000);
    Ok(())
}
