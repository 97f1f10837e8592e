//! Gets the eBPF object past the kernel's verifier.

use anyhow::{Context, Result, anyhow};
use aya::programs::{PerfEvent, ProgramError, RawTracePoint};
use aya::{Ebpf, EbpfLoader};
use profiler_ebpf::lineage::MAX_TASKS;
use profiler_ebpf::unwind::tables;
use profiler_ebpf::verdict;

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
}

impl Plan {
    pub fn sampler(&self) -> &'static str {
        if self.unwinds {
            "on_sample"
        } else {
            "on_sample_copy"
        }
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
        let stack_bytes = (self.cpus.next_power_of_two() << 17).clamp(2 << 20, 8 << 20);
        let mut ebpf = EbpfLoader::new()
            .btf(None)
            .map_max_entries("CPUS", self.cpus)
            .map_max_entries("SEEDS", self.seeds.map_or(1, |threads| 2 * threads + 256))
            .map_max_entries("TASKS", self.seeds.map_or(1, |_| MAX_TASKS))
            .map_max_entries("TABLES", if self.unwinds { tables::WORDS } else { 1 })
            .map_max_entries("STACKS", if self.unwinds { stack_bytes } else { 1 })
            .map_max_entries("VERDICTS", if self.by_label { verdict::WORDS } else { 1 })
            .load(object)
            .context("loading the eBPF object")?;
        let sampler: &mut PerfEvent = program(&mut ebpf, self.sampler())?.try_into()?;
        sampler.load().map_err(refusal(self.sampler()))?;
        for name in self
            .task_programs()
            .iter()
            .map(|(name, _)| *name)
            .chain(["on_switch"])
        {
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
