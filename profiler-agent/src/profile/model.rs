//! What was learned from a stretch of records. It refers to nothing outside itself.

use std::ops::AddAssign;
use std::sync::Arc;
use std::time::SystemTime;

use foldhash::fast::RandomState;

use super::{Operations, Timeline};
use crate::image::Module;
use crate::lbr::Stitch;
use crate::record::spe::Losses;
use crate::runtime;
use crate::trace::Outcome;
use crate::unwind::TRUNCATIONS;

type Set<T> = indexmap::IndexSet<T, RandomState>;
type Map<K, V> = indexmap::IndexMap<K, V, RandomState>;

/// Aggregated samples and trace. A `u32` field is an index into the set of that name.
#[derive(Clone, Debug, Default)]
pub struct Profile {
    /// The sampled events.
    pub measures: Set<Measure>,
    /// The threads.
    pub owners: Set<Owner>,
    /// The files of code.
    pub modules: Set<Module>,
    /// The functions.
    pub functions: Set<Function>,
    /// The sampled places in them.
    pub frames: Set<Frame>,
    /// The samples and the waits.
    pub stacks: Map<Stack, Weight>,
    /// What trace showed, by owner and function.
    pub traced: Map<(u32, u32), Traced>,
    /// The call stacks of the trace, where they were asked for. Both weights are instructions.
    pub traced_stacks: Map<Stack, Weight>,
    /// The nanoseconds that the decoded snapshots cover, by owner.
    pub traced_ns: Map<u32, u64>,
    /// The taken branches of the samples' branch stacks.
    pub branches: Map<Edge, Taken>,
    /// What SPE says of those of `stacks` that are its samples.
    pub operations: Map<Stack, Operations>,
    /// What happened when, where that was asked for.
    pub timeline: Timeline,
    /// Counts of records.
    pub totals: Totals,
}

/// A sampled event.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Measure {
    /// Its name.
    pub name: Arc<str>,
    /// Whether its period is in nanoseconds.
    pub counts_time: bool,
}

/// The threads of one process that share a name and a cgroup.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Owner {
    /// The process.
    pub pid: u32,
    /// The thread's name.
    pub comm: Arc<str>,
    /// Its service or container, or else the name of its process.
    pub workload: Arc<str>,
    /// The name of its process, or nothing.
    pub process: Arc<str>,
    /// The path of its cgroup.
    pub cgroup: Option<Arc<str>>,
    /// Its real user ID, where the source has it.
    pub uid: Option<u32>,
    /// What else is known of its cgroup, sorted by key.
    pub labels: Arc<[(Arc<str>, Arc<str>)]>,
}

/// A function.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Function {
    /// Its name.
    pub name: Arc<str>,
    /// Its file of code.
    pub module: u32,
    /// Its source file, if that was looked up.
    pub source: Option<Arc<str>>,
}

/// An instruction on a stack.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Frame {
    /// The function that holds it.
    pub function: u32,
    /// Its offset in the function's file. In a caller, it is within the call instruction.
    pub offset: u64,
    /// Its line in the function's source file, or 0.
    pub line: u32,
    /// Whether the function was inlined into that of the next frame, which has the same offset.
    pub is_inlined: bool,
}

/// What a thread was doing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum State {
    /// It had a CPU.
    #[default]
    Running,
    /// It waited for something to happen.
    Blocked,
    /// It waited for a CPU.
    Runnable,
    /// It waited because its cgroup had used up its CPU quota.
    Throttled,
}

impl State {
    /// Every state.
    pub const ALL: [Self; 4] = [
        Self::Running,
        Self::Blocked,
        Self::Runnable,
        Self::Throttled,
    ];

    /// Its label.
    pub fn name(self) -> &'static str {
        ["running", "blocked", "runnable", "throttled"][self as usize]
    }
}

/// What samples and waits are grouped by.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Stack {
    /// The event.
    pub measure: u32,
    /// The thread.
    pub owner: u32,
    /// The frames, leaf first. There is at least one.
    pub frames: Vec<u32>,
    /// Whether frames are missing at the root.
    pub truncated: bool,
    /// In any state but running, the leaf is a frame such as `[blocked: futex]`, the weight's
    /// `period` is nanoseconds, and its `samples` are waits.
    pub state: State,
}

/// How much a stack was sampled.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Weight {
    /// The number of samples.
    pub samples: u64,
    /// The sum of their periods.
    pub period: u64,
}

impl AddAssign for Weight {
    fn add_assign(&mut self, other: Self) {
        self.samples += other.samples;
        self.period = self.period.saturating_add(other.period);
    }
}

/// What a function did in the decoded trace.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traced {
    /// Calls to it, with tail calls and calls through the PLT.
    pub calls: u64,
    /// Its own instructions.
    pub instructions: u64,
}

impl AddAssign for Traced {
    fn add_assign(&mut self, other: Self) {
        self.calls += other.calls;
        self.instructions += other.instructions;
    }
}

