//! Opens paths as a profiled process would see them, also just after it has gone.

use std::cell::RefCell;
use std::fs::{self, File};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::rc::Rc;

use foldhash::HashMap;
use rustix::fs::{Mode, OFlags, ResolveFlags};

/// A root in which no process is known to run is kept for this many sweeps. Not for longer: it keeps
/// its file systems from being unmounted.
const IDLE_SWEEPS: u8 = 2;
const MAX_ROOTS: usize = 1024;

#[derive(Debug)]
struct Handles {
    folder: OwnedFd,
    /// When a mount namespace ends, its mounts come apart, and the folder no longer leads to them.
    _namespace: Option<File>,
}

/// A root folder. By default it is the agent's own. That of a container has no files once the
/// container has been gone for a few seconds.
#[derive(Clone, Debug, Default)]
pub struct Root(Option<Rc<RefCell<Option<Handles>>>>);

impl Root {
    /// The root that `folder` is or leads to.
    pub fn at(folder: &Path) -> Option<Self> {
        Self::holding(folder, None)
    }

    /// Opens a regular file. No link or `..` leads out of the root.
    pub fn open(&self, path: &Path) -> Option<File> {
        self.open_with(path, OFlags::empty())
    }

    /// [`Self::open`], unless the last part of `path` is a link.
    pub fn open_no_follow(&self, path: &Path) -> Option<File> {
        self.open_with(path, OFlags::NOFOLLOW)
    }

    fn holding(folder: &Path, _namespace: Option<File>) -> Option<Self> {
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let folder = rustix::fs::open(folder, flags, Mode::empty()).ok()?;
        let handles = Handles { folder, _namespace };
        Some(Self(Some(Rc::new(RefCell::new(Some(handles))))))
    }

    fn open_with(&self, path: &Path, flags: OFlags) -> Option<File> {
        let flags = flags | OFlags::PATH | OFlags::CLOEXEC;
        let handle = match &self.0 {
            Some(handles) => rustix::fs::openat2(
                &handles.borrow().as_ref()?.folder,
                path,
                flags,
                Mode::empty(),
                ResolveFlags::IN_ROOT,
            ),
            None => rustix::fs::open(path, flags, Mode::empty()),
        };
        // It is looked at first, because opening a FIFO blocks and opening a device can do anything.
        let handle = Some(File::from(handle.ok()?))
            .filter(|handle| handle.metadata().is_ok_and(|file| file.is_file()))?;
        // Its owner can hold a lease on it, for which an ordinary open would wait.
        let reopened = rustix::fs::open(
            format!("/proc/self/fd/{}", handle.as_raw_fd()),
            OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC,
            Mode::empty(),
        );
        reopened.ok().map(File::from)
    }
}

/// The inode of a mount namespace, and the device and inode of a root folder in it.
type Identity = (u64, u64, u64);

fn identity(task: impl std::fmt::Display) -> Option<Identity> {
    let folder = fs::metadata(format!("/proc/{task}/root")).ok()?;
    let namespace = fs::metadata(format!("/proc/{task}/ns/mnt")).ok()?;
    Some((namespace.ino(), folder.dev(), folder.ino()))
}

struct Held {
    root: Root,
    /// A thread that was last seen to have this root.
    witness: Option<u32>,
    last_use: u64,
    idle_sweeps: u8,
}

/// The roots of the containers that have been sampled.
pub(super) struct Roots {
    own: Option<Identity>,
    held: HashMap<Identity, Held>,
    uses: u64,
}

impl Roots {
    pub fn new() -> Self {
        Self {
            own: identity("self"),
            held: HashMap::default(),
            uses: 0,
        }
    }

    /// The root of a thread, unless it is gone.
    pub fn of(&mut self, tid: u32) -> Option<Root> {
        let key = identity(tid)?;
        if Some(key) == self.own {
            return Some(Root::default());
        }
        if !self.held.contains_key(&key) {
            let namespace = File::open(format!("/proc/{tid}/ns/mnt")).ok();
            let root = Root::holding(format!("/proc/{tid}/root").as_ref(), namespace)?;
            // The thread may have moved meanwhile.
            if identity(tid) != Some(key) || self.held.len() >= MAX_ROOTS {
                return None;
            }
            let held = Held {
                root,
                witness: None,
                last_use: 0,
                idle_sweeps: 0,
            };
            self.held.insert(key, held);
        }
        let held = self.used(key)?;
        held.witness.get_or_insert(tid);
        Some(held.root.clone())
    }

    /// What `find` finds in one of the roots that were used last.
    pub fn search<T>(&mut self, find: impl Fn(&Root) -> Option<T>) -> Option<(T, Root)> {
        const MAX_TRIED: usize = 32;
        let mut recent: Vec<_> = self.held.iter().collect();
        recent.sort_unstable_by_key(|(_, held)| std::cmp::Reverse(held.last_use));
        let (key, found) = recent
            .into_iter()
            .take(MAX_TRIED)
            .find_map(|(&key, held)| Some((key, find(&held.root)?)))?;
        Some((found, self.used(key)?.root.clone()))
    }

    /// Lets go of the roots of containers that are gone, whoever else refers to them.
    pub fn sweep(&mut self) {
        self.held.retain(|&key, held| {
            held.witness = held.witness.filter(|&tid| identity(tid) == Some(key));
            held.idle_sweeps = held.witness.map_or(held.idle_sweeps + 1, |_| 0);
            let stays = held.idle_sweeps <= IDLE_SWEEPS;
            if let Some(handles) = held.root.0.as_ref().filter(|_| !stays) {
                handles.take();
            }
            stays
        });
    }

    fn used(&mut self, key: Identity) -> Option<&mut Held> {
        self.uses += 1;
        let held = self.held.get_mut(&key)?;
        (held.last_use, held.idle_sweeps) = (self.uses, 0);
        Some(held)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_open_never_waits_for_a_lease() {
        let file = Root::default().open("/proc/self/exe".as_ref()).unwrap();
        assert!(
            rustix::fs::fcntl_getfl(file)
                .unwrap()
                .contains(OFlags::NONBLOCK)
        );
    }
}
