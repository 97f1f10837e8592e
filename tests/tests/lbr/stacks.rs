//! The stack of each sample of a file, as the agent and as perf have it, and how true they are.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use profiler_agent::image::{Images, Kernel, Source};
use profiler_agent::perf_data::PerfData;
use profiler_agent::profile::{Builder, Listeners, SampleListener, Sampled};
use profiler_agent::record::Record;
use profiler_agent::unwind::{End, Store};
use tests::rig::output;

/// A sample's stack.
pub struct Stack {
    /// The address of each call instruction, innermost first.
    pub calls: Vec<u64>,
    /// How many entries the hardware held.
    pub entries: usize,
    /// Whether it is shown as reaching the root. perf does not say.
    pub claims_root: Option<bool>,
}

#[derive(Default)]
struct Collector(Vec<Stack>);

impl SampleListener for Collector {
    fn sample(&mut self, sampled: &Sampled<'_>, _: &mut Images, _: &Kernel) {
        let callers = sampled.user.frames.iter().skip(1);
        self.0.push(Stack {
            calls: callers.map(|&(address, _)| address).collect(),
            entries: sampled.sample.branch_stack.entries.len(),
            claims_root: Some(sampled.user.end == End::Root),
        });
    }
}

/// `feed` gives each record to the builder.
pub fn of_agent(file: &Path, feed: impl Fn(&mut Builder<'_>, Record<'_>)) -> Result<Vec<Stack>> {
    let mut stacks = Collector::default();
    let source = Source::Recording {
        symfs: None,
        kcore: None,
        build_ids: Default::default(),
    };
    let listeners = Listeners {
        samples: Some(&mut stacks),
        ..Listeners::default()
    };
    let mut builder = Builder::new(source, Store::new(None)?, listeners);
    PerfData::open(std::fs::File::open(file)?)?.read(|record| feed(&mut builder, record))?;
    drop(builder);
    Ok(stacks.0)
}

/// Runs `perf script --stitch-lbr`. It prints offsets in files, which `address` turns back.
pub fn of_perf(file: &Path, address: impl Fn(&str, u64) -> Option<u64>) -> Result<Vec<Stack>> {
    let mut perf = Command::new("perf");
    perf.args([
        "script",
        "--force",
        "--stitch-lbr",
        "--max-stack=2000",
        "--no-inline",
    ]);
    perf.args(["-F", "tid,ip,dso", "-i"]).arg(file);
    let text = output(perf.env("PERF_CONFIG", "/dev/null"))?;
    let frame = |line: &str| {
        let (offset, path) = line.trim().split_once(" (")?;
        address(
            path.strip_suffix(')')?,
            u64::from_str_radix(offset, 16).ok()?,
        )
    };
    let stack = |sample: &str| {
        // The first frame is the leaf, or the target of the newest call.
        let calls = sample.lines().skip(2);
        let calls = calls.map(|line| frame(line).with_context(|| format!("perf said `{line}`")));
        Ok(Stack {
            calls: calls.collect::<Result<_>>()?,
            entries: 0,
            claims_root: None,
        })
    };
    text.split_terminator("\n\n").map(stack).collect()
}

/// Counts of samples.
#[derive(Clone, Copy, Debug, Default)]
pub struct Score {
    /// Every call is there and right.
    pub whole: usize,
    /// Those of them with 100 calls or more.
    pub deep: usize,
    /// It has a call that is not at that place in the true stack, or a false claim to be whole.
    pub wrong: usize,
}

impl Score {
    /// Adds `found`, judged against `truth`, whose stacks begin with the leaf.
    pub fn add(&mut self, found: &[Stack], truth: &[Vec<u64>]) {
        assert_eq!(found.len(), truth.len());
        for (found, truth) in found.iter().zip(truth) {
            let is_whole = found.calls == truth[1..];
            let is_false_claim = found.claims_root == Some(true) && !is_whole;
            let is_recovered = is_whole && found.claims_root != Some(false);
            self.whole += usize::from(is_recovered);
            self.deep += usize::from(is_recovered && found.calls.len() >= 100);
            self.wrong += usize::from(!truth[1..].starts_with(&found.calls) || is_false_claim);
        }
    }
}

impl std::fmt::Display for Score {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(out, "{} | {} | {}", self.whole, self.deep, self.wrong)
    }
}
