//! The stacks that `workloads/stacks.c` must give, on any machine.

use anyhow::{Result, ensure};
use profiler_ebpf::annotation::MAX_USER_FRAMES;

use crate::folded::Folded;

/// A mode of the workload.
pub struct Case {
    /// Its name.
    pub mode: &'static str,
    /// The function that marks the samples of interest.
    marker: &'static str,
    /// Their stack up to the marker. `*` is one or more of the C library's frames.
    path: &'static str,
}

const fn case(mode: &'static str, marker: &'static str, path: &'static str) -> Case {
    Case { mode, marker, path }
}

/// Every mode. `binding` is to be run with `LD_BIND_NOT=1`, which does the others no harm.
pub const CASES: [Case; 13] = [
    case("deep", "spin", "_start;*;main;deep;recurse×600"),
    case("too_deep", "spin", "_start;*;main;too_deep;recurse×1500"),
    case(
        "signals",
        "spin",
        "_start;*;main;signals;*;outer_handler;*;inner_handler",
    ),
    case(
        "interrupted",
        "spin",
        "_start;*;main;interrupted;interrupted_leaf;*;timer_handler",
    ),
    case("vdso", "vdso", "_start;*;main"),
    case("in_kernel", "in_kernel", "_start;*;main"),
    case("binding", "binding", "_start;*;main"),
    case("vforks", "vforks", "_start;*;main"),
    case(
        "realigned",
        "spin",
        "_start;*;main;realigned;realigned_frame;use",
    ),
    case("hollow", "spin", "_start;*;main;hollow;use"),
    case("last_call", "spin", "_start;*;main;last_call;never_returns"),
    case("thread", "spin", "*;worker"),
    case("jit", "spin", "_start;*;main;jit;[anon];called_back;[anon]"),
];

/// What only the markers call, so that a stack with one of these and no marker has skipped a frame.
const CALLED_BY_MARKERS: [&str; 5] = ["clock_gettime", "syscall", "rand", "vfork", "wait4"];

/// The workload's own functions, which `*` does not stand for.
fn is_own(frame: &str) -> bool {
    ["spin", "leaf", "stop"].contains(&frame)
        || CASES
            .iter()
            .any(|case| case.mode == frame || case.path.split([';', '×']).any(|name| name == frame))
}

impl Case {
    /// Fails if any sample has a wrong frame, unless most have the marker, or if more than a few of
    /// them are truncated. A truncated stack must be right as far as it goes.
    pub fn check(&self, profile: &Folded) -> Result<()> {
        let (mut whole, mut truncated, mut others) = (0, 0, 0);
        for (stack, count) in profile.stacks() {
            let frames = stack.split(';').skip(1);
            let frames: Vec<_> = frames.filter(|frame| !frame.ends_with("_[k]")).collect();
            let (is_cut, frames) = match &frames[..] {
                // A process that has given up its memory, or never had any, has only kernel frames.
                [] => continue,
                ["[truncated]", rest @ ..] => (true, rest),
                all => (false, all),
            };
            let mode = self.mode;
            ensure!(self.allows(frames, is_cut), "{mode}: wrong stack {stack}");
            if is_cut && frames.len() != MAX_USER_FRAMES {
                truncated += count;
            } else if frames.contains(&self.marker) {
                whole += count;
            } else {
                others += count;
            }
        }
        // Start-up and exit run code without rules, and a busy agent may have no room for a stack.
        ensure!(
            whole > others && truncated <= 3 + whole / 20,
            "{}: {whole} samples are whole, {truncated} truncated and {others} elsewhere:{profile}",
            self.mode
        );
        Ok(())
    }

    /// Whether the workload can have `frames` on its stack, under others if it `is_cut`.
    fn allows(&self, frames: &[&str], is_cut: bool) -> bool {
        let mut shape: Vec<_> = frames
            .iter()
            .map(|frame| if is_own(frame) { frame } else { "*" })
            .collect();
        shape.dedup_by(|a, b| (*a, *b) == ("*", "*"));
        // Any function may be in the library, or be interrupted by the signal that ends the run.
        shape.pop_if(|frame| *frame == "stop");
        shape.pop_if(|frame| *frame == "*");

        let is_on = |path: &[&str]| {
            let starts = if is_cut { path.len() } else { 1 };
            (0..starts).any(|start| path[start..].starts_with(&shape))
        };
        let marker = frames.iter().position(|frame| *frame == self.marker);
        let is_complete = match marker {
            // A return address that is taken from a register twice repeats its frame. The vDSO's
            // function has the name of its caller in the C library.
            Some(marker) => frames[marker..]
                .windows(2)
                .all(|pair| pair[0] != pair[1] || pair[0] == "clock_gettime"),
            None => is_cut || !frames.iter().any(|frame| CALLED_BY_MARKERS.contains(frame)),
        };
        is_complete && (is_on(&self.frames()) || is_on(&["_start", "*", "main", self.mode]))
    }

    /// The longest stack of the workload's own functions.
    fn frames(&self) -> Vec<&str> {
        let mut frames = Vec::new();
        for part in self.path.split(';') {
            let (name, count) = part.split_once('×').unwrap_or((part, "1"));
            frames.extend(std::iter::repeat_n(name, count.parse().expect("a count")));
        }
        frames.push(self.marker);
        frames.extend((self.marker == "spin").then_some("leaf"));
        frames
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_wrong_frame_fails_and_one_honest_truncation_does_not() {
        let passes = |mode: &str, right: &str, other: &str| {
            let case = CASES.iter().find(|case| case.mode == mode).unwrap();
            let text = format!("c;_start;libc;main;{right} 100\nc;{other}\n");
            case.check(&Folded(text)).is_ok()
        };
        for (other, expected) in [
            ("[truncated];use;spin;leaf 1", true),
            ("_start;libc;main;hollow;use;spin;sigreturn;stop 1", true),
            ("[truncated];use;spin;leaf 10", false),
            ("[truncated];hollow;spin 1", false),
            ("use;spin;leaf 1", false),
            ("_start;libc;main;hollow;use;leaf 1", false),
            ("_start;libc;main;hollow;use;spin;spin 1", false),
        ] {
            assert_eq!(
                passes("hollow", "hollow;use;spin", other),
                expected,
                "{other}"
            );
        }
        for other in ["syscall", "in_kernel;syscall;syscall"] {
            let other = format!("_start;libc;main;{other} 1");
            assert!(!passes("in_kernel", "in_kernel;syscall", &other), "{other}");
        }
    }
}
