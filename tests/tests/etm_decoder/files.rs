//! `profiler-agent decode` on simpleperf's recordings, and on files laid out as perf's.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use fastrand::Rng;
use serde_json::Value;
use tempfile::TempDir;
use tests::rig::{agent, corpus};

use crate::handmade::{ONE_CALL, REGISTERS, START, frames, one_call, program};

const ETM3: u64 = 0x3030_3030_3030_3030;
const ETM4: u64 = 0x4040_4040_4040_4040;
const TRUNCATED: u64 = 0x01;
const OVERWRITE: u64 = 0x02;
const RAW: u64 = 0x100;
/// The process that maps the program, as its pid and tid.
const TASK: u64 = 7 << 32 | 7;

/// Returns the output and the warnings.
fn decode(file: &Path, format: &str) -> Result<(String, String)> {
    let mut decode = Command::new(agent());
    let output = decode
        .arg("decode")
        .arg(file)
        .args(["-f", format])
        .output()?;
    let warnings = String::from_utf8(output.stderr)?;
    ensure!(output.status.success(), "{}: {warnings}", output.status);
    Ok((String::from_utf8(output.stdout)?, warnings))
}

fn summary(file: &Path) -> Result<Value> {
    Ok(serde_json::from_str(&decode(file, "summary")?.0)?)
}

/// They come without their programs, so each has missing code. The first has overflow packets, as
/// `trc_pkt_lister` shows too, and the third has truncated fragments.
#[test]
fn simpleperf_s_files_have_no_bad_packet() -> Result<()> {
    for (name, bytes, losses) in [
        (
            "etm-2019-large/perf.data",
            0x6e90 + 0xa0 + 0x1c50 + 0x995e0,
            53,
        ),
        ("etm-formatted/perf_etm.data", 0x180, 0),
        ("etm-kernel/perf_kernel.data", 0x3ff0 + 0x1940 + 0x3ff0, 2),
        ("trbe-raw/perf_with_unformatted_trace.data", 0x50, 0),
    ] {
        let Some(file) = corpus(&format!("coresight/simpleperf-{name}")) else {
            continue;
        };
        let summary = summary(&file)?;
        let errors = |cause: &str| summary["trace_errors_by_cause"][cause].as_u64().unwrap();
        assert_eq!(summary["trace_bytes"], bytes, "{name}");
        assert!(errors("missing_code") > 0, "{name}: {summary}");
        assert_eq!(errors("overflow"), losses, "{name}: {summary}");
        assert_eq!(
            summary["trace_errors"],
            errors("missing_code") + losses,
            "{name}: {summary}"
        );
        assert_eq!(
            summary["trace_bytes_skipped"]["unknown_source"], 0,
            "{name}"
        );
    }
    Ok(())
}

#[test]
fn trace_that_is_not_in_the_file_is_reported() -> Result<()> {
    let name = "coresight/simpleperf-missing-aux/perf_with_missing_aux_data.data";
    if let Some(file) = corpus(name) {
        assert!(
            decode(&file, "summary")?
                .1
                .contains("they are not in the file")
        );
    }
    Ok(())
}

/// A recording in the pipe format, in which [`TASK`] runs the tiny program.
struct Recording {
    folder: TempDir,
    bytes: Vec<u8>,
    time: u64,
}

