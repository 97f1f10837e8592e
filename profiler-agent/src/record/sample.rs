//! `PERF_RECORD_SAMPLE`, in the order that `perf_output_sample` in kernel/events/core.c writes it.

use perf_event_open_sys::bindings as abi;
use profiler_ebpf::annotation::{Annotation, MAX_KERNEL_FRAMES};
use profiler_ebpf::unwind::End;

use super::parse::task;
use super::{AuxQueue, Cursor, Event, Header, Layout, Malformed, TaskId, TscClock, UserStack};

/// A little-endian runtime address, in place in its record.
pub type Address = [u8; 8];

/// An address within each frame's instruction. A return address may be the first of the next
/// function, so a caller is known by the byte before it.
pub fn instructions(chain: &[Address]) -> impl Iterator<Item = u64> {
    chain
        .iter()
        .enumerate()
        .map(|(depth, address)| u64::from_le_bytes(*address).wrapping_sub((depth != 0).into()))
}

/// A sample, with what its event or its annotation adds.
#[derive(Clone, Copy, Debug)]
pub struct Sample<'a> {
    /// The event that overflowed.
    pub event: &'a Event,
    /// The interrupted thread.
    pub task: TaskId,
    /// When.
    pub time: u64,
    /// Where, if the sample says.
    pub cpu: Option<u32>,
    /// How much of the event the sample stands for.
    pub period: u64,
    /// The thread's name, where the sample has it.
    pub comm: Option<&'a [u8]>,
    /// The thread's cgroup, where the sample has it.
    pub cgroup_id: Option<u64>,
    /// Its time by `CLOCK_MONOTONIC`, where the sample has it.
    pub monotonic_ns: Option<u64>,
    /// The interrupted address if it was in the kernel, then return addresses.
    pub kernel_stack: &'a [Address],
    /// The rest of the stack.
    pub user_stack: UserStack<'a>,
    /// The last branches.
    pub branch_stack: BranchStack<'a>,
    /// The hardware trace that led up to the sample.
    pub snapshot: Option<Snapshot<'a>>,
}

/// The `PERF_SAMPLE_BRANCH_STACK` field. The event's `branch_sample_type` says what it records.
#[derive(Clone, Copy, Debug, Default)]
pub struct BranchStack<'a> {
    /// `from`, `to` and the flags of each branch, newest first.
    pub entries: &'a [[Address; 3]],
    /// The hardware's index of the newest, where the event asked for it.
    pub hardware_index: Option<u64>,
    /// Since when the thread's entries have been neither wiped nor lost, where the source knows.
    pub unbroken_since: Option<u64>,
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
        fields.words(
            layout.count(abi::PERF_SAMPLE_ADDR | abi::PERF_SAMPLE_ID | abi::PERF_SAMPLE_STREAM_ID),
        )?;
        let cpu = word(&mut fields, abi::PERF_SAMPLE_CPU)?.map(|cpu| cpu as u32);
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
        let branches = word(&mut fields, abi::PERF_SAMPLE_BRANCH_STACK)?.unwrap_or(0);
        let branch_stack = branch_stack(&mut fields, layout, branches)?;

        // perf's limit is for both halves together.
        let end =
            (kernel_stack.len() + user_stack.len() == MAX_KERNEL_FRAMES).then_some(End::Depth);
        let mut user_stack = UserStack {
            frames: user_stack,
            end,
            ..UserStack::default()
        };
        let mut snapshot = None;
        if layout.has(abi::PERF_SAMPLE_STACK_USER | abi::PERF_SAMPLE_AUX) {
            user_stack = copied_stack(&mut fields, layout)?.unwrap_or(user_stack);
        }
        if layout.has(abi::PERF_SAMPLE_AUX) {
            skip_to_aux(&mut fields, layout)?;
            let size = fields.u64()?;
            let bytes = fields.bytes(size)?;
            snapshot = (size != 0).then_some(Snapshot {
                queue,
                clock,
                switched_in: None,
                bytes,
            });
        }

        let mut sample = Self {
            event,
            task,
            time,
            period,
            comm: None,
            cgroup_id: None,
            monotonic_ns: None,
            kernel_stack,
            user_stack,
            branch_stack,
            cpu,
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
        self.monotonic_ns = Some(annotation.ktime_ns);
        self.kernel_stack = raw.words(annotation.kernel_frames.into())?;
        if self.kernel_stack.len() == MAX_KERNEL_FRAMES {
            self.user_stack = UserStack {
                end: Some(End::Depth),
                ..UserStack::default()
            };
        } else if !self.event.layout.has(abi::PERF_SAMPLE_STACK_USER) {
            self.user_stack = UserStack::annotated(&annotation, &mut raw)?;
        }
        // NTP slews CLOCK_MONOTONIC by up to 1/2000 against the perf clock. Err on the late side.
        let on_cpu = annotation
            .ktime_ns
            .saturating_sub(annotation.switched_in_ns);
        let switched_in = Some(self.time.saturating_sub(on_cpu - on_cpu / 1024));
        self.branch_stack.unbroken_since = switched_in;
        if let Some(snapshot) = &mut self.snapshot {
            snapshot.switched_in = switched_in;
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

/// Reads from just after the branch stack's length.
fn branch_stack<'a>(
    fields: &mut Cursor<'a>,
    layout: &Layout,
    count: u64,
) -> Result<BranchStack<'a>, Malformed> {
    let has = |bit: u32| layout.branch_sample_type & u64::from(bit) != 0;
    // The kernel writes no index where the driver gave no branch stack. An empty call stack has one.
    let is_call_stack =
        layout.has(abi::PERF_SAMPLE_BRANCH_STACK) && has(abi::PERF_SAMPLE_BRANCH_CALL_STACK);
    let is_given = count != 0 || is_call_stack && !fields.0.is_empty();
    let hardware_index = (is_given && has(abi::PERF_SAMPLE_BRANCH_HW_INDEX))
        .then(|| fields.u64())
        .transpose()?;
    let entries = fields.words(count.saturating_mul(3))?.as_chunks().0;
    fields.words(if has(abi::PERF_SAMPLE_BRANCH_COUNTERS) {
        count
    } else {
        0
    })?;
    Ok(BranchStack {
        entries,
        hardware_index,
        unbroken_since: None,
    })
}

