//! Debian's kernels in QEMU, with a PMU that replays Intel PT.
//!
//! A guest has two CPUs (arm64 one), busybox, cgroup2, loopback, and the programs `alpha` and `beta`, which spin
//! until they are killed. On [`KERNELS`], the test PMU is loaded as `intel_pt` with a trace of each.
//!
//! ```no_run
//! # use tests::guest::{Guest, KERNELS};
//! let guest = Guest::new(KERNELS[0])?;
//! guest.root().program("perf")?;
//! let outcome = guest.run("perf list > events", std::time::Duration::from_secs(60))?;
//! assert!(outcome.text("events")?.contains("intel_pt"));
//! # anyhow::Ok(())
//! ```

mod apt;
mod arch;
mod kernel;
mod outcome;
mod qemu;
mod replay;
mod root;

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use tempfile::TempDir;

pub use arch::Arch;
pub use kernel::{ALL_KERNELS, ARM64, KERNELS, Kernel, OLDEST};
pub use outcome::Outcome;
pub use replay::{a64_logs, install_a64_traces};
pub use root::Root;

use crate::rig::{output, require, require_programs};

/// The most that a script can hand back. The file is sparse.
const DISK_BYTES: u64 = 1 << 30;

/// [`require`] for all that booting `kernel` takes.
#[must_use]
pub fn require_guest(kernel: Kernel) -> bool {
    let needs = format!("Linux {} from Debian 12's apt sources", kernel.series);
    require_programs(&[
        qemu::program(kernel.arch),
        "busybox",
        "cpio",
        "make",
        kernel.arch.gcc(),
        "qemu-x86_64",
    ]) && require(kernel.is_available(), &needs)
}

/// A guest that is ready to boot.
pub struct Guest {
    folder: TempDir,
    image: PathBuf,
    root: Root,
}

impl Guest {
    /// Prepares a guest, downloading `kernel` on first use.
    pub fn new(kernel: Kernel) -> Result<Self> {
        let (arch, kernel) = (kernel.arch, kernel.unpack()?);
        let folder = tempfile::tempdir()?;
        let root = Root {
            folder: folder.path().join("root"),
            arch,
        };
        root.program(kernel.busybox.unwrap_or("busybox".into()))?;
        root.write("/init", include_str!("init.sh"))?;
        for (order, module) in kernel.disk_modules.iter().enumerate() {
            let name = module.file_name().unwrap_or_default().display();
            root.copy(module, &format!("/modules/{order}-{name}"))?;
        }
        let workload = replay::install_workload(&root)?;
        if let Some(module) = kernel.test_pmu {
            root.copy(&module, "/test_pmu.ko")?;
            replay::install_traces(&root, &workload)?;
        }
        Ok(Self {
            folder,
            image: kernel.image,
            root,
        })
    }

    /// The guest's files, to add to before it boots.
    pub fn root(&self) -> &Root {
        &self.root
    }

    /// Boots, and runs `script` with `sh -e` as root. Fails if it fails or outlasts `timeout`.
    pub fn run(self, script: &str, timeout: Duration) -> Result<Outcome> {
        let log = self.folder.path().join("console");
        let console = File::create(&log)?;
        let mut qemu = self
            .machine(script)?
            .stdin(Stdio::null())
            .stdout(console.try_clone()?)
            .stderr(console)
            .spawn()
            .context("starting QEMU")?;
        let deadline = Instant::now() + timeout;
        while qemu.try_wait()?.is_none() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(20));
        }
        let console = String::from_utf8_lossy(&fs::read(log)?).replace('\r', "");
        if qemu.try_wait()?.is_none() {
            qemu.kill()?;
            qemu.wait()?;
            bail!("the guest still ran after {timeout:?}:\n{console}");
        }
        let outcome = self.collect(console)?;
        let status = outcome.text("status")?;
        ensure!(
            status.trim() == "0",
            "the script's exit status was {status}{}",
            outcome.console
        );
        Ok(outcome)
    }

    /// Boots with the console on this terminal, runs `script`, and returns its exit status.
    pub fn attach(self, script: &str) -> Result<u8> {
        self.machine(script)?.status().context("starting QEMU")?;
        Ok(self
            .collect(String::new())?
            .text("status")?
            .trim()
            .parse()?)
    }

    fn machine(&self, script: &str) -> Result<Command> {
        let initramfs = self.folder.path().join("initramfs");
        let disk = self.folder.path().join("disk");
        self.root.write("/script", script)?;
        self.root.pack(&initramfs)?;
        File::create(&disk)?.set_len(DISK_BYTES)?;
        Ok(qemu::command(
            self.root.arch,
            &self.image,
            &initramfs,
            &disk,
        ))
    }

    fn collect(self, console: String) -> Result<Outcome> {
        let out = self.folder.path().join("out");
        fs::create_dir(&out)?;
        let mut tar = Command::new("tar");
        output(tar.args(["-xf", "../disk"]).current_dir(out))?;
        Ok(Outcome {
            guest: self,
            console,
        })
    }
}
