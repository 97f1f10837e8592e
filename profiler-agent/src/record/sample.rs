//! `PERF_RECORD_SAMPLE`, in the order that `perf_output_sample` in kernel/events/core.c writes it.

use perf_event_open_sys::bindings as abi;
use profiler_ebpf::annotation::{Annotation, MAX_FRAMES};

use super::parse::task;
use super::{AuxQueue, Cursor, Event, Header, Layout, Malformed, TaskId, TscClock};

/// A little-endian runtime address, in place in its record.
pub type Address = [u8; 8];

/// A sample, with what its event or its annotation adds.
#[derive(Clone, Copy, Debug)]
pub struct Sample<'a> {
    /// The event that overflowed.
    pub event: &'a Event,
    /// The interrupted thread.
    pub task: TaskId,
    /// When.
    pub time: u64,
    /// How much of the event the sample stands for.
    pub period: u64,
    /// The thread's name, where the sample has it.
    pub comm: Option<&'a [u8]>,
    /// The thread's cgroup, where the sample has it.
    pub cgroup_id: Option<u64>,
    /// The interrupted address if it was in the kernel, then return addresses.
    pub kernel_stack: &'a [Address],
    /// The address at which the thread left user space, then return addresses.
    pub user_stack: &'a [Address],
    /// Whether the stack was cut at a limit.
    pub truncated: bool,
    /// The length of the branch stack.
    pub branch_entries: u64,
    /// The hardware trace that led up to the sample.
    pub snapshot: Option<Snapshot<'a>>,
}

/// The `PERF_SAMPLE_AUX` field.
#[derive(Clone, Copy, Debug)]
pub struct Snapshot<'a> {
    /// The buffer that it was copied from, if the stream says.
    pub queue: Option<AuxQueue>,
    /// The conversion of its timestamps.
    pub clock: Option<TscClock>,
    /// When the thread last got its CPU, where the sample has it.
    pub switched_in: Option<u64>,
    /// The last bytes that the buffer held.
    pub bytes: &'a [u8],
}

impl Layout {
    /// The `PERF_SAMPLE_*` bits whose place in a sample is known.
    pub const KNOWN_FIELDS: u64 = ((abi::PERF_SAMPLE_WEIGHT_STRUCT as u64) << 1) - 1;
}

impl<'a> Sample<'a> {
    pub(super) fn parse(
        header: Header,
        body: &'a [u8],
        event: &'a Event,
        queue: Option<AuxQueue>,
        clock: Option<TscClock>,
    ) -> Result<Self, Malformed> {
        let layout = &event.layout;
        let mut fields = Cursor(body);
        let word =
            |fields: &mut Cursor<'_>, field| layout.has(field).then(|| fields.u64()).transpose();

        fields.words(layout.count(abi::PERF_SAMPLE_IDENTIFIER))?;
        let ip = fields.words(layout.count(abi::PERF_SAMPLE_IP))?;
        let task = if layout.has(abi::PERF_SAMPLE_TID) {
            task(&mut fields)?
        } else {
            TaskId::default()
        };
        let time = word(&mut fields, abi::PERF_SAMPLE_TIME)?.unwrap_or(0);
        let unused = abi::PERF_SAMPLE_ADDR
            | abi::PERF_SAMPLE_ID
            | abi::PERF_SAMPLE_STREAM_ID
            | abi::PERF_SAMPLE_CPU;
        fields.words(layout.count(unused))?;
        let period = word(&mut fields, abi::PERF_SAMPLE_PERIOD)?.unwrap_or(event.period);
        if layout.has(abi::PERF_SAMPLE_READ) {
            skip_read_values(&mut fields, layout.read_format)?;
        }
        let depth = word(&mut fields, abi::PERF_SAMPLE_CALLCHAIN)?.unwrap_or(0);
        let (mut kernel_stack, mut user_stack) = split_callchain(fields.words(depth)?);
        match header.mode() {
            abi::PERF_RECORD_MISC_KERNEL if kernel_stack.is_empty() => kernel_stack = ip,
            abi::PERF_RECORD_MISC_USER if user_stack.is_empty() => user_stack = ip,
            _ => {}
        }
        let raw_size = if layout.has(abi::PERF_SAMPLE_RAW) {
            fields.u32()?
        } else {
            0
        };
        let raw = fields.bytes(raw_size.into())?;
        let branch_entries = word(&mut fields, abi::PERF_SAMPLE_BRANCH_STACK)?.unwrap_or(0);

        let mut snapshot = None;
        if layout.has(abi::PERF_SAMPLE_AUX) {
            skip_to_aux(&mut fields, layout, branch_entries)?;
            let size = fields.u64()?;
            let bytes = fields.bytes(size)?;
            snapshot = (size != 0).then_some(Snapshot {
                queue,
                clock,
                switched_in: None,
                bytes,
            });
        }

        let truncated = kernel_stack.len() + user_stack.len() == MAX_FRAMES;
        let mut sample = Self {
            event,
            task,
            time,
            period,
            comm: None,
            cgroup_id: None,
            kernel_stack,
            user_stack,
            truncated,
            branch_entries,
            snapshot,
        };
        if event.annotated {
            sample.annotate(Cursor(raw))?;
        }
        Ok(sample)
    }

