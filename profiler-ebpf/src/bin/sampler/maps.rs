//! The maps. The agent finds them by name, and sizes those that have an entry per CPU.

use aya_ebpf::bindings::BPF_F_MMAPABLE;
use aya_ebpf::helpers::bpf_get_smp_processor_id;
use aya_ebpf::macros::map;
use aya_ebpf::maps::{Array, CgroupArray, HashMap, PerCpuArray, PerfEventByteArray, RingBuf};
use profiler_ebpf::annotation::{Annotation, MAX_KERNEL_FRAMES, MAX_USER_FRAMES};
use profiler_ebpf::cpu::{CpuState, Word};
use profiler_ebpf::filter::{Filter, MAX_ALTERNATIVES};
use profiler_ebpf::lineage::{Lineage, Seed};
use profiler_ebpf::runtime::MAX_WORDS;
use profiler_ebpf::trigger::Settings;
use profiler_ebpf::unwind::Cursor;
use profiler_ebpf::unwind::tables::Tables;

/// A record under construction, and the walk that fills it. They are too large for the eBPF stack.
#[repr(C)]
pub struct Scratch {
    pub annotation: Annotation,
    /// Frames, then room for a cursor and for the frames of a runtime.
    pub words: [u64; MAX_KERNEL_FRAMES + MAX_USER_FRAMES + size_of::<Cursor>() / 8 + MAX_WORDS],
    pub runtime: crate::runtime::State,
    pub cursor: Cursor,
    /// The process's slot in [`TABLES`].
    pub slot: u32,
    /// The flags for the next page of a stack.
    pub wakeup: u32,
    /// The ticket of the last stack that was handed over from here.
    pub ticket: u64,
    /// The task that is using [`Workspace::Task`], or 0.
    pub user: u64,
}

/// An entry of [`SCRATCH`]. Programs that can interrupt each other never share one.
#[repr(u32)]
#[derive(Clone, Copy, PartialEq)]
pub enum Workspace {
    /// For perf-event programs, which the kernel does not nest.
    Sampler,
    /// For `sched_switch`, which runs with interrupts off.
    Switch,
    /// For probes and system calls, which can be preempted.
    Task,
}

impl Workspace {
    /// This CPU's entry. The caller must not use an earlier reference to it while it uses this one.
    #[inline(always)]
    pub fn scratch(self) -> Option<&'static mut Scratch> {
        // SAFETY: array values live as long as the program, and see above.
        SCRATCH
            .get_ptr_mut(self as u32)
            .map(|scratch| unsafe { &mut *scratch })
    }
}

#[map]
pub static FILTER: Array<Filter> = Array::with_max_entries(1, BPF_F_MMAPABLE);
#[map]
pub static CGROUPS: CgroupArray = CgroupArray::with_max_entries(MAX_ALTERNATIVES as u32, 0);
#[map]
pub static VERDICTS: Array<u64> = Array::with_max_entries(1, BPF_F_MMAPABLE);
#[map]
pub static SEEDS: HashMap<Seed, Lineage> = HashMap::with_max_entries(1, 0);
/// Keyed by `task_struct` address. Before Linux 6.1, perf-event programs need preallocated tables.
#[map]
pub static TASKS: HashMap<u64, Lineage> = HashMap::with_max_entries(1, 0);
#[map]
pub static CPUS: Array<CpuState> = Array::with_max_entries(1, BPF_F_MMAPABLE);
#[map]
static SCRATCH: PerCpuArray<Scratch> = PerCpuArray::with_max_entries(1, 0);
/// The permanent bpf-output events, which own the rings.
#[map]
pub static PLAIN_OUTPUT: PerfEventByteArray = PerfEventByteArray::new(0);
/// The bpf-output members of the trace groups. It is empty between windows.
#[map]
pub static TRACE_OUTPUT: PerfEventByteArray = PerfEventByteArray::new(0);
/// Events for records without a stack, which go to the same rings.
#[map]
pub static NOTE_OUTPUT: PerfEventByteArray = PerfEventByteArray::new(0);

#[map]
static SETTINGS: Array<Settings> = Array::with_max_entries(1, BPF_F_MMAPABLE);

/// What the agent has set for triggers and waits.
#[inline(always)]
pub fn settings() -> Option<&'static mut Settings> {
    // SAFETY: array values live as long as the program, and any mix of writes leaves a valid one.
    SETTINGS
        .get_ptr_mut(0)
        .map(|settings| unsafe { &mut *settings })
}

#[map]
pub static TABLES: Array<u64> = Array::with_max_entries(1, BPF_F_MMAPABLE);
/// Stacks that the agent must finish. All CPUs share it: few samples need it, and those need much room.
#[map]
pub static STACKS: RingBuf = RingBuf::with_byte_size(0, 0);

/// [`TABLES`], which the agent may be writing.
pub struct Loaded;

impl Tables for Loaded {
    #[inline(always)]
    fn word(&self, index: u32) -> Option<u64> {
        // SAFETY: array values live as long as the program.
        TABLES
            .get_ptr(index)
            .map(|word| unsafe { word.read_volatile() })
    }
}

/// This CPU's entry of [`CPUS`]. Each word has one writer, which cannot interrupt itself.
#[derive(Clone, Copy)]
pub struct Cpu(*mut CpuState);

impl Cpu {
    #[inline(always)]
    pub fn current() -> Option<Self> {
        // SAFETY: the helper has no preconditions.
        CPUS.get_ptr_mut(unsafe { bpf_get_smp_processor_id() })
            .map(Self)
    }

    #[inline(always)]
    pub fn get(self, word: Word) -> u64 {
        // SAFETY: array values live as long as the program.
        unsafe { (*self.0)[word as usize] }
    }

    #[inline(always)]
    pub fn set(self, word: Word, value: u64) {
        // SAFETY: as in `get`.
        unsafe { (*self.0)[word as usize] = value }
    }

    #[inline(always)]
    pub fn count(self, word: Word) {
        self.set(word, self.get(word) + 1);
    }
}