fn words(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

impl Recording {
    /// CPUs have the units `magics`, with the fixed trace IDs.
    fn new(version: u64, magics: &[u64]) -> Result<Self> {
        let mut recording = Self {
            folder: TempDir::new()?,
            bytes: [*b"PERFILE2", 16u64.to_le_bytes()].concat(),
            time: 0,
        };
        // Other records than samples end in a task, a time and a CPU.
        recording.record(
            64,
            0,
            &words(&[64 << 32 | 8, 0, 1, 0x86, 0, 1 << 18, 0, 0, 1]),
        );
        let mut info = vec![3, version, 8 << 32 | magics.len() as u64, 0];
        for (cpu, &magic) in (0..).zip(magics) {
            let unit = REGISTERS;
            let id = 0x10 + 2 * cpu;
            let all = [
                unit.configr,
                id,
                unit.idr0,
                unit.idr1,
                unit.idr2,
                unit.idr8,
                0,
                0,
            ];
            let count = if magic == ETM3 {
                4
            } else {
                7 + usize::from(version == 2)
            };
            info.extend([magic, cpu.into()]);
            info.extend((version > 0).then_some(count as u64));
            info.extend(all[..count].iter().map(|&word| u64::from(word)));
        }
        recording.record(70, 0, &words(&info));

        // An arm64 ELF file with one segment, which shows offset 0x1000 at address 0x1000.
        let path = recording.folder.path().join("program");
        let header = [
            0x0001_0102_464c_457f,
            0,
            0x1_00b7_0002,
            0x1000,
            64,
            0,
            0x0038_0040 << 32,
            1,
        ];
        let mut elf = words(&header);
        elf.extend(words(&[
            5 << 32 | 1,
            0x1000,
            0x1000,
            0x1000,
            24,
            24,
            0x1000,
        ]));
        elf.resize(0x1000, 0);
        std::fs::write(&path, [&*elf, &program().0[0].1].concat())?;
        let mut mmap = [
            &*words(&[TASK, 0x1000, 0x1000, 0x1000]),
            path.as_os_str().as_bytes(),
        ]
        .concat();
        mmap.resize((mmap.len() + 1).next_multiple_of(8), 0);
        recording.kernel_record(1, 0, &mmap);
        Ok(recording)
    }

    fn record(&mut self, kind: u64, misc: u64, body: &[u8]) {
        self.bytes
            .extend(words(&[(body.len() as u64 + 8) << 48 | misc << 32 | kind]));
        self.bytes.extend(body);
    }

    fn kernel_record(&mut self, kind: u64, cpu: u64, body: &[u8]) {
        self.time += 1;
        self.record(kind, 2, &[body, &words(&[TASK, self.time, cpu])].concat());
    }

    fn aux(&mut self, cpu: u64, offset: usize, size: usize, flags: u64) {
        self.kernel_record(11, cpu, &words(&[offset as u64, size as u64, flags]));
    }

    /// An `AUXTRACE` record. The CPU or the thread of its buffer may be -1.
    fn piece(&mut self, (cpu, tid): (u32, u32), offset: usize, trace: &[u8]) {
        let mut trace = trace.to_vec();
        trace.resize(trace.len().next_multiple_of(8), 0);
        let ids = [u64::from(tid) << 32 | u64::from(cpu % 8), cpu.into()];
        let body = [trace.len() as u64, offset as u64, 0, ids[0], ids[1]];
        self.record(71, 0, &words(&body));
        self.bytes.extend(trace);
        self.record(68, 0, &[]);
    }

    /// One fragment, in the buffer that follows [`TASK`] on `cpu`.
    fn trace(&mut self, cpu: u32, flags: u64, trace: &[u8]) {
        self.aux(cpu.into(), 0, trace.len(), flags);
        self.piece((cpu, 7), 0, trace);
    }

    fn save(&self) -> Result<std::path::PathBuf> {
        let file = self.folder.path().join("perf.data");
        std::fs::write(&file, &self.bytes)?;
        Ok(file)
    }

    /// Checks that the branches are those of so many calls, and returns the warnings.
    fn has_calls(&self, calls: usize) -> Result<String> {
        let (lines, warnings) = decode(&self.save()?, "branches")?;
        let branch = |line: &str| line.split(' ').take(2).collect::<Vec<_>>().join(" ");
        let expected = ONE_CALL.repeat(calls).into_iter();
        let expected: Vec<_> = expected
            .map(|(from, to)| format!("{from:x} {to:x}"))
            .collect();
        assert_eq!(
            lines.lines().map(branch).collect::<Vec<_>>(),
            expected,
            "{warnings}"
        );
        Ok(warnings)
    }
}

/// [`one_call`] by the thread `tid`.
fn call_by(tid: u8) -> Vec<u8> {
    [
        &START[..16],
        &[0xb0, tid, 0, 0, 0],
        &one_call()[START.len()..],
    ]
    .concat()
}

#[test]
fn each_cpu_has_its_own_format_in_every_version() -> Result<()> {
    for version in 0..=2 {
        let mut recording = Recording::new(version, &[ETM3, ETM4, ETM4, ETM4])?;
        recording.trace(0, 0, &frames(0x10, &one_call()));
        recording.trace(1, 0, &frames(0x12, &one_call()));
        recording.trace(2, RAW | TRUNCATED, &one_call());
        recording.trace(3, 0x200, &one_call());
        let warnings = recording.has_calls(2)?;
        assert!(
            warnings.contains("ETMv3") && warnings.contains("0x0200"),
            "{warnings}"
        );
        let summary = summary(&recording.save()?)?;
        assert_eq!(summary["instructions"], 8);
        assert_eq!(summary["trace_errors_by_cause"]["overflow"], 1);
        assert_eq!(summary["trace_errors"], 1);
    }
    let mut recording = Recording::new(3, &[ETM4])?;
    recording.trace(0, RAW, &one_call());
    assert!(recording.has_calls(0)?.contains("unknown version 3"));
    Ok(())
}

#[test]
fn the_kernel_s_trace_ids_count_within_their_sink() -> Result<()> {
    let mut recording = Recording::new(2, &[ETM4; 3])?;
    for (cpu, sink, id) in [(0, 5, 1), (1, 5, 2), (2, 6, 3)] {
        recording.kernel_record(21, cpu, &words(&[1 << 56 | sink << 8 | id]));
    }
    let sources = [1, 2, 3, 0x10].map(|id| frames(id, &call_by(7)));
    recording.trace(0, 0, &sources.concat());
    recording.has_calls(2).map(drop)
}

#[test]
fn a_whole_cpu_s_trace_goes_by_its_context_ids() -> Result<()> {
    let mut recording = Recording::new(2, &[ETM4])?;
    let trace = [one_call(), call_by(8), call_by(7)].concat();
    recording.aux(0, 0, trace.len(), RAW);
    recording.piece((0, u32::MAX), 0, &trace);
    recording.has_calls(1).map(drop)
}

#[test]
fn a_thread_s_buffer_is_cut_where_its_records_say() -> Result<()> {
    let mut recording = Recording::new(1, &[ETM4; 2])?;
    // Each ends inside a packet, which must not take in the start of the next.
    let trace = [&*one_call(), &[0x9d]].concat();
    for round in 0..3 {
        recording.aux(0, 2 * round * trace.len(), trace.len(), RAW);
        recording.aux(1, (2 * round + 1) * trace.len(), trace.len(), RAW);
        recording.piece((u32::MAX, 7), 2 * round * trace.len(), &trace.repeat(2));
    }
    assert_eq!(recording.has_calls(6)?, "");
    Ok(())
}

#[test]
fn snapshots_hold_the_ends_of_their_records() -> Result<()> {
    let mut recording = Recording::new(2, &[ETM4])?;
    let call = frames(0x10, &one_call());
    let len = call.len();
    for (end, size) in [(5, 5), (9, 4), (10, 1)] {
        recording.aux(0, end * len, size * len, OVERWRITE);
    }
    recording.piece((0, 7), 6 * len, &call.repeat(3));
    recording.piece((0, 7), 7 * len, &call.repeat(3));
    recording.has_calls(4).map(drop)
}

#[test]
fn a_damaged_file_never_panics() -> Result<()> {
    let mut recording = Recording::new(2, &[ETM4; 2])?;
    recording.kernel_record(21, 0, &words(&[1]));
    recording.trace(0, 0, &frames(1, &call_by(7)));
    recording.trace(1, RAW, &one_call());
    let intact = recording.bytes.clone();
    for seed in 0..150 {
        let mut random = Rng::with_seed(seed);
        recording.bytes.clone_from(&intact);
        let at = random.usize(12..intact.len() / 8) * 8;
        let word = [random.u64(..), u64::MAX, random.u64(..256)][random.usize(..3)];
        recording.bytes[at..at + 8].copy_from_slice(&word.to_le_bytes());
        if let Err(error) = decode(&recording.save()?, "folded") {
            assert!(
                error.to_string().starts_with("exit status: 1:"),
                "seed {seed}: {error}"
            );
        }
    }
    Ok(())
}

#[test]
fn calls_without_timestamps_end_with_their_fragment() -> Result<()> {
    use profiler_agent::profile::{Builder, Listeners};
    use profiler_agent::{image::Source, perf_data::PerfData, unwind::Store};

    let mut recording = Recording::new(2, &[ETM4])?;
    for (offset, end) in [(0, 1000), (4096, 2000)] {
        recording.time = end - 1;
        recording.aux(0, offset, one_call().len(), RAW);
        recording.piece((0, 7), offset, &one_call());
    }
    let source = Source::Recording {
        symfs: None,
        kcore: None,
        build_ids: Default::default(),
    };
    let listeners = Listeners {
        timeline: true,
        ..Listeners::default()
    };
    let mut builder = Builder::new(source, Store::new(None)?, listeners);
    PerfData::open_path(&recording.save()?)?.read(|record| builder.add(record))?;
    let calls = builder.take().timeline.calls;
    assert!(calls.iter().all(|call| call.tid == 7 && !call.is_timed));
    let calls = calls.iter().map(|call| (call.depth, call.start..call.end));
    let expected = [
        (0, 998..1000),
        (1, 999..1000),
        (0, 1998..2000),
        (1, 1999..2000),
    ];
    assert_eq!(Vec::from_iter(calls), expected);
    Ok(())
}
