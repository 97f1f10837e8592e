//! Debian's kernels, unpacked into the cache, and the test PMU built for those that have it.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use super::Arch;
use super::apt::{Apt, mirror};
use crate::rig::{cache, output, workspace};

/// A series of Debian's cloud kernels.
#[derive(Clone, Copy, Debug)]
pub struct Kernel {
    /// The series, such as `6.1`, and the architecture unless it is x86-64.
    pub series: &'static str,
    /// What it runs on.
    pub arch: Arch,
    /// Debian retires builds, so the current one is found through a metapackage.
    metapackage: &'static str,
    /// Where to find it, if not in the host's package lists.
    suites: &'static [&'static str],
}

/// The kernels that have the test PMU, oldest first.
pub const KERNELS: [Kernel; 2] = [
    Kernel {
        series: "6.1",
        arch: Arch::X86_64,
        metapackage: "linux-image-cloud-amd64",
        suites: &[],
    },
    Kernel {
        series: "6.12",
        arch: Arch::X86_64,
        metapackage: "linux-image-6.12-cloud-amd64",
        suites: &[],
    },
];

/// The oldest kernel that the agent supports. Its eBPF cannot unwind.
pub const OLDEST: Kernel = Kernel {
    series: "5.10",
    arch: Arch::X86_64,
    metapackage: "linux-image-cloud-amd64",
    suites: &["bullseye"],
};

/// The kernel of the arm64 guest.
pub const ARM64: Kernel = Kernel {
    series: "6.12-arm64",
    arch: Arch::Arm64,
    metapackage: "linux-image-6.12-cloud-arm64",
    suites: &["bookworm", "bookworm-security"],
};

/// Every kernel that the tests boot.
pub const ALL_KERNELS: [Kernel; 4] = [OLDEST, KERNELS[0], KERNELS[1], ARM64];

/// What the results disk needs, in loading order. A kernel may have some of them built in.
const DISK_MODULES: [&str; 6] = [
    "virtio/virtio_ring",
    "virtio/virtio",
    "virtio/virtio_pci_legacy_dev",
    "virtio/virtio_pci_modern_dev",
    "virtio/virtio_pci",
    "block/virtio_blk",
];

/// The files of a kernel that is ready to boot.
pub(super) struct Unpacked {
    pub image: PathBuf,
    pub disk_modules: Vec<PathBuf>,
    /// Unless the host's will do.
    pub busybox: Option<PathBuf>,
    pub test_pmu: Option<PathBuf>,
}

impl Kernel {
    /// Whether the kernel is in the cache, or apt knows where to get it.
    pub fn is_available(&self) -> bool {
        let cached = self.folder().is_ok_and(|at| at.join("release").exists());
        cached
            || match self.suites {
                [] => self.current_release(&Apt::HOST).is_ok(),
                suites => suites.iter().all(|suite| mirror(suite).is_ok()),
            }
    }

    /// Only the kernels of the host's own release are sure to build modules with its compiler.
    fn has_test_pmu(&self) -> bool {
        self.suites.is_empty()
    }

    /// Downloads the kernel on first use, and brings its test PMU up to date.
    pub(super) fn unpack(&self) -> Result<Unpacked> {
        let folder = self.folder()?;
        let lock = File::create(folder.join("lock"))?;
        lock.lock()?;

        let root = folder.join("root");
        // Written last, so that an interrupted download is done again.
        let stamp = folder.join("release");
        if !stamp.exists() {
            fs::write(&stamp, self.download(&root)?)?;
        }
        let release = fs::read_to_string(stamp)?;

        let drivers = root.join(format!("lib/modules/{release}/kernel/drivers"));
        let disk_modules = DISK_MODULES
            .iter()
            .flat_map(|name| ["ko", "ko.xz"].map(|end| drivers.join(name).with_extension(end)));
        Ok(Unpacked {
            image: root.join(format!("boot/vmlinuz-{release}")),
            disk_modules: disk_modules.filter(|module| module.exists()).collect(),
            busybox: (self.arch != Arch::X86_64).then(|| root.join("bin/busybox")),
            test_pmu: self
                .has_test_pmu()
                .then(|| build_test_pmu(&headers(&root, &release), &folder.join("pmu")))
                .transpose()?,
        })
    }

    fn folder(&self) -> Result<PathBuf> {
        cache(&format!("linux-{}", self.series))
    }

    /// What `uname -r` will print.
    fn current_release(&self, apt: &Apt) -> Result<String> {
        let packages = apt.dependencies(self.metapackage)?;
        let series = format!("{}.", self.series.trim_end_matches("-arm64"));
        let mut releases = packages
            .iter()
            .filter_map(|package| package.strip_prefix("linux-image-"));
        let release = releases.find(|release| release.starts_with(&series));
        Ok(release
            .with_context(|| format!("apt offers no Linux {}", self.series))?
            .to_owned())
    }

    /// Unpacks the current release under `root`, and returns its name.
    fn download(&self, root: &Path) -> Result<String> {
        let apt = match self.suites {
            [] => Apt::HOST,
            suites => Apt::with_suites(self.arch, suites)?,
        };
        let release = self.current_release(&apt)?;
        let mut packages = vec![format!("linux-image-{release}-unsigned")];
        if self.arch != Arch::X86_64 {
            packages.push("busybox-static".into());
        }
        apt.unpack(&packages, root)?;
        if self.has_test_pmu() {
            download_headers(&apt, &release, root)?;
        }
        Ok(release)
    }
}

fn headers(root: &Path, release: &str) -> PathBuf {
    root.join(format!("usr/src/linux-headers-{release}"))
}

fn download_headers(apt: &Apt, release: &str, root: &Path) -> Result<()> {
    let own_headers = format!("linux-headers-{release}");
    let mut packages = apt.dependencies(&own_headers)?;
    packages.retain(|name| name.starts_with("linux-headers-") || name.starts_with("linux-kbuild-"));
    packages.push(own_headers);
    apt.unpack(&packages, root)?;

    // This Makefile only includes the common one, from where it would have been installed.
    let makefile = headers(root, release).join("Makefile");
    let moved = format!("{}/usr/src/", root.display());
    let text = fs::read_to_string(&makefile)?.replace("/usr/src/", &moved);
    Ok(fs::write(makefile, text)?)
}

fn build_test_pmu(headers: &Path, folder: &Path) -> Result<PathBuf> {
    let module = folder.join("test_pmu.ko");
    // Kbuild writes beside the sources, so it gets a copy.
    fs::create_dir_all(folder)?;
    for name in [
        "Kbuild",
        "test_pmu.c",
        "cs_etm.h",
        "cycles_pmu.c",
        "spe_pmu.c",
    ] {
        let source = fs::read(workspace().join("tests/pmu").join(name))?;
        if fs::read(folder.join(name)).ok().as_ref() != Some(&source) {
            if module.exists() {
                fs::remove_file(&module)?;
            }
            fs::write(folder.join(name), source)?;
        }
    }
    if !module.exists() {
        output(
            Command::new("make")
                .arg("-C")
                .arg(headers)
                .arg(format!("M={}", folder.display()))
                // The module's own BTF is of no use here, and would need pahole.
                .args(["CONFIG_DEBUG_INFO_BTF_MODULES=", "modules"]),
        )?;
    }
    Ok(module)
}
