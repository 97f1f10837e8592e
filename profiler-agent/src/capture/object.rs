//! Gets the eBPF object past the kernel's verifier.

use anyhow::{Context, Result, anyhow};
use aya::Ebpf;
use aya::programs::{PerfEvent, ProgramError, RawTracePoint, UProbe};
use profiler_ebpf::lineage::MAX_TASKS;
use profiler_ebpf::trigger::{MAX_CALLS, MAX_TRIGGERS};
use profiler_ebpf::unwind::tables;
use profiler_ebpf::verdict;
use profiler_ebpf::wait::MAX_THREADS;

use super::timing::Needs;
use crate::sys::ebpf_loader;

/// The programs that follow the life of tasks, with their tracepoints. Removal is attached before
/// insertion. The first two also end the generations of the unwind tables.
pub const TASK_PROGRAMS: [(&str, &str); 4] = [
    ("on_exit", "sched_process_exit"),
    ("on_exec", "sched_process_exec"),
    ("on_free", "sched_process_free"),
    ("on_new_task", "task_newtask"),
];

/// What decides which programs are loaded, and the sizes of their maps.
#[derive(Clone, Copy, Debug)]
pub struct Plan {
    pub cpus: u32,
    /// The running threads of a scope that passes something on to new tasks.
    pub seeds: Option<u32>,
    pub unwinds: bool,
    pub by_label: bool,
    pub timing: Needs,
}

impl Plan {
    /// The name of the form of a program that suits where stacks are unwound.
    pub fn form(&self, name: &str) -> String {
        name.to_owned() + if self.unwinds { "" } else { "_copy" }
    }

    /// The programs that time calls and waits, with their tracepoints.
    pub fn timing_programs(&self) -> impl Iterator<Item = (String, &'static str)> + use<> {
        let plan = *self;
        self.timing
            .tracepoints()
            .map(move |(name, event, takes_stacks)| {
                (
                    if takes_stacks {
                        plan.form(name)
                    } else {
                        name.to_owned()
                    },
                    event,
                )
            })
    }

    pub fn task_programs(&self) -> &'static [(&'static str, &'static str)] {
        match self.seeds {
            Some(_) => &TASK_PROGRAMS,
            None => &TASK_PROGRAMS[..if self.unwinds { 2 } else { 0 }],
        }
    }

    pub fn load(&self) -> Result<Ebpf> {
        let object = profiler_ebpf::objects::sampler()
            .context("sampling is not supported on this architecture")?;
        // Room for a few whole stacks, and more on a machine where many CPUs can miss at once.
        // Probed calls and waits take their first stacks far faster than samples do.
        let least = if self.timing.waits() {
            8 << 20
        } else {
            2 << 20
        };
        let stack_bytes = (self.cpus.next_power_of_two() << 17).clamp(least, 8 << 20);
        let (has_triggers, has_waits) = (self.timing.triggers(), self.timing.waits());
        let only_if = |is_needed: bool, entries: u32| if is_needed { entries } else { 1 };
        // Each CPU keeps up to 128 free entries of such a table to itself.
        let calls = only_if(has_triggers, MAX_CALLS + 128 * self.cpus);
        let mut ebpf = ebpf_loader()
            .btf(None)
            .map_max_entries("CPUS", self.cpus)
            .map_max_entries("SEEDS", self.seeds.map_or(1, |threads| 2 * threads + 256))
            .map_max_entries("TASKS", self.seeds.map_or(1, |_| MAX_TASKS))
            .map_max_entries("TABLES", if self.unwinds { tables::WORDS } else { 1 })
            .map_max_entries("STACKS", if self.unwinds { stack_bytes } else { 1 })
            .map_max_entries("VERDICTS", if self.by_label { verdict::WORDS } else { 1 })
            .map_max_entries("SCRATCH", only_if(has_waits, 3))
            .map_max_entries("WAITS", only_if(has_waits, MAX_THREADS))
            .map_max_entries("CALLS", calls)
            .map_max_entries("STRANDS", calls)
            .map_max_entries(
                "TALLIES",
                only_if(has_triggers, self.cpus * MAX_TRIGGERS as u32),
            )
            .load(object)
            .context("loading the eBPF object")?;
        for name in ["on_sample"]
            .into_iter()
            .chain(has_triggers.then_some("on_fast_sample"))
        {
            let sampler: &mut PerfEvent = program(&mut ebpf, &self.form(name))?.try_into()?;
            sampler.load().map_err(refusal(name))?;
        }
        if self.timing.probes {
            let probe: &mut UProbe = program(&mut ebpf, &self.form("on_probe"))?.try_into()?;
            probe.load().map_err(refusal("on_probe"))?;
        }
        let mut names: Vec<_> = self.timing_programs().map(|(name, _)| name).collect();
        names.dedup();
        names.extend(
            self.task_programs()
                .iter()
                .map(|(name, _)| name.to_string()),
        );
        for name in names.iter().map(String::as_str).chain(["on_switch"]) {
            tracepoint(&mut ebpf, name)?.load().map_err(refusal(name))?;
        }
        Ok(ebpf)
    }
}

pub fn tracepoint<'a>(ebpf: &'a mut Ebpf, name: &str) -> Result<&'a mut RawTracePoint> {
    Ok(program(ebpf, name)?.try_into()?)
}

fn program<'a>(ebpf: &'a mut Ebpf, name: &str) -> Result<&'a mut aya::programs::Program> {
    ebpf.program_mut(name)
        .with_context(|| format!("the eBPF object has no program {name}"))
}

/// A verifier's log has thousands of lines, with kernel addresses. Its verdict is near the end.
fn refusal(name: &str) -> impl Fn(ProgramError) -> anyhow::Error {
    move |error| {
        let cause = match error {
            ProgramError::LoadError {
                io_error,
                verifier_log,
            } => {
                let log = verifier_log.to_string();
                log::debug!("{log}");
                let is_statistic = |line: &str| {
                    ["processed ", "verification time", "stack depth"]
                        .iter()
                        .any(|start| line.starts_with(start))
                };
                log.lines()
                    .rfind(|line| !is_statistic(line))
                    .map_or(anyhow!(io_error), |verdict| anyhow!("{verdict}"))
            }
            error => error.into(),
        };
        cause.context(format!("this kernel refused the eBPF program {name}"))
    }
}
