//! Live capture: the eBPF programs, the perf events of every CPU, and the thread that drains them.

mod arming;
mod branches;
pub mod btf;
mod counts;
mod event;
mod format;
mod handover;
mod kernel_support;
mod lineage;
mod object;
mod privileges;
mod program;
mod pt_timing;
mod reader;
mod rings;
mod scope;
mod settings;
mod spe;
mod stream;
mod timing;
mod trace_control;
mod trace_copies;
mod trace_group;
mod trace_pmu;
mod tracer;
mod verdicts;

use std::process::{Child, Command};
use std::time::Duration;

use anyhow::{Context, Result};

pub use branches::Lbr;
pub use counts::Counts;
pub use event::SampledEvent;
pub use kernel_support::check_kernel_unwinding;
pub use lineage::{can_list_children, in_initial_namespace, named_processes};
pub use privileges::check_privileges;
pub use pt_timing::PtTiming;
pub use reader::Stopper;
pub use scope::Scope;
pub use settings::{Sampling, TraceMode, TraceWindows, Unwinding};
pub use spe::describe_spe;
pub use stream::{Status, Stream};
pub use timing::TriggerStatus;
pub use trace_control::{Control, TraceLoan};
pub use trace_pmu::TracePmu;

use arming::Arming;
use privileges::Limits;
use program::Program;
use rings::Rings;
use tracer::Tracer;

/// A capture that is loaded and sampling. Everything that it holds in the kernel is held by a
/// descriptor, so nothing outlives the process.
pub struct Capture {
    // Fields drop in this order: a trace group writes to the rings and is known to the program.
    tracer: Tracer,
    rings: Rings,
    program: Program,
    limits: Limits,
    /// It goes to the stream, whose records it needs.
    arming: Option<Arming>,
}

impl Capture {
    /// Finds the mistakes that show without privileges.
    pub fn check(scope: &Scope, sampling: &Sampling) -> Result<()> {
        sampling.check()?;
        scope.check()
    }

    /// Starts sampling `scope`.
    pub fn open(scope: &Scope, sampling: &Sampling) -> Result<Self> {
        Self::check(scope, sampling)?;
        let sampling = &sampling.in_effect();
        check_privileges()?;
        let limits = Limits::raise();
        let mut tracer = Tracer::new(sampling)?;
        let mut program = Program::load(scope, sampling)?;
        let rings = Rings::open(&mut program, sampling, tracer.snapshot_size())?;
        tracer.start(&mut program, &rings)?;
        rings.enable()?;
        program.start_timing()?;
        let arm = |timing| {
            let probe = timing::Needs::of(sampling)
                .probes
                .then(|| program.fd("on_probe"));
            let probe = probe
                .transpose()?
                .map(|fd| fd.try_clone_to_owned())
                .transpose()?;
            Arming::start(
                scope,
                sampling,
                timing,
                probe,
                rings.fast_clocks(&program, sampling)?,
            )
        };
        let timing = program
            .timing
            .clone()
            .filter(|_| !sampling.triggers.is_empty());
        Ok(Self {
            arming: timing.map(arm).transpose()?,
            tracer,
            rings,
            program,
            limits,
        })
    }

    /// Whether trace snapshots may come.
    pub fn may_trace(&self) -> bool {
        self.tracer.snapshot_size().is_some()
    }

    /// A handle for other threads, which works once the capture streams.
    pub fn control(&self) -> Control {
        self.tracer.control()
    }

    /// Why the agent unwinds every stack, where it was not asked to.
    pub fn fallback_reason(&self) -> Option<&anyhow::Error> {
        self.program.fallback_reason.as_ref()
    }

    /// The memory of the unwind tables that eBPF reads, if it unwinds.
    pub fn tables(&self) -> Result<Option<crate::sys::SharedMemory>> {
        self.program.tables()
    }

    /// Starts `command`, which is in the scope from its exec on. [`Scope::command`] must be set.
    pub fn launch(&mut self, command: &mut Command) -> Result<Child> {
        let name = command.get_program().to_owned();
        let prepare = self
            .arming
            .as_ref()
            .and_then(|arming| Some(arming.preparer(find_program(&name)?)));
        let spawn = || match prepare {
            Some(prepare) => crate::sys::spawn_held(command, prepare),
            None => command.spawn(),
        };
        let child = self.program.as_launcher(|| self.limits.restored(spawn))?;
        child.with_context(|| format!("cannot run {}", name.display()))
    }

    /// Moves the capture to a thread of its own, which sends what it has at least once per `tick`.
    pub fn stream(self, tick: Duration) -> Result<(Stream, Stopper)> {
        reader::spawn(self, tick)
    }
}

/// The file that `execvp` will run.
fn find_program(name: &std::ffi::OsStr) -> Option<std::path::PathBuf> {
    if name.as_encoded_bytes().contains(&b'/') {
        return Some(name.into());
    }
    let path = std::env::var_os("PATH")?;
    std::env::split_paths(&path)
        .map(|folder| folder.join(name))
        .find(|file| file.is_file())
}
