//! The fields of live records, as the kernel is asked for them and as the parser is told of them.

use perf_event_open_sys::bindings::{self as abi, perf_event_attr as Attr};

use super::{Lbr, SampledEvent};
use crate::record::{Event, Layout};

const COMMON_FIELDS: u32 =
    abi::PERF_SAMPLE_IDENTIFIER | abi::PERF_SAMPLE_TID | abi::PERF_SAMPLE_TIME;
/// All general registers. On x86-64 the kernel refuses the data segment registers.
const REGISTERS: u64 = if cfg!(target_arch = "aarch64") {
    (1 << 33) - 1
} else {
    0xff_0fff
};
/// What a record has room for, besides its annotation.
const RECORD_ROOM: u32 = 62 << 10;
/// Trace gives way before a copied stack gets smaller than this.
const LEAST_STACK: u32 = 16 << 10;

/// The records of one software event.
#[derive(Clone, Debug)]
pub struct Format {
    event: SampledEvent,
    is_output: bool,
    copies_stack: bool,
    trace_bytes: u32,
    /// The branch stack that follows each, in a record of the sampled event.
    pub lbr: Option<Lbr>,
}

impl Format {
    /// The bpf-output event for samples of `event`.
    pub fn samples(event: &SampledEvent, copies_stack: bool, lbr: Option<Lbr>) -> Self {
        Self {
            event: event.clone(),
            is_output: true,
            copies_stack: copies_stack && event.spe.is_none(),
            trace_bytes: 0,
            lbr,
        }
    }

    /// The dummy event for process life.
    pub fn sideband() -> Self {
        Self {
            is_output: false,
            ..Self::samples(&SampledEvent::default(), false, None)
        }
    }

    /// The same, as a member of a trace group.
    pub fn with_trace(&self, trace_bytes: u32) -> Self {
        Self {
            trace_bytes,
            ..self.clone()
        }
    }

    /// The size of a sample with a deep stack.
    pub fn large_sample(&self) -> usize {
        (1024 + self.stack_bytes() + self.trace_bytes) as usize
            + self.lbr.map_or(0, |_| Lbr::RECORD_BYTES)
    }

    pub fn attr(&self) -> Attr {
        let layout = self.layout();
        let mut attr = Attr {
            type_: abi::PERF_TYPE_SOFTWARE,
            config: if self.is_output {
                abi::PERF_COUNT_SW_BPF_OUTPUT
            } else {
                abi::PERF_COUNT_SW_DUMMY
            }
            .into(),
            sample_type: layout.sample_type,
            sample_regs_user: layout.regs_user,
            sample_stack_user: self.stack_bytes(),
            aux_sample_size: self.trace_bytes,
            ..Attr::default()
        };
        attr.sample_period = 1;
        attr.set_sample_id_all(1);
        attr
    }

    pub fn event(&self) -> Event {
        Event {
            name: self.event.name.clone(),
            config: self.event.config(),
            layout: self.layout(),
            counts_time: self.event.counts_time(),
            period: 0,
            annotated: self.is_output,
        }
    }

    /// The records of the sampled event itself, if it writes any.
    pub fn branch_event(&self) -> Option<Event> {
        let fields = COMMON_FIELDS | abi::PERF_SAMPLE_CPU | abi::PERF_SAMPLE_BRANCH_STACK;
        let mut event = self.lbr.map(|_| self.event())?;
        (event.layout.sample_type, event.annotated) = (fields.into(), false);
        Some(event)
    }

    fn layout(&self) -> Layout {
        let fields = [
            (self.is_output, abi::PERF_SAMPLE_RAW),
            (
                self.copies_stack,
                abi::PERF_SAMPLE_REGS_USER | abi::PERF_SAMPLE_STACK_USER,
            ),
            (self.trace_bytes != 0, abi::PERF_SAMPLE_AUX),
            (
                self.lbr.is_some() || self.event.spe.is_some(),
                abi::PERF_SAMPLE_CPU,
            ),
        ];
        let fields = fields
            .iter()
            .filter(|(is_wanted, _)| *is_wanted)
            .fold(COMMON_FIELDS, |all, (_, field)| all | field);
        Layout {
            sample_type: fields.into(),
            regs_user: if self.copies_stack { REGISTERS } else { 0 },
            // For the stages that get the sample once it has its branch stack.
            branch_sample_type: self.lbr.map_or(0, Lbr::sample_type),
            sample_id_all: true,
            ..Layout::default()
        }
    }

    fn stack_bytes(&self) -> u32 {
        if self.copies_stack {
            (RECORD_ROOM - self.trace_bytes).max(LEAST_STACK) & !7
        } else {
            0
        }
    }
}
