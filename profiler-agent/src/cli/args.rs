//! The flags that several commands share.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use clap::Args;

use crate::capture::{Lbr, SampledEvent, Sampling, Scope, TraceMode, TraceWindows, Unwinding};
use crate::labels::{Selector, Terms};
use crate::probe::Rule;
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
                settings: None,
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
    /// What to sample: one of perf's generic events, a raw code such as r01c2, or spe [default: cpu-clock, or cycles with --lbr]
    #[arg(long, short, value_name = "NAME")]
    event: Option<SampledEvent>,
    /// Where user stacks are unwound
    #[arg(long, value_name = "WHERE", default_value = "auto")]
    unwind: Unwinding,
    /// When to take a snapshot of hardware trace with each sample
    #[arg(long, value_name = "WHEN", default_value = "auto")]
    trace: TraceMode,
    /// The trace in each snapshot, up to 60K [default: 8K, or 48K with --when]
    #[arg(long, value_name = "BYTES", value_parser = bytes)]
    aux_sample_size: Option<u64>,
    /// Take the CPU's last branch records with each sample, in place of hardware trace
    #[arg(long, value_name = "MODE")]
    lbr: Option<Lbr>,
    /// Add the time that threads wait, blocked or for a CPU
    #[arg(long)]
    off_cpu: bool,
    /// Catch slow calls: 'handle_request > 2ms', 'syscall:fsync > 10ms' or 'begin..end > 1s'
    #[arg(long, value_name = "RULE")]
    when: Vec<Rule>,
    /// Disarm a trigger whose probes cost more than this share of one CPU [default: 5 for run, 50 for snapshot]
    #[arg(long, value_name = "PERCENT", value_parser = clap::value_parser!(u32).range(1..))]
    probe_budget: Option<u32>,
}

impl SamplingArgs {
    pub fn sampling(&self, windows: Option<TraceWindows>) -> Sampling {
        let implied = self.lbr.map(|_| SampledEvent::cycles());
        let (is_attended, has_triggers) = (windows.is_none(), !self.when.is_empty());
        Sampling {
            event: self.event.clone().or(implied).unwrap_or_default(),
            unwinding: self.unwind,
            frequency: self.frequency,
            trace: self.trace,
            // A slow call can come at any time.
            windows: windows.filter(|_| !has_triggers),
            aux_sample_size: self.aux_sample_size.unwrap_or(if has_triggers {
                48 << 10
            } else {
                8 << 10
            }),
            off_cpu: self.off_cpu,
            triggers: self.when.clone(),
            probe_budget: self
                .probe_budget
                .unwrap_or(if is_attended { 50 } else { 5 }),
            capture_rate: 1,
            is_attended,
            lbr: self.lbr,
        }
    }
}
