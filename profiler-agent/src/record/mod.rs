//! The one stream that every later stage reads. A live ring and a perf.data file yield the same
//! [`Record`]s.

mod byte_order;
mod clock;
mod copy;
mod cursor;
mod event;
mod fields;
mod generic;
mod maps;
mod order;
mod parse;
mod sample;
pub mod spe;
mod stack;

pub use byte_order::ByteOrder;
pub use clock::TscClock;
pub use copy::{TraceCopy, TraceUnit};
pub use cursor::{Cursor, Malformed};
pub use event::{AuxQueue, Event, Events, Layout};
use fields::Fields;
pub use generic::{GENERIC_EVENTS, generic_name};
pub use maps::mappings;
pub use order::Orderer;
pub use parse::{Header, split};
pub use profiler_ebpf::annotation::{Mark, Occasion};
pub use sample::{Address, BranchStack, Sample, Snapshot, instructions, switched_in};
pub use stack::{NATIVE, Rest, StackCopy, Start, UserStack, address_mask};

/// Something that happened on the profiled machine. Times are nanoseconds of the perf clock, and
/// zero where the source has none.
#[derive(Debug)]
pub enum Record<'a> {
    /// An overflow of a sampling event.
    Sample(Sample<'a>),
    /// A record of a wait or of a probed call. It has a stack unless its occasion says otherwise.
    Marked {
        /// The stack, with the thread that was running.
        sample: Sample<'a>,
        /// Why it was written.
        occasion: Occasion,
        /// What it adds.
        mark: Mark,
        /// The name of the mark's trigger, if there are triggers.
        trigger: Option<&'a std::sync::Arc<str>>,
    },
    /// Executable memory was mapped.
    Mmap(Mmap<'a>),
    /// A thread was renamed, by an exec or by itself.
    Comm {
        /// The thread.
        task: TaskId,
        /// When.
        time: u64,
        /// The new name.
        name: &'a [u8],
        /// Whether the process has a new address space.
        exec: bool,
    },
    /// A thread or process was created.
    Fork {
        /// The new thread.
        task: TaskId,
        /// The thread that created it.
        parent: TaskId,
        /// When.
        time: u64,
        /// False if the recorder made the record up to describe a task that was already running.
        is_new: bool,
    },
    /// A part of the name of a runtime's code, which later samples refer to.
    Piece(&'a profiler_ebpf::runtime::Piece),
    /// A thread ended.
    Exit(TaskId),
    /// The kernel added or removed code of its own, such as an eBPF program.
    KernelSymbol {
        /// Its addresses.
        range: std::ops::Range<u64>,
        /// Its name, or `None` if it was removed.
        name: Option<&'a [u8]>,
    },
    /// The kernel patched its own code.
    TextPoke {
        /// When.
        time: u64,
        /// Where.
        address: u64,
        /// The code before.
        old: &'a [u8],
        /// The code after.
        new: &'a [u8],
    },
    /// A CPU changed tasks.
    Switch {
        /// The CPU.
        cpu: u32,
        /// When.
        time: u64,
        /// The task that has it now, if the record says.
        to: Option<TaskId>,
    },
    /// The kernel had no room for this many records, which may have been of any kind.
    Lost(u64),
    /// Records of process life were lost, so what is known of processes may be stale.
    SidebandLost,
    /// A recording names the build of a file, before the first sample that needs it.
    BuildId {
        /// The recorded path. The kernel's is `[kernel.kallsyms]`.
        path: &'a [u8],
        /// Its build ID.
        id: &'a [u8],
    },
    /// The recorder opened events on this thread, and not on whole CPUs.
    TracedThread(u32),
    /// How the trace of a recording was set up. It comes before any trace.
    TraceInfo {
        /// The `type` of `AUXTRACE_INFO`: 1 for Intel PT.
        kind: u32,
        /// Its words, the first of which is the PMU's type for Intel PT.
        words: &'a [[u8; 8]],
        /// The type and config of each of the recording's events.
        configs: &'a [(u32, u64)],
    },
    /// The next piece of a full trace.
    Trace(TracePiece<'a>),
    /// The kernel handed over a part of some AUX buffer.
    Aux(AuxFragment),
    /// The kernel gave a CPU's trace an ID, by which it is told apart in a shared buffer.
    TraceSource {
        /// The CPU.
        cpu: u32,
        /// `hw_id` of `AUX_OUTPUT_HW_ID`.
        hardware_id: u64,
    },
    /// SPE records were left out. There is one of these in any stream with SPE.
    SpeLosses(spe::Losses),
    /// The live capture traces with CoreSight. This comes before the samples that cause copies.
    TraceCopiesFollow,
    /// Live CoreSight trace. It comes after the records of its time.
    TraceCopy(&'a TraceCopy),
    /// The rings of a live capture have been read up to this time.
    ReadUntil {
        /// By `CLOCK_MONOTONIC`.
        monotonic_ns: u64,
    },
    /// The recorder has emptied each of its buffers once more.
    Round,
}

/// A thread, by its IDs in the recorder's pid namespace. Both are 0 for a task outside of it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct TaskId {
    /// The process.
    pub pid: u32,
    /// The thread.
    pub tid: u32,
}

/// An executable mapping.
#[derive(Clone, Copy, Debug)]
pub struct Mmap<'a> {
    /// The process, or `None` for the kernel and its modules.
    pub pid: Option<u32>,
    /// When.
    pub time: u64,
    /// The first address.
    pub start: u64,
    /// The length in bytes.
    pub len: u64,
    /// The file offset that `start` maps.
    pub offset: u64,
    /// The file's path in the process's mount namespace, or a name such as `[vdso]`.
    pub path: &'a [u8],
    /// The major and minor number of the file's device, or zeros.
    pub device: (u32, u32),
    /// The file's inode, or 0.
    pub inode: u64,
    /// What tells the files apart that have had this inode, or 0.
    pub generation: u32,
    /// The file's build ID, or nothing.
    pub build_id: &'a [u8],
}

/// An `AUX` record.
#[derive(Clone, Copy, Debug)]
pub struct AuxFragment {
    /// The position in the buffer's endless stream at which the trace ends.
    pub end: u64,
    /// Its length. In an overwrite buffer, less may have survived.
    pub size: u64,
    /// `PERF_AUX_FLAG_*` bits.
    pub flags: u64,
    /// When it ended.
    pub time: u64,
    /// Where, if the record says.
    pub cpu: Option<u32>,
    /// The task that was running then, if the record says.
    pub task: Option<TaskId>,
}

impl AuxFragment {
    /// The format of CoreSight frames.
    pub const FRAMES: u8 = 0;
    /// The format of one CoreSight source's own stream.
    pub const RAW: u8 = 1;

    /// The field `PERF_AUX_FLAG_PMU_FORMAT_TYPE_MASK`.
    pub fn format(&self) -> u8 {
        (self.flags >> 8) as u8
    }

    /// Whether a full buffer stopped the trace at its end.
    pub fn is_truncated(&self) -> bool {
        self.flags & u64::from(perf_event_open_sys::bindings::PERF_AUX_FLAG_TRUNCATED) != 0
    }
}

/// The payload of an `AUXTRACE` record.
#[derive(Clone, Copy, Debug)]
pub struct TracePiece<'a> {
    /// The buffer that it came from.
    pub queue: AuxQueue,
    /// Its position in that buffer's endless stream.
    pub offset: u64,
    /// The TSC when it was read, which is later than all of its trace.
    pub reference_tsc: u64,
    /// The conversion of its timestamps.
    pub clock: Option<TscClock>,
    /// The trace, with up to 7 bytes of padding.
    pub bytes: &'a [u8],
}
