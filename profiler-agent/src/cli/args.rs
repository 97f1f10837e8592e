//! The flags that several commands share.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use clap::Args;

use crate::capture::{Lbr, SampledEvent, Sampling, Scope, TraceMode, TraceWindows, Unwinding};
use crate::labels::{Selector, Terms};
use crate::units::bytes;
pub use crate::units::duration;

#[derive(Args)]
#[command(
    next_help_heading = "Scope (the whole machine by default; repeats are alternatives, different flags must all match)"
)]
pub struct ScopeArgs {
    /// A process, with its threads and children
    #[arg(long, short, value_name = "N", value_delimiter = ',')]
    pid: Vec<u32>,
    /// A cgroup and those below it: its folder, or its path in the v2 hierarchy
    #[arg(long, value_name = "PATH")]
    cgroup: Vec<PathBuf>,
    /// Processes or threads with this name
    #[arg(long, value_name = "NAME")]
    comm: Vec<OsString>,
    /// Processes with this real user ID
    #[arg(long, value_name = "N", value_delimiter = ',')]
    uid: Vec<u32>,
    /// Pods and services with this label, such as namespace=shop; * is any text, and a comma means "and"
    #[arg(long, value_name = "K=V")]
    label: Vec<Terms>,
    /// Leave out those with this label, and new pods until they are identified
    #[arg(long, value_name = "K=V")]
    exclude: Vec<Terms>,
}

impl ScopeArgs {
    pub fn scope(self, command: bool) -> Scope {
        let comms = self.comm.into_iter().map(OsString::into_vec).collect();
        Scope {
            pids: self.pid,
            command,
            cgroups: self.cgroup,
            comms,
            uids: self.uid,
            labels: Selector {
                include: self.label,
                exclude: self.exclude,
            },
        }
    }
}

#[derive(Args)]
#[command(next_help_heading = "Sampling")]
pub struct SamplingArgs {
    /// Samples per second of CPU time
    #[arg(long, short = 'F', value_name = "HZ", default_value_t = 97)]
    frequency: u32,
    /// What to sample: one of perf's generic events, or a raw code such as r01c2 [default: cpu-clock, or cycles with --lbr]
    #[arg(long, short, value_name = "NAME")]
    event: Option<SampledEvent>,
    /// Where user stacks are unwound
    #[arg(long, value_name = "WHERE", default_value = "auto")]
    unwind: Unwinding,
    /// When to take a snapshot of hardware trace with each sample
    #[arg(long, value_name = "WHEN", default_value = "auto")]
    trace: TraceMode,
    /// The trace in each snapshot, up to 60K
    #[arg(long, value_name = "BYTES", default_value = "8K", value_parser = bytes)]
    aux_sample_size: u64,
    /// Take the CPU's last branch records with each sample, in place of hardware trace
    #[arg(long, value_name = "MODE")]
    lbr: Option<Lbr>,
}

impl SamplingArgs {
    pub fn sampling(&self, windows: Option<TraceWindows>) -> Sampling {
        let implied = self.lbr.map(|_| SampledEvent::cycles());
        Sampling {
            event: self.event.clone().or(implied).unwrap_or_default(),
            unwinding: self.unwind,
            frequency: self.frequency,
            trace: self.trace,
            windows,
            aux_sample_size: self.aux_sample_size,
            lbr: self.lbr,
        }
    }
}