/// The ABI and the values of a register set. An ABI of 0 means that there were none to take.
fn registers<'a>(
    fields: &mut Cursor<'a>,
    is_present: bool,
    mask: u64,
) -> Result<(u64, &'a [Address]), Malformed> {
    let abi = if is_present { fields.u64()? } else { 0 };
    Ok((
        abi,
        fields.words(if abi == 0 {
            0
        } else {
            mask.count_ones().into()
        })?,
    ))
}

/// `PERF_SAMPLE_REGS_USER` and `PERF_SAMPLE_STACK_USER`, if the sample has both.
fn copied_stack<'a>(
    fields: &mut Cursor<'a>,
    layout: &Layout,
) -> Result<Option<UserStack<'a>>, Malformed> {
    let has_registers = layout.has(abi::PERF_SAMPLE_REGS_USER);
    let (abi, registers) = registers(fields, has_registers, layout.regs_user)?;
    if !layout.has(abi::PERF_SAMPLE_STACK_USER) {
        return Ok(None);
    }
    let room = fields.u64()?;
    let mut dump = Cursor(fields.bytes(room)?);
    let dump = dump.bytes(if room == 0 { 0 } else { fields.u64()? })?;
    Ok(has_registers.then(|| UserStack::copied(abi, registers, layout.regs_user, dump)))
}

/// Skips from just after the user stack to the last field.
fn skip_to_aux(fields: &mut Cursor<'_>, layout: &Layout) -> Result<(), Malformed> {
    fields.words(
        layout
            .count(abi::PERF_SAMPLE_WEIGHT | abi::PERF_SAMPLE_WEIGHT_STRUCT)
            .min(1),
    )?;
    fields.words(layout.count(abi::PERF_SAMPLE_DATA_SRC | abi::PERF_SAMPLE_TRANSACTION))?;
    registers(
        fields,
        layout.has(abi::PERF_SAMPLE_REGS_INTR),
        layout.regs_intr,
    )?;
    let page_sizes = abi::PERF_SAMPLE_DATA_PAGE_SIZE | abi::PERF_SAMPLE_CODE_PAGE_SIZE;
    fields
        .words(layout.count(abi::PERF_SAMPLE_PHYS_ADDR | abi::PERF_SAMPLE_CGROUP | page_sizes))
        .map(drop)
}
