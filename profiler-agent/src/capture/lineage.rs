//! Finds the threads of a scope that were running before the tracepoints could see them start.

use std::fs;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::Result;
use foldhash::{HashMap, HashSet};
use profiler_ebpf::filter::PidNamespace;
use profiler_ebpf::lineage::Lineage;

use super::scope::{Scope, comm};

/// Calls `visit` with each running thread of `scope` and all the flags that it has so far.
///
/// A thread is visited before its children are listed. So if `visit` arms the tracepoints for it,
/// every task that starts meanwhile is either listed or seen by them.
pub fn walk(scope: &Scope, mut visit: impl FnMut(u32, Lineage) -> Result<()>) -> Result<()> {
    let mut flags = HashMap::<u32, u32>::default();
    let mut mark = |pid: u32, flag: Lineage| -> Result<Vec<u32>> {
        let mut marked = Vec::new();
        // A thread that is not marked yet may start another. Past a few passes, the new ones are
        // those of a process that never stops starting threads, and the tracepoints have them.
        for _ in 0..4 {
            let before = marked.len();
            for tid in numbered_entries(format!("/proc/{pid}/task")) {
                let flags = flags.entry(tid).or_default();
                if !Lineage(*flags).has(flag) {
                    *flags |= flag.0;
                    visit(tid, Lineage(*flags))?;
                    marked.push(tid);
                }
            }
            if marked.len() == before {
                break;
            }
        }
        Ok(marked)
    };

    let (mut pending, mut seen) = (scope.pids.clone(), HashSet::default());
    while let Some(pid) = pending.pop() {
        for tid in mark(pid, Lineage::DESCENDANT)? {
            let children =
                fs::read_to_string(format!("/proc/{pid}/task/{tid}/children")).unwrap_or_default();
            let children = children
                .split_whitespace()
                .filter_map(|child| child.parse::<u32>().ok());
            pending.extend(children.filter(|&child| seen.insert(child)));
        }
    }
    if !scope.comms.is_empty() {
        let filter = scope.filter();
        for pid in numbered_entries("/proc") {
            let name = fs::read(format!("/proc/{pid}/comm")).unwrap_or_default();
            if name
                .strip_suffix(b"\n")
                .is_some_and(|name| filter.names(comm(name)))
            {
                mark(pid, Lineage::NAMED)?;
            }
        }
    }
    Ok(())
}

/// The running processes that are sure to pass the filter, which is known only of a scope of one kind.
pub fn named_processes(scope: &Scope) -> HashSet<u32> {
    let kinds = [
        scope.pids.is_empty(),
        scope.comms.is_empty(),
        scope.cgroups.is_empty(),
    ];
    let mut pids = HashSet::default();
    let is_narrowed = !scope.uids.is_empty()
        || !scope.labels.is_empty()
        || scope.command && scope.pids.is_empty();
    if is_narrowed || kinds.iter().filter(|is_empty| !**is_empty).count() != 1 {
        return pids;
    }
    let _ = walk(scope, |tid, _| {
        pids.extend(Some(tid).filter(|&tid| is_main_thread(tid)));
        Ok(())
    });
    for folder in scope
        .cgroups
        .iter()
        .flat_map(|path| crate::cgroup::open(path))
    {
        let listed =
            fs::read_to_string(format!("/proc/self/fd/{}/cgroup.procs", folder.as_raw_fd()));
        pids.extend(
            listed
                .unwrap_or_default()
                .lines()
                .flat_map(str::parse::<u32>)
                .filter(|&pid| pid != 0),
        );
    }
    pids
}

/// Whether `/proc` lists the children of a thread (`CONFIG_PROC_CHILDREN`).
pub fn can_list_children() -> bool {
    Path::new("/proc/thread-self/children").exists()
}

/// Whether any thread of the process has yet to exit.
pub fn is_running(pid: u32) -> bool {
    live_thread(pid).is_some()
}

/// The oldest such thread.
pub fn live_thread(pid: u32) -> Option<u32> {
    numbered_entries(format!("/proc/{pid}/task")).find(|&tid| is_alive(tid))
}

/// Whether the thread has yet to pass its exit tracepoint.
pub fn is_alive(tid: u32) -> bool {
    const PF_EXITING: u64 = 4;
    let stat = fs::read(format!("/proc/{tid}/stat")).unwrap_or_default();
    let stat = String::from_utf8_lossy(&stat);
    // The name in parentheses may hold anything. The flags are the seventh field after it.
    let flags = stat
        .rsplit_once(')')
        .and_then(|(_, fields)| fields.split_whitespace().nth(6)?.parse::<u64>().ok());
    flags.is_some_and(|flags| flags & PF_EXITING == 0)
}

/// Whether the thread's ID is that of its process.
pub fn is_main_thread(tid: u32) -> bool {
    let status = fs::read(format!("/proc/{tid}/status")).unwrap_or_default();
    memchr::memmem::find(&status, format!("\nTgid:\t{tid}\n").as_bytes()).is_some()
}

/// Whether the agent sees the IDs that eBPF sees.
pub fn in_initial_namespace() -> bool {
    const PROC_PID_INIT_INO: u64 = 0xefff_fffc;
    // A kernel without pid namespaces has no such file.
    fs::metadata("/proc/self/ns/pid").map_or(true, |namespace| namespace.ino() == PROC_PID_INIT_INO)
}

/// The thread's own pid namespace, and its ID there.
pub fn innermost_id(tid: u32) -> Option<(PidNamespace, u32)> {
    let file = fs::metadata(format!("/proc/{tid}/ns/pid")).ok()?;
    let device =
        u64::from(rustix::fs::major(file.dev())) << 20 | u64::from(rustix::fs::minor(file.dev()));
    let status = fs::read(format!("/proc/{tid}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    let ids = status
        .lines()
        .find_map(|line| line.strip_prefix("NSpid:"))?;
    Some((
        PidNamespace {
            device,
            inode: file.ino(),
        },
        ids.split_whitespace().next_back()?.parse().ok()?,
    ))
}

fn numbered_entries(folder: impl AsRef<Path>) -> impl Iterator<Item = u32> {
    fs::read_dir(folder)
        .into_iter()
        .flatten()
        .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
}
