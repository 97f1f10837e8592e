//! Remembers cgroups, and looks again at those that are not fully identified.

use std::cell::OnceCell;
use std::hash::Hash;
use std::os::unix::ffi::OsStringExt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use foldhash::HashMap;

use super::settings::{current, generation};
use super::{Cgroup, Settings};
use crate::cgroup::Hierarchy;

const MAX_CACHED: usize = 4096;
/// The pause before the next look is half the time since the first, within these limits.
const PAUSES: (Duration, Duration) = (Duration::from_millis(100), Duration::from_secs(30));

#[derive(Debug)]
struct Entry {
    cgroup: Option<Cgroup>,
    first_look: Instant,
    next_look: Option<Instant>,
}

/// Cgroups by their ID in the v2 hierarchy, or by their path.
#[derive(Debug, Default)]
pub struct Directory<K> {
    hierarchy: OnceCell<Option<Hierarchy>>,
    entries: HashMap<K, Entry>,
    /// Without any, it follows those of the process.
    settings: Option<Arc<Settings>>,
    generation: u64,
}

impl Directory<u64> {
    /// One that keeps to `settings`, whatever those of the process become.
    pub fn under(settings: Arc<Settings>) -> Self {
        Self {
            settings: Some(settings),
            ..Self::default()
        }
    }

    /// The cgroup that eBPF knows as `id`, unless it was gone when it was first asked for.
    pub fn by_id(&mut self, id: u64) -> Option<&Cgroup> {
        self.get(&id, |hierarchy| {
            let hierarchy = hierarchy.get_or_init(Hierarchy::find).as_ref()?;
            Some(hierarchy.path(id)?.into_os_string().into_vec())
        })
    }
}

impl Directory<Vec<u8>> {
    /// The cgroup at `path`, in any hierarchy.
    pub fn by_path(&mut self, path: &Vec<u8>) -> Option<&Cgroup> {
        self.get(path, |_| Some(path.clone()))
    }
}

impl<K: Clone + Eq + Hash> Directory<K> {
    fn get(
        &mut self,
        key: &K,
        path: impl FnOnce(&OnceCell<Option<Hierarchy>>) -> Option<Vec<u8>>,
    ) -> Option<&Cgroup> {
        if self.settings.is_none()
            && std::mem::replace(&mut self.generation, generation()) != self.generation
        {
            self.entries.clear();
        }
        let is_due = |entry: &Entry| entry.next_look.is_some_and(|next| next <= Instant::now());
        if self.entries.get(key).is_none_or(is_due) {
            let (now, old) = (Instant::now(), self.entries.remove(key));
            if self.entries.len() >= MAX_CACHED {
                self.entries.clear();
            }
            let first_look = old.as_ref().map_or(now, |old| old.first_look);
            let settings = self.settings.clone().unwrap_or_else(current);
            let cgroup = path(&self.hierarchy).map(|path| Cgroup::new(&path, &settings));
            let is_final = cgroup.as_ref().is_some_and(Cgroup::is_identified);
            let pause = ((now - first_look) / 2).clamp(PAUSES.0, PAUSES.1);
            let entry = Entry {
                cgroup: cgroup.or(old.and_then(|old| old.cgroup)),
                first_look,
                next_look: (!is_final).then(|| now + pause),
            };
            self.entries.insert(key.clone(), entry);
        }
        self.entries.get(key)?.cgroup.as_ref()
    }
}
