//! `doctor`: what this machine can do. Each answer comes from trying it, on this process alone.

use std::io::Write;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use rustix::thread::{CapabilitySet, capabilities};

use super::check::Check;
use crate::capture::{
    Capture, Lbr, SampledEvent, Sampling, Scope, TraceMode, TracePmu, Unwinding, can_list_children,
    check_privileges, describe_spe,
};
use crate::cgroup::Hierarchy;
use crate::image::{Kernel, Source};

/// Exits with a failure only if sampling does not work.
pub fn execute() -> Result<ExitCode> {
    let checks = [
        sampling(),
        kernel_unwinding(),
        kernel_names(),
        other_users(),
        children(),
        cgroups(),
        hardware_trace(),
        branch_records(),
        statistical_profiling(),
    ];
    let (mut out, system) = (std::io::stdout().lock(), rustix::system::uname());
    let (release, machine) = (
        system.release().to_string_lossy(),
        system.machine().to_string_lossy(),
    );
    writeln!(
        out,
        "profiler-agent {} on Linux {release}, {machine}\n",
        env!("CARGO_PKG_VERSION")
    )?;
    checks.iter().try_for_each(|check| write!(out, "{check}"))?;
    Ok(if checks[0].finding.is_ok() {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}

fn try_capture(trace: TraceMode, unwinding: Unwinding) -> Result<()> {
    try_sampling(Sampling {
        trace,
        unwinding,
        ..Sampling::default()
    })
}

fn try_sampling(sampling: Sampling) -> Result<()> {
    // A scope that waits for a command, which never comes.
    let scope = Scope {
        command: true,
        ..Scope::default()
    };
    Capture::open(
        &scope,
        &Sampling {
            frequency: 1,
            ..sampling
        },
    )
    .map(drop)
}

fn sampling() -> Check {
    Check {
        name: "sampling",
        finding: try_capture(TraceMode::Off, Unwinding::Auto)
            .map(|()| "the eBPF programs load and attach to cpu-clock on every CPU".into()),
        remedy: match check_privileges() {
            Ok(()) => {
                "It needs Linux 5.10 or later, and a sandbox that allows bpf() and perf_event_open()."
            }
            Err(_) => "Run as root. `decode` works without privileges.",
        },
    }
}

fn kernel_unwinding() -> Check {
    Check {
        name: "fast unwinding",
        finding: try_capture(TraceMode::Off, Unwinding::Kernel)
            .map(|()| "eBPF unwinds user stacks".into()),
        remedy: "It takes Linux 5.17 or later, with BTF. Until then the agent unwinds a copy of each stack.",
    }
}

fn kernel_names() -> Check {
    let has_names = Kernel::new(&Source::Live).has_names();
    Check {
        name: "kernel names",
        finding: has_names
            .then(|| "/proc/kallsyms has addresses".into())
            .context("/proc/kallsyms hides its addresses"),
        remedy: "Run as root or with CAP_SYSLOG, with kernel.kptr_restrict below 2.",
    }
}

fn other_users() -> Check {
    let finding = || {
        let needed = CapabilitySet::SYS_PTRACE | CapabilitySet::DAC_READ_SEARCH;
        ensure!(
            capabilities(None)?.effective.contains(needed),
            "the mappings and files of other users' processes cannot be read"
        );
        Ok("the functions of every user's processes can be named".into())
    };
    Check {
        name: "user names",
        finding: finding(),
        remedy: "Run as root, or with CAP_SYS_PTRACE and CAP_DAC_READ_SEARCH.",
    }
}

fn children() -> Check {
    Check {
        name: "children",
        finding: can_list_children()
            .then(|| "--pid covers children that are already running".into())
            .context("--pid covers only children that start later"),
        remedy: "Use a kernel with CONFIG_PROC_CHILDREN, or --cgroup.",
    }
}

fn cgroups() -> Check {
    Check {
        name: "cgroups",
        finding: Hierarchy::find()
            .map(|found| format!("v2 is mounted at {}", found.mount().display()))
            .context("v2 is not mounted"),
        remedy: "Mount cgroup2 at /sys/fs/cgroup for --cgroup and for the names of services and containers.",
    }
}

fn hardware_trace() -> Check {
    let opens = |text: &str| try_capture(TraceMode::On, Unwinding::Auto).map(|()| text.into());
    let (finding, remedy) = match TracePmu::find() {
        Err(error) => (
            Err(error),
            "It takes an Intel CPU from Broadwell on or an Arm one with CoreSight, and in a VM a host that passes it through. Sampling works without it.",
        ),
        Ok(pmu) if pmu.is_coresight() => (
            opens("CoreSight is free, and a buffer opens on every CPU that has a trace unit"),
            "It needs sampling to work, a sink (coresight_trbe or coresight_tmc), and no other user of CoreSight, such as perf.",
        ),
        Ok(_) => (
            opens("Intel PT is free, and AUX sampling opens on every CPU"),
            "It needs sampling to work, a stable TSC, and no other user of Intel PT, such as perf or another agent.",
        ),
    };
    Check {
        name: "hardware trace",
        finding,
        remedy,
    }
}

fn branch_records() -> Check {
    let try_lbr = |lbr| {
        try_sampling(Sampling {
            event: SampledEvent::cycles(),
            lbr: Some(lbr),
            ..Sampling::default()
        })
    };
    Check {
        name: "branch records",
        finding: try_lbr(Lbr::Any).map(|()| match try_lbr(Lbr::CallStack) {
            Ok(()) => "--lbr any and --lbr call-stack open on every CPU".into(),
            Err(error) => format!("--lbr any opens on every CPU, but not {error:#}"),
        }),
        remedy: "It takes Intel's LBR, AMD's from Zen 4 on, or Arm's BRBE. Only --lbr needs them.",
    }
}

fn statistical_profiling() -> Check {
    let finding = || {
        let pmus = describe_spe()?;
        try_sampling(Sampling {
            event: "spe".parse().map_err(anyhow::Error::msg)?,
            ..Sampling::default()
        })?;
        Ok(format!("--event spe opens on {pmus}"))
    };
    Check {
        name: "Arm SPE",
        finding: finding(),
        remedy: "It takes a CPU such as Neoverse outside of a VM, the arm_spe_pmu module, kpti=off, and no other user. Only --event spe needs it.",
    }
}
