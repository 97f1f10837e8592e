//! What `perf script` makes of a perf.data file.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use crate::generator::Branch;
use crate::rig;

/// The output of `perf script`.
pub fn script(file: &Path, itrace: &str, fields: &str) -> Result<String> {
    let mut perf = Command::new("perf");
    perf.args([
        "script", "--force", "-G", "--ns", itrace, "-F", fields, "-i",
    ]);
    rig::output(perf.arg(file).env("PERF_CONFIG", "/dev/null"))
}

/// The taken branches of `perf script --itrace=b`, oldest first.
pub fn branches(file: &Path) -> Result<Vec<Branch>> {
    Ok(decode(file)?.branches)
}

/// The branches of a trace, and the errors that perf met on the way.
pub struct Decoded {
    /// The taken branches, oldest first.
    pub branches: Vec<Branch>,
    /// perf's line about each error or overflow.
    pub errors: Vec<String>,
}

/// Runs `perf script --itrace=be`.
pub fn decode(file: &Path) -> Result<Decoded> {
    let (mut branches, mut errors) = (Vec::new(), Vec::new());
    for line in script(file, "--itrace=be", "event,ip,addr")?.lines() {
        if line.contains("instruction trace error") {
            errors.push(line.trim().to_owned());
        } else if line.trim_start().starts_with("branches") {
            // The samples that carry the trace are listed too, under their own event's name.
            let (_, addresses) = line.rsplit_once(':').context("perf named no event")?;
            branches.push(parse_branch(&addresses.replace("=>", ""))?);
        }
    }
    Ok(Decoded { branches, errors })
}

/// A branch, with its thread and its time in nanoseconds.
pub type Timed = (Branch, u32, u64);

/// The branches of `perf script --itrace=b`, with threads and times.
pub fn timed_branches(file: &Path) -> Result<Vec<Timed>> {
    let parse = |line: &str| {
        let (start, addresses) = line.split_once(':')?;
        let (tid, time) = start.trim().split_once(' ')?;
        let time = time.trim().replace('.', "").parse().ok()?;
        Some((
            parse_branch(&addresses.replace("=>", "")).ok()?,
            tid.parse().ok()?,
            time,
        ))
    };
    let text = script(file, "--itrace=b", "tid,time,ip,addr")?;
    let lines = text.lines();
    lines
        .map(|line| parse(line).with_context(|| format!("`{line}` is not a branch")))
        .collect()
}

/// Reads a line that begins with two hexadecimal addresses.
pub fn parse_branch(line: &str) -> Result<Branch> {
    let mut addresses = line
        .split_whitespace()
        .map(|word| u64::from_str_radix(word, 16).ok());
    let branch = addresses.next().flatten().zip(addresses.next().flatten());
    branch.with_context(|| format!("`{line}` is not a branch"))
}
