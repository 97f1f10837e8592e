//! The cgroup v2 hierarchy, wherever this machine mounts it, and a process's place in those of v1.

use std::fs::{self, File};
use std::os::fd::{AsFd, AsRawFd};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

const CGROUP2_SUPER_MAGIC: u64 = 0x6367_7270;

/// A mounted cgroup v2 hierarchy.
#[derive(Debug)]
pub struct Hierarchy {
    mount: &'static Path,
    root: File,
}

impl Hierarchy {
    /// Finds the hierarchy at the place of a v2 host or of a hybrid one.
    pub fn find() -> Option<Self> {
        ["/sys/fs/cgroup", "/sys/fs/cgroup/unified"]
            .into_iter()
            .find_map(|mount| {
                let root = File::open(mount).ok().filter(is_cgroup2)?;
                Some(Self {
                    mount: Path::new(mount),
                    root,
                })
            })
    }

    /// Where it is mounted.
    pub fn mount(&self) -> &Path {
        self.mount
    }

    /// The path of the cgroup with `id`, as `/proc/PID/cgroup` shows it.
    pub fn path(&self, id: u64) -> Option<PathBuf> {
        let folder = crate::sys::open_cgroup(self.root.as_fd(), id).ok()?;
        let path = fs::read_link(format!("/proc/self/fd/{}", folder.as_raw_fd())).ok()?;
        Some(Path::new("/").join(path.strip_prefix(self.mount).ok()?))
    }
}

/// The path of a process in each v1 hierarchy, unless it is gone.
pub fn v1_paths(pid: u32) -> Option<Vec<Vec<u8>>> {
    let lines = fs::read(format!("/proc/{pid}/cgroup")).ok()?;
    let paths = lines
        .split(|&byte| byte == b'\n')
        .filter(|line| !line.starts_with(b"0:"))
        .filter_map(|line| line.splitn(3, |&byte| byte == b':').nth(2));
    Some(paths.map(<[u8]>::to_vec).collect())
}

/// Opens a cgroup by its folder, or by its path within the hierarchy.
pub fn open(path: &Path) -> Result<File> {
    let direct = File::open(path).ok();
    let exists = direct.is_some();
    if let Some(folder) = direct.filter(|folder| is_cgroup2(folder) && path.is_dir()) {
        return Ok(folder);
    }
    let hierarchy = Hierarchy::find()
        .context("--cgroup needs cgroup v2, which is not mounted under /sys/fs/cgroup")?;
    let inside = hierarchy.mount.join(path.strip_prefix("/").unwrap_or(path));
    let (path, mount) = (path.display(), hierarchy.mount.display());
    ensure!(
        inside.is_dir() || !exists,
        "{path} is not a cgroup of the v2 hierarchy, which is at {mount}"
    );
    ensure!(inside.is_dir(), "there is no cgroup {path} under {mount}");
    File::open(&inside).with_context(|| format!("opening {}", inside.display()))
}

fn is_cgroup2(folder: &File) -> bool {
    rustix::fs::fstatfs(folder).is_ok_and(|stats| stats.f_type as u64 == CGROUP2_SUPER_MAGIC)
}