/// What branches are grouped by.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Edge {
    /// The event whose samples had the branch.
    pub measure: u32,
    /// The thread.
    pub owner: u32,
    /// The frame of the branch instruction.
    pub from: u32,
    /// The frame of its target.
    pub to: u32,
}

/// How often a branch was in a branch stack.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Taken {
    /// All the times.
    pub count: u64,
    /// Those that the hardware marked as predicted.
    pub predicted: u64,
    /// Those that it marked as mispredicted.
    pub mispredicted: u64,
}

impl AddAssign for Taken {
    fn add_assign(&mut self, other: Self) {
        self.count += other.count;
        self.predicted += other.predicted;
        self.mispredicted += other.mispredicted;
    }
}

/// Counts of records.
#[derive(Clone, Copy, Debug, Default)]
pub struct Totals {
    /// Samples, of all events.
    pub samples: u64,
    /// Records that were lost.
    pub lost: u64,
    /// Samples whose user stack the agent unwound, wholly or in part.
    pub unwound_by_agent: u64,
    /// Samples whose stack was cut short, for each of [`TRUNCATIONS`].
    pub truncated: [u64; TRUNCATIONS.len()],
    /// Samples in an interpreter, for each of [`runtime::Outcome::ALL`].
    pub interpreted: [u64; runtime::Outcome::ALL.len()],
    /// The entries of all branch stacks.
    pub branch_entries: u64,
    /// Samples with an LBR call stack, for each of [`Stitch::ALL`].
    pub stitches: [u64; Stitch::ALL.len()],
    /// Samples that carried trace.
    pub aux_samples: u64,
    /// All bytes of trace.
    pub trace_bytes: u64,
    /// Bytes of trace that were left out because their thread is not known.
    pub unowned_trace_bytes: u64,
    /// What decoding found.
    pub trace: Outcome,
    /// What was left out of SPE's records, if there was SPE.
    pub spe_losses: Option<Losses>,
}

impl AddAssign for Totals {
    fn add_assign(&mut self, other: Self) {
        let add = |into: &mut [u64], from: &[u64]| {
            std::iter::zip(into, from).for_each(|(into, from)| *into += from)
        };
        add(&mut self.truncated, &other.truncated);
        add(&mut self.interpreted, &other.interpreted);
        add(&mut self.stitches, &other.stitches);
        self.samples += other.samples;
        self.lost += other.lost;
        self.unwound_by_agent += other.unwound_by_agent;
        self.branch_entries += other.branch_entries;
        self.aux_samples += other.aux_samples;
        self.trace_bytes += other.trace_bytes;
        self.unowned_trace_bytes += other.unowned_trace_bytes;
        self.trace += other.trace;
        if let Some(losses) = other.spe_losses {
            *self.spe_losses.get_or_insert_default() += losses;
        }
    }
}

/// What a running agent gathered in one tick.
#[derive(Clone, Debug)]
pub struct Slice {
    /// The samples and the waits.
    pub profile: Profile,
    /// When the tick began.
    pub start: SystemTime,
    /// When it ended.
    pub end: SystemTime,
    /// The slow calls that were caught, each as a profile with a timeline.
    pub captures: Vec<Profile>,
}

impl Profile {
    /// The functions of `stack`, leaf first.
    pub fn functions_of<'a>(
        &'a self,
        stack: &'a Stack,
    ) -> impl DoubleEndedIterator<Item = u32> + 'a {
        stack
            .frames
            .iter()
            .map(|&frame| self.frames[frame as usize].function)
    }

    /// A function and its file.
    pub fn function(&self, function: u32) -> (&Arc<str>, &Module) {
        let Function { name, module, .. } = &self.functions[function as usize];
        (name, &self.modules[*module as usize])
    }

    /// What a stack waits for: a system call such as `futex`, `page fault`, or `CPU`.
    pub fn reason(&self, stack: &Stack) -> &str {
        let leaf = self
            .function(self.frames[stack.frames[0] as usize].function)
            .0;
        match stack.state {
            State::Running => "",
            State::Blocked => leaf.trim_start_matches("[blocked: ").trim_end_matches(']'),
            State::Runnable => "CPU",
            State::Throttled => "CPU quota",
        }
    }

    /// The samples of each event.
    pub fn weights(&self) -> Vec<Weight> {
        let mut weights = vec![Weight::default(); self.measures.len()];
        self.stacks
            .iter()
            .for_each(|(stack, weight)| weights[stack.measure as usize] += *weight);
        weights
    }

    /// Drops the samples of all events but one. Outputs need that, since periods of different
    /// events cannot be added.
    pub fn keep_measure(&mut self, measure: u32) {
        self.stacks.retain(|stack, _| stack.measure == measure);
        self.operations.retain(|stack, _| stack.measure == measure);
        self.branches.retain(|edge, _| edge.measure == measure);
        self.timeline.keep_measures(&[measure as usize], measure);
    }

    /// The event of the samples.
    pub fn measure(&self) -> Option<&Measure> {
        self.stacks
            .first()
            .map(|(stack, _)| &self.measures[stack.measure as usize])
    }
}