    fn annotate(&mut self, mut raw: Cursor<'a>) -> Result<(), Malformed> {
        let fixed = raw.bytes(size_of::<Annotation>() as u64)?;
        let annotation: Annotation = bytemuck::pod_read_unaligned(fixed);
        let comm =
            &fixed[std::mem::offset_of!(Annotation, comm)..][..size_of_val(&annotation.comm)];
        self.comm = Some(Cursor(comm).text());
        self.period = annotation.period;
        self.cgroup_id = Some(annotation.cgroup_id);
        self.kernel_stack = raw.words(annotation.kernel_frames.into())?;
        self.user_stack = raw.words(annotation.user_frames.into())?;
        self.truncated = self.kernel_stack.len().max(self.user_stack.len()) == MAX_FRAMES;
        if let Some(snapshot) = &mut self.snapshot {
            // NTP slews CLOCK_MONOTONIC by up to 1/2000 against the perf clock. Err on the late side.
            let on_cpu = annotation
                .ktime_ns
                .saturating_sub(annotation.switched_in_ns);
            snapshot.switched_in = Some(self.time.saturating_sub(on_cpu - on_cpu / 1024));
        }
        Ok(())
    }
}

/// Returns the kernel and the user part. Each context begins with a marker.
fn split_callchain(chain: &[Address]) -> (&[Address], &[Address]) {
    let (mut kernel, mut user): (&[Address], &[Address]) = (&[], &[]);
    for context in chain.chunk_by(|_, next| u64::from_le_bytes(*next) < abi::PERF_CONTEXT_MAX) {
        match u64::from_le_bytes(context[0]) {
            abi::PERF_CONTEXT_KERNEL => kernel = &context[1..],
            abi::PERF_CONTEXT_USER => user = &context[1..],
            _ => {}
        }
    }
    (kernel, user)
}

fn skip_read_values(fields: &mut Cursor<'_>, format: u64) -> Result<(), Malformed> {
    let count = |bits: u32| u64::from((format & u64::from(bits)).count_ones());
    let times = count(abi::PERF_FORMAT_TOTAL_TIME_ENABLED | abi::PERF_FORMAT_TOTAL_TIME_RUNNING);
    let members = if count(abi::PERF_FORMAT_GROUP) == 1 {
        fields.u64()?
    } else {
        1
    };
    fields.words(times)?;
    fields
        .words(members.saturating_mul(1 + count(abi::PERF_FORMAT_ID | abi::PERF_FORMAT_LOST)))
        .map(drop)
}

/// Skips from just after the branch stack's length to the last field.
fn skip_to_aux(
    fields: &mut Cursor<'_>,
    layout: &Layout,
    branch_entries: u64,
) -> Result<(), Malformed> {
    let registers = |fields: &mut Cursor<'_>, field, mask: u64| -> Result<(), Malformed> {
        // An ABI of 0 means that there were none to take.
        if layout.has(field) && fields.u64()? != 0 {
            fields.words(mask.count_ones().into())?;
        }
        Ok(())
    };
    // The kernel writes no index where the driver gave no branch stack.
    if branch_entries != 0 {
        let option = |bit: u32| u64::from(layout.branch_sample_type & u64::from(bit) != 0);
        fields.words(option(abi::PERF_SAMPLE_BRANCH_HW_INDEX))?;
        fields
            .words(branch_entries.saturating_mul(3 + option(abi::PERF_SAMPLE_BRANCH_COUNTERS)))?;
    }
    registers(fields, abi::PERF_SAMPLE_REGS_USER, layout.regs_user)?;
    if layout.has(abi::PERF_SAMPLE_STACK_USER) {
        let size = fields.u64()?;
        fields.bytes(size)?;
        fields.words((size != 0).into())?;
    }
    fields.words(
        layout
            .count(abi::PERF_SAMPLE_WEIGHT | abi::PERF_SAMPLE_WEIGHT_STRUCT)
            .min(1),
    )?;
    fields.words(layout.count(abi::PERF_SAMPLE_DATA_SRC | abi::PERF_SAMPLE_TRANSACTION))?;
    registers(fields, abi::PERF_SAMPLE_REGS_INTR, layout.regs_intr)?;
    let page_sizes = abi::PERF_SAMPLE_DATA_PAGE_SIZE | abi::PERF_SAMPLE_CODE_PAGE_SIZE;
    fields
        .words(layout.count(abi::PERF_SAMPLE_PHYS_ADDR | abi::PERF_SAMPLE_CGROUP | page_sizes))
        .map(drop)
}
