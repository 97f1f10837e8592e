//! Opens paths as a profiled process would see them.

use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;
use std::rc::Rc;

use rustix::fs::{Mode, OFlags, ResolveFlags};

/// A root folder. By default it is the agent's own.
#[derive(Clone, Debug, Default)]
pub struct Root(Option<Rc<OwnedFd>>);

impl Root {
    /// The root that `folder` is or leads to.
    pub fn at(folder: &Path) -> Option<Self> {
        let folder = rustix::fs::open(
            folder,
            OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC,
            Mode::empty(),
        )
        .ok()?;
        Some(Self(Some(Rc::new(folder))))
    }

    /// Opens a regular file. No link or `..` leads out of the root.
    pub fn open(&self, path: &Path) -> Option<File> {
        let flags = OFlags::PATH | OFlags::CLOEXEC;
        let handle = match &self.0 {
            Some(root) => {
                rustix::fs::openat2(root, path, flags, Mode::empty(), ResolveFlags::IN_ROOT)
            }
            None => rustix::fs::open(path, flags, Mode::empty()),
        };
        // It is looked at first, because opening a FIFO blocks and opening a device can do anything.
        let handle = Some(File::from(handle.ok()?))
            .filter(|handle| handle.metadata().is_ok_and(|file| file.is_file()))?;
        File::open(format!("/proc/self/fd/{}", handle.as_raw_fd())).ok()
    }
}
