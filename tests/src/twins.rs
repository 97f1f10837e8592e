//! The programs and libraries of `workloads/twin.c`, and the only stacks that they can have.

use std::fs;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, ensure};

use crate::folded::Folded;
use crate::host::workload;

/// What [`install`] puts in a folder: the driver, two programs that are not PIE, and two libraries.
pub const FILES: [&str; 5] = ["life", "a", "b", "a.so", "b.so"];

/// Builds [`FILES`], and copies them into `folder`.
pub fn install(folder: &Path) -> Result<()> {
    for name in FILES {
        let twin = format!("-DTWIN={}", &name[..1]);
        let built = match name {
            "life" => workload("life", &["-O2", "-pthread"]),
            "a" | "b" => workload("twin", &["-O2", &twin, "-no-pie"]),
            _ => workload("twin", &["-O2", &twin, "-shared", "-fPIC"]),
        };
        // By a child, or one that another test forks meanwhile could hold it open for writing.
        let mut copy = std::process::Command::new("cp");
        crate::rig::output(copy.arg(built?).arg(folder.join(name)))?;
    }
    // A file names no sample from just after it was written.
    let written = fs::metadata(folder.join(FILES[FILES.len() - 1]))?.modified()?;
    std::thread::sleep(Duration::from_millis(40).saturating_sub(written.elapsed()?));
    Ok(())
}

/// Fails if any sample has a wrong frame, or if under `percent` of either twin's are whole and named.
pub fn check(profile: &Folded, percent: u64) -> Result<()> {
    for (twin, other) in [("a", "b_"), ("b", "a_")] {
        let (comm, mut whole, mut all) = (format!("twin_{twin}"), 0, 0);
        let (outer, inner) = (format!("{twin}_outer"), format!("{twin}_inner"));
        for (stack, count) in profile.stacks() {
            let frames: Vec<_> = stack
                .split(';')
                .filter(|at| !at.ends_with("_[k]"))
                .collect();
            if frames[0] != comm {
                continue;
            }
            let is_right = |pair: &[&str]| match *pair {
                [_, callee] if callee.starts_with(other) => false,
                [caller, callee] if caller == "[truncated]" || is_unnamed(callee) => true,
                [caller, _] if is_unnamed(caller) => true,
                [caller, _] if caller == inner => false,
                [caller, callee] if callee == inner => caller == outer,
                [caller, callee] if callee == outer => caller == "work",
                [caller, "work"] => matches!(caller, "main" | "load_and_call"),
                _ => true,
            };
            let is_whole = frames.get(1) != Some(&"[truncated]");
            let has_work = frames.iter().any(|&at| at == "work" || is_unnamed(at));
            ensure!(
                frames.windows(2).all(is_right) && (has_work || !is_whole),
                "wrong stack {stack}"
            );
            all += count;
            whole += count * u64::from(is_whole && frames.contains(&"work"));
        }
        println!("{comm}: {whole} of {all} are whole and named");
        ensure!(
            whole >= 5 && whole * 100 >= all * percent,
            "only {whole} of {all} samples of {comm} are whole and named:{profile}"
        );
    }
    Ok(())
}

/// Whether it is in a twin that could not be read.
fn is_unnamed(frame: &str) -> bool {
    frame == "[unknown]" || frame.contains("+0x") && !frame.starts_with("libc.")
}
