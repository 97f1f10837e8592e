//! Tells eBPF which processes have a runtime.

use std::cell::OnceCell;
use std::hash::{BuildHasher, RandomState};

use profiler_ebpf::runtime::Entry;
use profiler_ebpf::runtime::tables::{self, ENTRY_WORDS, LATEST, PROCESSES, SEED, THREAD_POINTER};

use super::Support;
use crate::capture::btf::Btf;
use crate::unwind::Store;

/// The entry of a process that has its interpreter at ELF addresses plus `bias`.
pub fn entry(support: &Support, bias: u64) -> Entry {
    let Support { kind, root, layout } = *support;
    let root = root.wrapping_add(bias);
    Entry {
        identity: foldhash::quality::FixedState::default().hash_one((kind, root, layout)) | 1,
        kind,
        root,
        layout,
    }
}

/// An entry outlives its process, until its slot is needed. A walk by the wrong entry finds nothing
/// or is not believed, since the sample says which it was.
pub struct Registry {
    store: Store,
    /// Whether eBPF can walk, from when that was first needed.
    is_ready: OnceCell<bool>,
    evictions: usize,
}

impl Registry {
    pub fn new(store: Store) -> Self {
        Self {
            store,
            is_ready: OnceCell::new(),
            evictions: 0,
        }
    }

    /// Gives a process its entry, unless it has it. That of one which `is_new` is also tried on the
    /// first sample of the next, which is right for workers that were forked from one parent.
    pub fn insert(&mut self, pid: u32, entry: &Entry, is_new: bool) -> Result<(), &'static str> {
        if !self.is_ready.get_or_init(|| self.prepare()) {
            return Err("the kernel's BTF does not say where it keeps the thread pointer");
        }
        let (store, own) = (&self.store, tables::slot(&self.store, pid));
        let free = || tables::slots(pid).find(|slot| store.get(PROCESSES + slot) == 0);
        let slot = own.or_else(free).unwrap_or_else(|| {
            self.evictions += 1;
            let way = self.evictions % tables::WAYS as usize;
            tables::slots(pid).nth(way).unwrap_or_default()
        });
        let first = tables::entry_index(slot);
        if own.is_none() || store.get(first) != entry.identity {
            let words: [u64; ENTRY_WORDS as usize] = bytemuck::cast(*entry);
            store.announce(first, 0);
            store.set(PROCESSES + slot, pid.into());
            for (index, word) in (first..first + ENTRY_WORDS).zip(words).rev() {
                store.set(index, word);
            }
        }
        if is_new {
            store.set(LATEST, slot.into());
        }
        Ok(())
    }

    /// Says that a process has no runtime, though one with its ID may have had.
    pub fn remove(&self, pid: u32) {
        if let Some(slot) = tables::slot(&self.store, pid) {
            self.store.set(PROCESSES + slot, 0);
        }
    }

    fn prepare(&self) -> bool {
        let offset = thread_pointer_offset().inspect_err(|error| log::debug!("{error:#}"));
        // Keys that were sent before this registry was made depend on it.
        if self.store.get(SEED) == 0 {
            self.store.set(SEED, RandomState::new().hash_one(()));
        }
        offset.is_ok_and(|offset| {
            self.store.set(THREAD_POINTER, offset.into());
            true
        })
    }
}

/// Fails with the reason why eBPF cannot read the frames of any runtime on this kernel.
pub fn check_kernel() -> anyhow::Result<()> {
    crate::capture::check_kernel_unwinding()?;
    anyhow::ensure!(
        Btf::read()?.has_function("bpf_loop"),
        "this kernel lacks bpf_loop"
    );
    thread_pointer_offset().map(drop)
}

fn thread_pointer_offset() -> anyhow::Result<u32> {
    let path: &[&str] = if cfg!(target_arch = "aarch64") {
        &["thread", "uw", "tp_value"]
    } else {
        &["thread", "fsbase"]
    };
    Btf::read()?.offset("task_struct", path)
}
