//! What the fields of a `PERF_RECORD_SAMPLE` mean.

use perf_event_open_sys::bindings as abi;
use profiler_ebpf::annotation::{Annotation, MAX_KERNEL_FRAMES};
use profiler_ebpf::unwind::End;

use super::spe::Operation;
use super::{
    AuxQueue, ByteOrder, Cursor, Event, Events, Fields, Header, Malformed, Mark, Occasion, Record,
    TaskId, TscClock, UserStack,
};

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

/// When a thread got its CPU, if by the perf `time` it had had it for `on_cpu` of `CLOCK_MONOTONIC`.
/// NTP slews that by up to 1/2000 against the perf clock, so this errs on the late side.
pub fn switched_in(time: u64, on_cpu: u64) -> u64 {
    time.saturating_sub(on_cpu - on_cpu / 1024)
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
    /// The thread's real user ID, where the sample has it.
    pub uid: Option<u32>,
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
    /// What SPE saw of the operation, if the sample is one of its records.
    pub operation: Option<&'a Operation>,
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

impl Events {
    pub(super) fn sample<'a>(
        &'a self,
        header: Header,
        body: &'a [u8],
    ) -> Result<Record<'a>, Malformed> {
        let (event, queue) = self.of_sample(body, ByteOrder::Little)?;
        let fields = Fields::locate(body, &event.layout, ByteOrder::Little)?;
        if self.has_unknown_settings && !fields.fill_record {
            return Err(Malformed::UnknownLayout);
        }
        let word = |field: &[[u8; 8]]| field.first().copied().map(u64::from_le_bytes);
        let task = word(fields.task).unwrap_or(0);
        let (kernel_stack, user_stack) = self.stacks(header, event, &fields);
        let task = TaskId {
            pid: task as u32,
            tid: (task >> 32) as u32,
        };
        let mut sample = Sample {
            cpu: word(fields.cpu).map(|cpu| cpu as u32),
            period: word(fields.period).unwrap_or(event.period),
            kernel_stack,
            user_stack,
            branch_stack: fields.branch_stack,
            snapshot: (!fields.aux.is_empty()).then_some(Snapshot {
                queue,
                clock: self.clock,
                switched_in: None,
                bytes: fields.aux,
            }),
            ..Sample::bare(event, task, word(fields.time).unwrap_or(0))
        };
        if !event.annotated {
            return Ok(Record::Sample(sample));
        }
        let mark = sample.annotate(Cursor(fields.raw))?;
        Ok(match bytemuck::checked::try_cast(mark.occasion) {
            Ok(Occasion::Sample) => Record::Sample(sample),
            Ok(occasion) => Record::Marked {
                sample,
                occasion,
                mark,
                trigger: self.triggers.get(usize::from(mark.trigger)),
            },
            Err(_) => return Err(Malformed::UnknownLayout),
        })
    }

    /// What only a recording's samples have: the cookie that stands for user frames which come
    /// later, and the ID and value of each counter that was read.
    pub fn sample_extras<'a>(
        &self,
        record: &'a [u8],
    ) -> Result<(Option<u64>, impl Iterator<Item = (u64, u64)> + use<'a>), Malformed> {
        let body = record.get(Header::SIZE..).ok_or(Malformed::TooShort)?;
        let layout = &self.of_sample(body, ByteOrder::Little)?.0.layout;
        let fields = Fields::locate(body, layout, ByteOrder::Little)?;
        Ok((
            Callchain::split(fields.callchain, false).cookie,
            fields.counters(layout),
        ))
    }

    fn stacks<'a>(
        &self,
        header: Header,
        event: &Event,
        fields: &Fields<'a>,
    ) -> (&'a [Address], UserStack<'a>) {
        let in_kernel = header.mode() == abi::PERF_RECORD_MISC_KERNEL;
        let mut chain = Callchain::split(fields.callchain, in_kernel);
        match header.mode() {
            abi::PERF_RECORD_MISC_KERNEL if chain.kernel.is_empty() => chain.kernel = fields.ip,
            abi::PERF_RECORD_MISC_USER if chain.user.is_empty() => chain.user = fields.ip,
            _ => {}
        }
        let (layout, (abi, registers)) = (&event.layout, fields.user_registers);
        let is_copied =
            layout.has(abi::PERF_SAMPLE_REGS_USER) && layout.has(abi::PERF_SAMPLE_STACK_USER);
        if is_copied && (abi == 0 || !self.foreign_registers) {
            return (
                chain.kernel,
                UserStack::copied(abi, registers, layout.regs_user, fields.user_stack),
            );
        }
        let end = match chain.cookie {
            Some(_) => Some(End::Unreadable),
            None if is_copied && chain.user.len() <= 1 => Some(End::NoRules),
            // perf's limit is for both halves together.
            None => {
                (chain.kernel.len() + chain.user.len() == MAX_KERNEL_FRAMES).then_some(End::Depth)
            }
        };
        let user = UserStack {
            frames: chain.user,
            end,
            ..UserStack::default()
        };
        (chain.kernel, user)
    }
}

