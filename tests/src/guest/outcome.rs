//! What a guest left behind.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};

use super::Guest;

/// The files that a script wrote in its working folder, and the logs of its guest.
pub struct Outcome {
    /// The guest that ran, whose files [`Guest::root`] still holds.
    pub guest: Guest,
    /// What the script printed, mixed with the kernel's errors.
    pub console: String,
}

impl Outcome {
    /// Where the script's file `name` is on the host.
    pub fn path(&self, name: &str) -> PathBuf {
        self.guest.folder.path().join("out").join(name)
    }

    /// The text of the script's file `name`.
    pub fn text(&self, name: &str) -> Result<String> {
        let bytes = fs::read(self.path(name))
            .with_context(|| format!("the guest left no {name}:\n{}", self.console))?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    /// The kernel's log since the script began. Each line starts with its level, as `<4>`.
    pub fn kernel_log(&self) -> Result<String> {
        self.text("kernel.log")
    }

    /// The kernel's warnings and worse since the script began, and any stack dump before that.
    pub fn kernel_warnings(&self) -> Result<Vec<String>> {
        Ok(warnings(&self.text("boot.log")?, &self.kernel_log()?))
    }
}

fn warnings(boot: &str, script: &str) -> Vec<String> {
    let at_boot = boot
        .lines()
        .filter(|line| line.contains("WARNING:") || line.to_lowercase().contains("call trace:"));
    let later = script.lines().filter(|line| {
        let severe = matches!(line.as_bytes(), [b'<', b'0'..=b'4', b'>', ..]);
        // The host took the CPU away during an interrupt, which is no fault of the guest's.
        severe && !line.contains("hrtimer: interrupt took")
    });
    at_boot.chain(later).map(String::from).collect()
}

#[cfg(test)]
mod tests {
    use super::warnings;

    #[test]
    fn warnings_are_told_from_noise() {
        let boot = "<4>[ 1.0] test_pmu: loading out-of-tree module taints kernel.\n\
                    <4>[ 1.1] WARNING: CPU: 0 PID: 1\n";
        let script = "<6>[ 2.0] perf: interrupt took too long\n\
                      <4>[ 2.1] hrtimer: interrupt took 9 ns\n\
                      <3>[ 2.2] BUG: scheduling while atomic\n";
        let expected = [
            "<4>[ 1.1] WARNING: CPU: 0 PID: 1",
            "<3>[ 2.2] BUG: scheduling while atomic",
        ];
        assert_eq!(warnings(boot, script), expected);
    }
}
