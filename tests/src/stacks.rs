//! The stacks that `workloads/stacks.c` must give, on any machine.

use anyhow::{Result, ensure};

use crate::folded::Folded;

/// A mode of the workload.
pub struct Case {
    /// Its name.
    pub mode: &'static str,
    /// The function that marks the samples of interest.
    marker: &'static str,
    /// Their stack up to the marker. `*` is any number of the C library's frames.
    path: &'static str,
}

const fn case(mode: &'static str, marker: &'static str, path: &'static str) -> Case {
    Case { mode, marker, path }
}

/// Every mode. `binding` is to be run with `LD_BIND_NOT=1`, which does the others no harm.
pub const CASES: [Case; 13] = [
    case("deep", "spin", "_start;*;main;deep;recurse×600"),
    case("too_deep", "spin", "[truncated];recurse×1021"),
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

/// The workload's own functions, which `*` does not stand for.
fn is_own(frame: &str) -> bool {
    frame == "[truncated]"
        || CASES
            .iter()
            .any(|case| case.mode == frame || case.path.split([';', '×']).any(|name| name == frame))
}

impl Case {
    /// Fails unless most samples have the marker, and all of those have exactly the right path to it.
    pub fn check(&self, profile: &Folded) -> Result<()> {
        let (mut right, mut others) = (0, 0);
        for (stack, count) in profile.stacks() {
            let frames: Vec<_> = stack.split(';').skip(1).collect();
            match frames.iter().position(|frame| *frame == self.marker) {
                Some(marker) => {
                    ensure!(
                        self.matches(&frames[..marker]),
                        "{}: wrong stack {stack}",
                        self.mode
                    );
                    right += count;
                }
                // A process that has given up its memory, or never had any, has only kernel frames.
                None if frames.iter().all(|frame| frame.ends_with("_[k]")) => {}
                None => others += count,
            }
        }
        let truncated = if self.mode == "too_deep" {
            0
        } else {
            profile.with("[truncated]")
        };
        ensure!(
            right > others && truncated * 20 <= right,
            "{}: only {right} samples are right:{profile}",
            self.mode
        );
        Ok(())
    }

    fn matches(&self, mut frames: &[&str]) -> bool {
        for part in self.path.split(';') {
            let (name, least) = part.split_once('×').map_or((part, 1), |(name, count)| {
                (name, count.parse().unwrap_or(1))
            });
            let count = frames
                .iter()
                .take_while(|frame| {
                    if name == "*" {
                        !is_own(frame)
                    } else {
                        **frame == name
                    }
                })
                .count();
            // How many frames fit under the limit depends on whether the leaf is above the marker.
            if count != least
                && (name != "*" || count == 0)
                && (self.mode != "too_deep" || count != least + 1)
            {
                return false;
            }
            frames = &frames[count..];
        }
        frames.is_empty()
    }
}
