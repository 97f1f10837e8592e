//! Registers the interpreters that a scope names outright, so that their first samples have frames.

use super::{RUNTIMES, Runtimes};
use crate::capture::{Scope, in_initial_namespace, named_processes};
use crate::image::{Images, Source};
use crate::process::{Mapping, Processes};
use crate::record::TaskId;
use crate::unwind::Store;

/// Beyond this many, processes wait for their first sample, so that the start stays quick.
const MAX_PROCESSES: usize = 256;

/// Puts the running interpreters of `scope` in `store`. It opens only files that are named like one.
pub fn register_running(scope: &Scope, store: &Store) {
    // eBPF knows processes by their global IDs.
    if !in_initial_namespace() {
        return;
    }
    let (mut runtimes, mut images) = (Runtimes::new(store.clone()), Images::new(Source::Live));
    for pid in named_processes(scope).into_iter().take(MAX_PROCESSES) {
        let comm = std::fs::read(format!("/proc/{pid}/comm")).unwrap_or_default();
        let mut processes = Processes::new(true);
        let process = processes.sampled(TaskId { pid, tid: pid }, 0, comm.strip_suffix(b"\n"));
        let likely = process.space.iter().filter(|mapping| is_likely(mapping));
        let found = runtimes.find(likely, |mapping| Some(mapping.image(pid, &mut images)));
        if let Some(entry) = found.and_then(|loaded| loaded.entry()) {
            // Its first sample tells of a failure.
            let _ = runtimes.registry.insert(pid, &entry, true);
        }
    }
}

fn is_likely(mapping: &Mapping) -> bool {
    let mut parts = mapping.key().path.rsplit(|&byte| byte == b'/');
    let name = parts.next().unwrap_or_default();
    let name = name.strip_prefix(b"lib").unwrap_or(name);
    (RUNTIMES.iter()).any(|runtime| name.starts_with(runtime.file_stem().as_bytes()))
}
