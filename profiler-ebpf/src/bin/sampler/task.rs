//! The current task as the filter sees it, and the tracepoints that pass its lineage on.

use core::mem::size_of;

use aya_ebpf::bindings::bpf_pidns_info;
use aya_ebpf::helpers::{
    bpf_get_current_cgroup_id, bpf_get_current_comm, bpf_get_current_pid_tgid,
    bpf_get_current_task, bpf_get_current_uid_gid, bpf_get_ns_current_pid_tgid,
};
use aya_ebpf::macros::raw_tracepoint;
use aya_ebpf::programs::RawTracePointContext;
use profiler_ebpf::cpu::Word;
use profiler_ebpf::filter::{Comm, Filter, Task, slots};
use profiler_ebpf::lineage::{Lineage, Seed};
use profiler_ebpf::unwind::tables::generation_index;
use profiler_ebpf::verdict::{self, Verdict};

use crate::maps::{CGROUPS, Cpu, FILTER, SEEDS, TABLES, TASKS, VERDICTS};

const CLONE_THREAD: u64 = 0x1_0000;

pub struct Current {
    pub filter: &'static Filter,
    /// The global process ID in the upper half, and thread ID in the lower.
    ids: u64,
}

impl Current {
    #[inline(always)]
    pub fn get() -> Option<Self> {
        Some(Self {
            filter: FILTER.get(0)?,
            ids: bpf_get_current_pid_tgid(),
        })
    }

    /// The global ID of its process.
    #[inline(always)]
    pub fn pid(&self) -> u32 {
        (self.ids >> 32) as u32
    }

    /// Its global ID.
    #[inline(always)]
    pub fn tid(&self) -> u32 {
        self.ids as u32
    }

    #[inline(always)]
    fn address(&self) -> u64 {
        // SAFETY: the helper has no preconditions.
        unsafe { bpf_get_current_task() }
    }

    #[inline(always)]
    fn is_main_thread(&self) -> bool {
        self.ids >> 32 == self.ids & 0xffff_ffff
    }

    /// Makes the mappings that are loaded for this process ID miss from now on.
    #[inline(always)]
    fn end_generation(&self) {
        if let Some(generation) = TABLES.get_ptr_mut(generation_index((self.ids >> 32) as u32)) {
            // SAFETY: array values live as long as the program. A lost update still changes the value.
            unsafe { *generation += 1 };
        }
    }

    /// The key under which the agent would have entered this thread.
    #[inline(always)]
    fn seed(&self) -> Option<Seed> {
        let count = self.filter.namespace_count;
        if count == 0 {
            return Some(Seed {
                namespace: 0,
                tid: self.ids as u32,
            });
        }
        slots(count).find_map(|slot| {
            let namespace = &self.filter.namespaces[slot];
            let mut ids = bpf_pidns_info { pid: 0, tgid: 0 };
            let size = size_of::<bpf_pidns_info>() as u32;
            // SAFETY: `ids` has that size. The helper fails unless this is the task's own namespace.
            let error = unsafe {
                bpf_get_ns_current_pid_tgid(namespace.device, namespace.inode, &mut ids, size)
            };
            (error == 0).then_some(Seed {
                namespace: slot as u32,
                tid: ids.pid,
            })
        })
    }
}

/// Whether the filter keeps the current task.
#[inline(never)]
pub fn is_in_scope() -> bool {
    Current::get().is_some_and(|task| task.filter.rejection(&task).is_none())
}

impl Task for Current {
    #[inline(always)]
    fn is_idle(&self) -> bool {
        self.ids == 0
    }

    #[inline(always)]
    fn lineage(&self) -> Lineage {
        // SAFETY: a value is copied at once, and only the task itself changes its entries.
        let (inherited, seeded) = unsafe {
            (
                TASKS.get(self.address()).copied(),
                self.seed().and_then(|seed| SEEDS.get(seed).copied()),
            )
        };
        Lineage(inherited.unwrap_or(Lineage::NONE).0 | seeded.unwrap_or(Lineage::NONE).0)
    }

    #[inline(always)]
    fn is_under_cgroup(&self, slot: usize) -> bool {
        CGROUPS
            .current_task_under_cgroup(slot as u32)
            .unwrap_or(false)
    }

    #[inline(always)]
    fn comm(&self) -> Comm {
        Comm(bytemuck::cast(bpf_get_current_comm().unwrap_or_default()))
    }

    #[inline(always)]
    fn uid(&self) -> u32 {
        bpf_get_current_uid_gid() as u32
    }

    #[inline(always)]
    fn verdict(&self) -> Verdict {
        // SAFETY: the helper has no preconditions, and array values live as long as the program.
        unsafe {
            let id = bpf_get_current_cgroup_id();
            let word = |index| {
                VERDICTS
                    .get_ptr(index)
                    .map_or(0, |word| word.read_volatile())
            };
            let found = verdict::look_up(id, word);
            if found == Verdict::Unidentified
                && let Some(request) = VERDICTS.get_ptr_mut(verdict::request(id))
            {
                *request = id;
            }
            found
        }
    }
}

/// `task_newtask(task, clone_flags)`, in the parent.
#[raw_tracepoint]
pub fn on_new_task(context: RawTracePointContext) -> u32 {
    if let Some(parent) = Current::get() {
        let mut lineage = parent.lineage();
        if parent.is_main_thread() && parent.filter.names(parent.comm()) {
            lineage.0 |= Lineage::NAMED.0;
        }
        let is_thread = context.arg::<u64>(1) & CLONE_THREAD != 0;
        set_lineage(context.arg(0), lineage.of_child(is_thread));
    }
    0
}

/// `sched_process_exec(task, old_pid, binprm)`. A thread that execs takes over its process's ID.
#[raw_tracepoint]
pub fn on_exec(context: RawTracePointContext) -> u32 {
    if let Some(task) = Current::get() {
        task.end_generation();
        let mut lineage = task.lineage();
        if task.filter.namespace_count == 0 {
            lineage.0 |= take_seed(Seed {
                namespace: 0,
                tid: context.arg(1),
            })
            .0;
        } else if let Some(seed) = task.seed() {
            take_seed(seed);
        }
        set_lineage(task.address(), lineage.after_exec());
    }
    0
}

/// `sched_process_exit`. The thread's ID is about to be free, but it has work left to be sampled.
#[raw_tracepoint]
pub fn on_exit(_: RawTracePointContext) -> u32 {
    if let Some(task) = Current::get() {
        if task.is_main_thread() {
            task.end_generation();
        }
        let lineage = task.seed().map_or(Lineage::NONE, take_seed);
        if lineage != Lineage::NONE {
            set_lineage(task.address(), lineage);
        }
    }
    0
}

/// `sched_process_free(task)`.
#[raw_tracepoint]
pub fn on_free(context: RawTracePointContext) -> u32 {
    set_lineage(context.arg(0), Lineage::NONE);
    0
}

#[inline(always)]
fn take_seed(seed: Seed) -> Lineage {
    // SAFETY: the value is copied at once.
    let Some(&lineage) = (unsafe { SEEDS.get(seed) }) else {
        return Lineage::NONE;
    };
    let _ = SEEDS.remove(seed);
    lineage
}

#[inline(always)]
fn set_lineage(task: u64, lineage: Lineage) {
    if lineage == Lineage::NONE {
        // Most tasks have no entry, and a lookup takes no lock.
        if TASKS.get_ptr(task).is_some() {
            let _ = TASKS.remove(task);
        }
    } else if TASKS.insert(task, lineage, 0).is_err()
        && let Some(cpu) = Cpu::current()
    {
        cpu.count(Word::TaskUntracked);
    }
}