impl<'a> Sample<'a> {
    /// One that has nothing else.
    pub fn bare(event: &'a Event, task: TaskId, time: u64) -> Self {
        Self {
            event,
            task,
            time,
            cpu: None,
            period: event.period,
            comm: None,
            cgroup_id: None,
            uid: None,
            monotonic_ns: None,
            kernel_stack: &[],
            user_stack: UserStack::default(),
            branch_stack: BranchStack::default(),
            snapshot: None,
            operation: None,
        }
    }

    /// Takes the user frames that the kernel deferred. It gives them a limit of their own.
    pub fn complete(&mut self, frames: &'a [Address]) {
        self.user_stack = UserStack {
            frames,
            end: (frames.len() == MAX_KERNEL_FRAMES).then_some(End::Depth),
            ..UserStack::default()
        };
    }

    fn annotate(&mut self, mut raw: Cursor<'a>) -> Result<Mark, Malformed> {
        if raw.0.len() < size_of::<Annotation>() {
            return raw
                .bytes(size_of::<Mark>() as u64)
                .map(bytemuck::pod_read_unaligned);
        }
        let fixed = raw.bytes(size_of::<Annotation>() as u64)?;
        let annotation: Annotation = bytemuck::pod_read_unaligned(fixed);
        let comm =
            &fixed[std::mem::offset_of!(Annotation, comm)..][..size_of_val(&annotation.comm)];
        self.comm = Some(Cursor(comm).text());
        self.period = annotation.period;
        self.cgroup_id = Some(annotation.cgroup_id);
        self.uid = Some(annotation.mark.uid);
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
        let on_cpu = annotation
            .ktime_ns
            .saturating_sub(annotation.switched_in_ns);
        let switched_in = Some(switched_in(self.time, on_cpu));
        self.branch_stack.unbroken_since = switched_in;
        if let Some(snapshot) = &mut self.snapshot {
            snapshot.switched_in = switched_in;
        }
        Ok(annotation.mark)
    }
}

/// The parts of `PERF_SAMPLE_CALLCHAIN` that are about the host.
#[derive(Default)]
struct Callchain<'a> {
    kernel: &'a [Address],
    user: &'a [Address],
    cookie: Option<u64>,
}

impl<'a> Callchain<'a> {
    /// Each context begins with a marker, except in the files of some tools.
    fn split(chain: &'a [Address], in_kernel: bool) -> Self {
        let (mut parts, value) = (Self::default(), |address: &Address| {
            u64::from_le_bytes(*address)
        });
        for context in chain.chunk_by(|_, next| value(next) < abi::PERF_CONTEXT_MAX) {
            match value(&context[0]) {
                abi::PERF_CONTEXT_KERNEL => parts.kernel = &context[1..],
                abi::PERF_CONTEXT_USER => parts.user = &context[1..],
                abi::PERF_CONTEXT_USER_DEFERRED => parts.cookie = context.get(1).map(value),
                abi::PERF_CONTEXT_MAX.. => {}
                leaf if in_kernel => {
                    // A kernel has the upper half of 64 bits, or the top gigabytes of 32.
                    let start = if leaf >> 63 == 1 {
                        1 << 63
                    } else {
                        leaf & !0x3fff_ffff
                    };
                    let depth = context
                        .iter()
                        .take_while(|frame| value(frame) >= start)
                        .count();
                    (parts.kernel, parts.user) = context.split_at(depth);
                }
                _ => parts.user = context,
            }
        }
        parts
    }
}
