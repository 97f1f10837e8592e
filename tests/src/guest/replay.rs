//! The guests' workloads, and the traces of them that the test PMU replays.

use anyhow::{Context, Result, bail, ensure};

use super::{Arch, Root};
use crate::generator::pt::{Cpu, Options, Thread, Until};
use crate::generator::{Log, etm};

/// The modes of `traced.c`. In a guest each is a link to it, and so also the task's comm.
const MODES: [&str; 2] = ["alpha", "beta"];

/// More than the C library takes to start, so that a trace holds only its mode's functions.
const SKIPPED_INSTRUCTIONS: u64 = 200_000;
const LOGGED_INSTRUCTIONS: u64 = 1_000_000;

/// The size of the test PMU's `struct segment`.
const RECORD_BYTES: usize = 512;
/// At a segment a millisecond, 4 KiB outlasts a sampling period, so that samples overlap.
const SEGMENT_BYTES: usize = 300;
/// Where the A64 program is linked, clear of the x86 program that maps it.
const A64_ADDRESS: u64 = 0x1000_0000;
const PSBEND: [u8; 2] = [0x02, 0x23];

/// Adds the program to `root`, and returns its path.
pub(super) fn install_workload(root: &Root) -> Result<String> {
    // Static and not position-independent, so that a guest runs it at the logged addresses.
    let flags = ["-O1", "-fno-omit-frame-pointer", "-static", "-no-pie"];
    let program = root.arch.workload("traced", &flags)?;
    let path = program.to_str().context("the cache's path is not UTF-8")?;
    // At the host's path, so that what a guest records can be decoded on the host.
    root.copy(&program, path)?;
    root.write("/workload", path)?;
    root.write("/modes", MODES.join(" "))?;
    Ok(path.to_owned())
}

/// Adds the trace of each mode of the program at `path`.
pub(super) fn install_traces(root: &Root, path: &str) -> Result<()> {
    for mode in MODES {
        let log = Log::record(&[path, mode], Some(LOGGED_INSTRUCTIONS))?;
        root.write(&format!("/traces/{mode}"), segments(&log)?)?;
    }
    Ok(())
}

/// What each mode of the A64 build of the program runs.
pub fn a64_logs() -> Result<Vec<Log>> {
    let place = format!("-Wl,-Ttext-segment={A64_ADDRESS:#x}");
    let program = Arch::Arm64.workload("traced", &["-O1", "-static", &place])?;
    let path = program.to_str().context("the cache's path is not UTF-8")?;
    let logs = MODES.iter().map(|mode| {
        let log = Log::record(&[path, mode], Some(2 * SKIPPED_INSTRUCTIONS))?;
        Ok(log.slice(SKIPPED_INSTRUCTIONS..u64::MAX))
    });
    logs.collect()
}

/// Makes `alpha` and `beta` map the A64 program, and gives the test PMU's `cs_etm` mode its trace.
pub fn install_a64_traces(root: &Root) -> Result<()> {
    let logs = a64_logs()?;
    for (mode, log) in MODES.iter().zip(&logs) {
        let mut records = Vec::new();
        for stay in etm::stays(log, SEGMENT_BYTES, 1) {
            push_segment(&stay.bytes, stay.context_at, &mut records)?;
        }
        // The last ends where the log does, which may be straight after a branch.
        records.truncate(records.len() - RECORD_BYTES);
        root.write(&format!("/traces/{mode}"), records)?;
    }
    let code = &logs[0].mappings[0].path;
    let defines = [
        format!("-DCODE={code:?}"),
        format!("-DADDRESS={A64_ADDRESS}"),
    ];
    let program = (root.arch).workload("foreign", &["-static", &defines[0], &defines[1]])?;
    for file in [code, &program] {
        root.copy(file, &file.to_string_lossy())?;
    }
    root.write("/workload", &*program.to_string_lossy())
}

/// Appends a `struct segment`.
fn push_segment(bytes: &[u8], offset: usize, records: &mut Vec<u8>) -> Result<()> {
    let end = records.len() + RECORD_BYTES;
    records.extend(u16::try_from(bytes.len())?.to_le_bytes());
    records.extend(u16::try_from(offset)?.to_le_bytes());
    records.extend(bytes);
    ensure!(records.len() <= end, "a segment outgrew its record");
    records.resize(end, 0);
    Ok(())
}

/// Cuts `log` into the test PMU's segments.
///
/// Each is what user-only tracing emits from one timer interrupt to the next: TIP.PGE, branches
/// with one PSB+ among them, then FUP and TIP.PGD. So any segment can follow any other, and as on
/// hardware, the bytes from one PSB to the next can belong to two tasks.
fn segments(log: &Log) -> Result<Vec<u8>> {
    let options = Options {
        psb_period: SEGMENT_BYTES * 3 / 5,
        ..Options::default()
    };
    let mut thread = Thread::new(log);
    Cpu::new(&options).run(&mut thread, Until::Instructions(SKIPPED_INSTRUCTIONS));
    let mut records = Vec::new();
    loop {
        // A new CPU, so that no compressed address or return refers to an earlier segment.
        let mut cpu = Cpu::new(&options);
        cpu.run(&mut thread, Until::Offset(SEGMENT_BYTES));
        if thread.finished() {
            return Ok(records);
        }
        let trace = cpu.finish();
        let [_, psb] = trace.psbs[..] else {
            bail!("a segment has {} PSBs", trace.psbs.len());
        };
        // The PSB+ with which every new CPU begins is left out.
        let mut packets = trace.packets.iter();
        let psbend = packets.find(|&&at| trace.bytes[at..].starts_with(&PSBEND));
        let start = psbend.context("no PSBEND")? + PSBEND.len();
        let tsc_header = psb.tsc_offset.context("no TSC")? - 1;
        push_segment(&trace.bytes[start..], tsc_header - start, &mut records)?;
    }
}
