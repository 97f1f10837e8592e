//! Simulates a 32-entry LBR, and writes what `perf record --call-graph lbr` or `-b` would have.
//!
//! In call-stack mode a call goes into the next slot of a ring, and a return clears the newest slot
//! (Intel SDM, volume 3, "LBR Stack Enhancement"). Linux reads from the newest slot down to the first
//! clear one (`intel_pmu_lbr_read_64`).

use std::collections::{HashMap, VecDeque};

use anyhow::{Result, ensure};

use super::perf_data::{Origin, Scope, Writer, string};
use super::{Branch, Exit, Log};

/// The number of entries.
pub const DEPTH: usize = 32;

const PID: u32 = 4000;
/// CALLCHAIN and BRANCH_STACK.
const SAMPLE_TYPE: u64 = 1 << 5 | 1 << 11;
/// USER, CALL_STACK, NO_FLAGS, NO_CYCLES and HW_INDEX.
const BRANCH_SAMPLE_TYPE: u64 = 1 | 1 << 11 | 1 << 14 | 1 << 15 | 1 << 17;
/// USER and ANY.
const ANY_BRANCH: u64 = 1 | 1 << 3;
const CONTEXT_USER: u64 = -512i64 as u64;
const FEATURE_CPU_PMU_CAPS: u64 = 28;

/// What to simulate.
#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// Architectural LBR, whose index is always 0.
    pub is_architectural: bool,
    /// The mean number of instructions between samples. Each gap is within a quarter of it.
    pub period: u64,
    /// Record the whole CPU, and wipe the entries at a context switch after every so many samples.
    pub wipe_every: Option<usize>,
    /// Seeds the gaps.
    pub seed: u64,
}

/// A perf.data file, and the truth about it.
pub struct Recording {
    /// The file.
    pub file: Vec<u8>,
    /// The stack of each sample: the running instruction, then each call instruction.
    pub stacks: Vec<Vec<u64>>,
}

#[derive(Default)]
struct Ring {
    slots: [Option<Branch>; DEPTH],
    top: usize,
}

impl Ring {
    fn call(&mut self, call: Branch) {
        self.top = (self.top + 1) % DEPTH;
        self.slots[self.top] = Some(call);
    }

    fn ret(&mut self) {
        self.slots[self.top] = None;
        self.top = (self.top + DEPTH - 1) % DEPTH;
    }

    /// A callchain, then the branch stack.
    fn fields(&self, ip: u64, is_architectural: bool) -> Vec<u64> {
        let calls = (0..DEPTH).map_while(|age| self.slots[(self.top + DEPTH - age) % DEPTH]);
        let index = if is_architectural { 0 } else { self.top };
        let count = calls.clone().count();
        let head = [2, CONTEXT_USER, ip, count as u64, index as u64];
        let entries = calls.flat_map(|(from, to)| [from, to, 0]);
        head.into_iter().chain(entries).collect()
    }
}

/// Samples `log`, which must start with its program. It fails if a return does not match its call,
/// as after a `longjmp`, because the true stack is then unknown.
pub fn record(log: &Log, options: Options) -> Result<Recording> {
    let scope = options
        .wipe_every
        .map_or(Scope::Thread(PID), |_| Scope::Cpus);
    let mut writer = Writer::of_branch_stacks(scope, SAMPLE_TYPE, BRANCH_SAMPLE_TYPE);
    writer.features.push((FEATURE_CPU_PMU_CAPS, capabilities()));
    writer.exec(at(0), log);

    let mut random = fastrand::Rng::with_seed(options.seed);
    let mut gap = || random.u64(options.period * 3 / 4..=options.period * 5 / 4);
    let (mut ring, mut stacks) = (Ring::default(), Vec::new());
    // Each call instruction that has not returned, and its return address.
    let mut calls: Vec<(u64, u64)> = Vec::new();
    let (mut executed, mut due) = (0, gap());
    for (block, next) in log.steps() {
        while let Some(&ip) = block.addresses.get((due - executed) as usize) {
            let tsc = due * 1000;
            writer.branch_sample(at(tsc), ip, &ring.fields(ip, options.is_architectural));
            let callers = calls.iter().rev().map(|&(from, _)| from);
            stacks.push([ip].into_iter().chain(callers).collect());
            if options
                .wipe_every
                .is_some_and(|every| stacks.len() % every == 0)
            {
                writer.switch_cpu_wide(at(tsc + 200), 0);
                let idle = Origin {
                    pid: 0,
                    ..at(tsc + 400)
                };
                writer.switch_cpu_wide(idle, PID);
                ring.slots = Default::default();
            }
            due += gap().max(1);
        }
        executed += block.addresses.len() as u64;
        match block.exit {
            // The hardware leaves out a call to the next instruction, and so does the truth.
            Exit::Call(_) | Exit::IndirectCall if next != block.end => {
                ring.call((block.last(), next));
                calls.push((block.last(), block.end));
            }
            Exit::Return => {
                ring.ret();
                let is_matched = calls.pop().is_some_and(|(_, back)| back == next);
                ensure!(is_matched, "the return at {:#x} has no call", block.last());
            }
            _ => {}
        }
    }
    let file = writer.finish();
    Ok(Recording { file, stacks })
}

/// Samples the last taken branches of `log` after every `period` blocks. A branch is predicted to
/// go where it last went.
pub fn record_branches(log: &Log, period: usize) -> Vec<u8> {
    let mut writer = Writer::of_branch_stacks(Scope::Thread(PID), SAMPLE_TYPE, ANY_BRANCH);
    writer.exec(at(0), log);
    let (mut entries, mut last_targets) = (VecDeque::new(), HashMap::new());
    for (number, (block, next)) in log.steps().enumerate() {
        let is_predicted = last_targets.insert(block.last(), next) == Some(next);
        if block.taken(next) {
            entries.push_front([block.last(), next, 1 << u64::from(is_predicted)]);
            entries.truncate(DEPTH);
        }
        if (number + 1) % period == 0 {
            let mut fields = vec![2, CONTEXT_USER, next, entries.len() as u64];
            fields.extend(entries.iter().flatten());
            writer.branch_sample(at(number as u64 * 1000), next, &fields);
        }
    }
    writer.finish()
}

fn at(tsc: u64) -> Origin {
    Origin {
        pid: PID,
        cpu: 0,
        tsc,
    }
}

/// perf stitches only if the file gives the depth.
fn capabilities() -> Vec<u8> {
    let mut section = 1u32.to_le_bytes().to_vec();
    for text in ["branches", &DEPTH.to_string()] {
        let text = string(text.as_bytes());
        section.extend((text.len() as u32).to_le_bytes());
        section.extend(text);
    }
    section
}
