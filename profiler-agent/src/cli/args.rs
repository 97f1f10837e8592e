//! The flags that several commands share.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;

use crate::capture::{Lbr, SampledEvent, Sampling, Scope, TraceMode, TraceWindows, Unwinding};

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

/// A duration with units, or a number of seconds.
pub fn duration(text: &str) -> Result<Duration, String> {
    let seconds = text
        .trim()
        .parse()
        .ok()
        .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let duration = seconds.or_else(|| humantime::parse_duration(text).ok());
    let duration = duration.ok_or("expected a duration such as 500ms, 10s or 2m")?;
    if duration.is_zero() {
        Err("it must be longer than zero".to_owned())
    } else {
        Ok(duration)
    }
}

/// A number of bytes, or of KiB or MiB as perf takes them.
fn bytes(text: &str) -> Result<u64, String> {
    let text = text.trim().to_ascii_lowercase();
    let (digits, unit) = text.split_at(
        text.find(|digit: char| !digit.is_ascii_digit())
            .unwrap_or(text.len()),
    );
    let unit: Option<u64> = match unit.trim_start() {
        "" | "b" => Some(1),
        "k" | "kb" | "kib" => Some(1 << 10),
        "m" | "mb" | "mib" => Some(1 << 20),
        _ => None,
    };
    let size = unit.and_then(|unit| unit.checked_mul(digits.parse().ok()?));
    size.ok_or_else(|| "expected a size such as 8192 or 8K".to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn takes_values_as_people_type_them() {
        assert_eq!(
            ["8192", "8k", "8 KiB"].map(bytes),
            [Ok(8192), Ok(8192), Ok(8192)]
        );
        assert!(
            ["", "k", "-1", "8x", "99999999999999999M"]
                .into_iter()
                .all(|text| bytes(text).is_err())
        );
        assert!(
            ["90", "1m30s", "1.5m", "90.0"]
                .into_iter()
                .all(|text| duration(text) == Ok(Duration::from_secs(90)))
        );
        assert!(
            ["0", "-1", "soon", "inf"]
                .into_iter()
                .all(|text| duration(text).is_err())
        );
    }
}
