//! `doctor --self-test`: proves the trace hardware and the decoder together.
//!
//! The known function follows the Collatz sequence from 27 again and again, and calls a function
//! for each step. Only a decoder that gets every branch right finds those calls in their order.

use std::ffi::OsStr;
use std::fs::File;
use std::hint::black_box;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};

use super::check::Check;
use crate::capture::TracePmu;
use crate::record::mappings;
use crate::trace::pt::Queue;
use crate::trace::{
    BlockGraph, CodeMapping, CodeMemory, ImageId, Location, Outcome, Sink, Step, TraceError,
    Transfer,
};

const START: u64 = 27;
/// Some milliseconds of work, which fill the buffer many times over.
const LAPS: u32 = 50_000;
const WARM_UP_LAPS: u32 = 8;
const BUFFER_BYTES: usize = 64 << 10;

type Stage = fn(u64) -> u64;

pub fn execute() -> Result<ExitCode> {
    // Brings the code in, so that page faults do not interrupt the trace.
    laps(WARM_UP_LAPS);
    let trace = TracePmu::find().and_then(|pmu| pmu.trace_this_thread(BUFFER_BYTES, || laps(LAPS)));
    let check = match trace {
        Ok(trace) => Check {
            name: "self-test",
            finding: judge(&trace),
            remedy: "Do not trust trace from this machine. Please report this, with the CPU's model.",
        },
        Err(error) => Check {
            name: "self-test",
            finding: Err(error.context("nothing was traced")),
            remedy: "It takes an Intel CPU with a free PT unit, which most virtual machines lack, and CAP_PERFMON.",
        },
    };
    write!(std::io::stdout(), "{check}")?;
    Ok(ExitCode::from(u8::from(check.finding.is_err())))
}

#[inline(never)]
fn laps(count: u32) {
    for _ in 0..black_box(count) {
        let mut number = black_box(begin_lap as Stage)(START);
        while number != 1 {
            number = match number % 2 {
                0 => halve(number),
                _ => triple(number),
            };
        }
    }
}

#[inline(never)]
fn begin_lap(number: u64) -> u64 {
    // Not the plain identity, which the compiler may merge with other functions.
    black_box(number + START) - START
}

#[inline(never)]
fn halve(number: u64) -> u64 {
    black_box(number) / 2
}

#[inline(never)]
fn triple(number: u64) -> u64 {
    black_box(number) * 3 + 1
}

/// The addresses that one lap calls.
fn lap() -> Vec<u64> {
    let stage = |number: u64| [halve as Stage, triple][number as usize % 2];
    let numbers = std::iter::successors(Some(START), |&number| Some(stage(number)(number)));
    let stages = numbers.take_while(|&number| number != 1).map(stage);
    let stages = std::iter::once(begin_lap as Stage).chain(stages);
    stages.map(|stage| stage as usize as u64).collect()
}

fn judge(trace: &[u8]) -> Result<String> {
    let mut path = Path {
        lap: lap(),
        ..Path::default()
    };
    let (graph, code) = (&mut BlockGraph::default(), &mut OwnCode::open()?);
    let outcome = Queue::default().stream(trace, graph, code, &mut path);
    let Outcome {
        decoded_bytes,
        instructions,
        ..
    } = outcome;
    let errors = TraceError::ALL.into_iter();
    let mut errors =
        errors.filter(|&cause| cause != TraceError::Overflow && outcome.errors(cause) > 0);
    if let Some(cause) = errors.next() {
        let (count, cause) = (outcome.errors(cause), cause.name());
        anyhow::bail!("the trace does not fit this program's code ({count} times {cause})");
    }
    ensure!(decoded_bytes > 0, "the hardware wrote no trace");
    let Path { right, wrong, .. } = path;
    ensure!(
        wrong == 0,
        "the decoded path is wrong: {wrong} calls are out of order"
    );
    ensure!(
        right >= path.lap.len(),
        "the decoded path is wrong: it has only {right} of the known calls"
    );
    Ok(format!(
        "{decoded_bytes} bytes of trace gave {instructions} instructions, and all {right} known calls in their order"
    ))
}

/// Compares the calls of a trace with the known ones.
#[derive(Default)]
struct Path {
    lap: Vec<u64>,
    /// The index of the call that is due, from the first start of a lap on.
    due: Option<usize>,
    right: usize,
    wrong: usize,
}

impl Sink for Path {
    const WANTS_STEPS: bool = true;

    fn step(&mut self, step: Step) {
        match (step.transfer, self.due) {
            (Transfer::Lost, _) => self.due = None,
            (Transfer::Call, Some(due)) if step.to == self.lap[due] => {
                self.right += 1;
                self.due = Some((due + 1) % self.lap.len());
            }
            (Transfer::Call, due) if self.lap.contains(&step.to) => {
                self.wrong += usize::from(due.is_some());
                self.due = (step.to == self.lap[0]).then_some(1);
            }
            _ => {}
        }
    }
}

/// The code of this process. The index of a mapping is its image.
struct OwnCode(Vec<(CodeMapping, Option<File>)>);

impl OwnCode {
    fn open() -> Result<Self> {
        let maps = std::fs::read("/proc/self/maps").context("reading /proc/self/maps")?;
        let opened = (0..).zip(mappings(&maps)).map(|(index, mmap)| {
            let mapping = CodeMapping {
                start: mmap.start,
                end: mmap.start + mmap.len,
                image: ImageId(index),
                offset: mmap.offset,
            };
            let path = Some(mmap.path).filter(|path| path.starts_with(b"/"));
            (
                mapping,
                path.and_then(|path| File::open(OsStr::from_bytes(path)).ok()),
            )
        });
        Ok(Self(opened.collect()))
    }
}

impl CodeMemory for OwnCode {
    fn mapping(&mut self, address: u64) -> Option<CodeMapping> {
        let mut mappings = self.0.iter().map(|(mapping, _)| *mapping);
        mappings.find(|mapping| (mapping.start..mapping.end).contains(&address))
    }

    fn read(&mut self, at: Location, into: &mut [u8]) -> usize {
        let file = self.0[at.image.0 as usize].1.as_ref();
        file.and_then(|file| file.read_at(into, at.offset).ok())
            .unwrap_or(0)
    }
}
