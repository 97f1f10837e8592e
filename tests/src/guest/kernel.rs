//! Debian's kernels, unpacked into the cache, and the test PMU built for each.
//!
//! The packages are never installed: that would put a kernel on the host.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::rig::{cache, output, workspace};

/// A series of Debian's cloud kernels.
#[derive(Clone, Copy, Debug)]
pub struct Kernel {
    /// The series, such as `6.1`.
    pub series: &'static str,
    /// Debian retires builds, so the current one is found through its headers' metapackage.
    metapackage: &'static str,
}

/// Every kernel that the tests boot, oldest first.
pub const KERNELS: [Kernel; 2] = [
    Kernel {
        series: "6.1",
        metapackage: "linux-headers-cloud-amd64",
    },
    Kernel {
        series: "6.12",
        metapackage: "linux-headers-6.12-cloud-amd64",
    },
];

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
    pub test_pmu: PathBuf,
}

impl Kernel {
    /// Whether the kernel is in the cache, or apt knows where to get it.
    pub fn is_available(&self) -> bool {
        let cached = self.folder().is_ok_and(|at| at.join("release").exists());
        cached || self.current_release().is_ok()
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
            let release = self.current_release()?;
            download(&release, &root)?;
            fs::write(&stamp, release)?;
        }
        let release = fs::read_to_string(stamp)?;

        let drivers = root.join(format!("lib/modules/{release}/kernel/drivers"));
        let disk_modules = DISK_MODULES
            .iter()
            .flat_map(|name| ["ko", "ko.xz"].map(|end| drivers.join(name).with_extension(end)));
        Ok(Unpacked {
            image: root.join(format!("boot/vmlinuz-{release}")),
            disk_modules: disk_modules.filter(|module| module.exists()).collect(),
            test_pmu: build_test_pmu(&headers(&root, &release), &folder.join("pmu"))?,
        })
    }

    fn folder(&self) -> Result<PathBuf> {
        cache(&format!("linux-{}", self.series))
    }

    /// What `uname -r` will print.
    fn current_release(&self) -> Result<String> {
        let packages = dependencies(self.metapackage)?;
        let series = format!("{}.", self.series);
        let mut releases = packages
            .iter()
            .filter_map(|package| package.strip_prefix("linux-headers-"));
        let release = releases.find(|release| release.starts_with(&series));
        Ok(release
            .with_context(|| format!("apt offers no Linux {}", self.series))?
            .to_owned())
    }
}

fn dependencies(package: &str) -> Result<Vec<String>> {
    let mut query = Command::new("apt-cache");
    let listing = output(query.args(["depends", package]).env("LC_ALL", "C"))?;
    let names = listing
        .lines()
        .filter_map(|line| line.trim().strip_prefix("Depends: "));
    Ok(names.map(String::from).collect())
}

fn headers(root: &Path, release: &str) -> PathBuf {
    root.join(format!("usr/src/linux-headers-{release}"))
}

fn download(release: &str, root: &Path) -> Result<()> {
    let own_headers = format!("linux-headers-{release}");
    let mut packages = dependencies(&own_headers)?;
    packages.retain(|name| name.starts_with("linux-headers-") || name.starts_with("linux-kbuild-"));
    packages.extend([own_headers, format!("linux-image-{release}-unsigned")]);

    let archives = tempfile::tempdir()?;
    let mut apt = Command::new("apt-get");
    output(apt.arg("download").args(packages).current_dir(&archives))
        .context("downloading a guest kernel (`apt-get update` may help)")?;
    for archive in fs::read_dir(&archives)? {
        let mut unpack = Command::new("dpkg-deb");
        output(unpack.arg("--extract").arg(archive?.path()).arg(root))?;
    }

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
    for name in ["Kbuild", "test_pmu.c", "cycles_pmu.c"] {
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
