//! The events of a stream, and how a record is matched to its event.

use std::sync::Arc;

use foldhash::HashMap;
use perf_event_open_sys::bindings as abi;

use super::{ByteOrder, Cursor, Malformed, TscClock};

/// The parts of a `perf_event_attr` that decide where a record's fields are.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Layout {
    /// `PERF_SAMPLE_*` bits.
    pub sample_type: u64,
    /// `PERF_FORMAT_*` bits.
    pub read_format: u64,
    /// `PERF_SAMPLE_BRANCH_*` bits.
    pub branch_sample_type: u64,
    /// A bit for each register in `PERF_SAMPLE_REGS_USER`.
    pub regs_user: u64,
    /// A bit for each register in `PERF_SAMPLE_REGS_INTR`.
    pub regs_intr: u64,
    /// Whether records other than samples end in a trailer.
    pub sample_id_all: bool,
}

impl Layout {
    pub(super) fn has(&self, field: u32) -> bool {
        self.sample_type & u64::from(field) != 0
    }

    /// How many of `fields` a record has.
    pub(super) fn count(&self, fields: u32) -> u64 {
        (self.sample_type & u64::from(fields)).count_ones().into()
    }

    /// Where the trailer begins in the `body` of a record other than a sample.
    pub(super) fn trailer_start(&self, body: &[u8]) -> Result<usize, Malformed> {
        let words = self.count(
            abi::PERF_SAMPLE_TID
                | abi::PERF_SAMPLE_TIME
                | abi::PERF_SAMPLE_ID
                | abi::PERF_SAMPLE_STREAM_ID
                | abi::PERF_SAMPLE_CPU
                | abi::PERF_SAMPLE_IDENTIFIER,
        );
        let size = 8 * words as usize * usize::from(self.sample_id_all);
        body.len().checked_sub(size).ok_or(Malformed::TooShort)
    }

    /// The word of a sample that holds its ID.
    fn id_in_sample(&self) -> Option<u64> {
        let before = abi::PERF_SAMPLE_IP
            | abi::PERF_SAMPLE_TID
            | abi::PERF_SAMPLE_TIME
            | abi::PERF_SAMPLE_ADDR;
        self.id_position(before)
    }

    /// The word of a trailer that holds its ID, counted from the end.
    fn id_in_trailer(&self) -> Option<u64> {
        self.id_position(abi::PERF_SAMPLE_STREAM_ID | abi::PERF_SAMPLE_CPU)
            .filter(|_| self.sample_id_all)
    }

    fn id_position(&self, fields_between: u32) -> Option<u64> {
        if self.has(abi::PERF_SAMPLE_IDENTIFIER) {
            Some(0)
        } else {
            self.has(abi::PERF_SAMPLE_ID)
                .then(|| self.count(fields_between))
        }
    }
}

/// One kind of sample, over all the CPUs or threads that it was opened on.
#[derive(Clone, Debug, Default)]
pub struct Event {
    /// The name as perf spells it.
    pub name: Arc<str>,
    /// Its type and config.
    pub config: (u32, u64),
    /// The layout of its records.
    pub layout: Layout,
    /// Whether its period is in nanoseconds.
    pub counts_time: bool,
    /// The period of a sample that does not carry one.
    pub period: u64,
    /// Whether `PERF_SAMPLE_RAW` holds the sampler's annotation.
    pub annotated: bool,
}

/// An AUX buffer. Each has a decoder state of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AuxQueue {
    /// Its number in the stream: `idx` of `ID_INDEX` and `AUXTRACE`.
    pub index: u32,
    /// The CPU whose trace it holds, or `None` if it follows one thread.
    pub cpu: Option<u32>,
    /// The thread that was traced, with its children if `cpu` is set. `None` means every task.
    pub tid: Option<u32>,
}

/// What is needed to parse the records of one stream.
#[derive(Clone, Debug, Default)]
pub struct Events {
    events: Vec<Event>,
    by_id: HashMap<u64, usize>,
    queues: HashMap<u64, AuxQueue>,
    /// The conversion of trace timestamps.
    pub clock: Option<TscClock>,
    /// Whether mmap records may hold build IDs. Some kernels leave the flag that says so set in the
    /// records of every event once one event has asked for it, so the flag alone proves nothing.
    pub build_ids: bool,
    /// Whether sampled registers are those of a machine whose stacks cannot be unwound.
    pub foreign_registers: bool,
    /// Whether an event has settings that are newer than this version. They may be harmless, so
    /// samples are refused only if they are longer than their known fields.
    pub has_unknown_settings: bool,
    /// The name of each trigger.
    pub triggers: Vec<Arc<str>>,
    is_ambiguous: bool,
}

impl Events {
    /// Adds an event, and returns its index.
    pub fn add(&mut self, event: Event) -> usize {
        let positions = |event: &Event| (event.layout.id_in_sample(), event.layout.id_in_trailer());
        self.is_ambiguous |= self.events.first().is_some_and(|first| {
            positions(first) != positions(&event) || positions(first).0.is_none()
        });
        self.events.push(event);
        self.events.len() - 1
    }

    /// Says that records with `id` belong to the event at `index`.
    pub fn bind(&mut self, id: u64, index: usize) {
        self.by_id.insert(id, index);
    }

    /// Says that the trace in samples with `id` comes from `queue`.
    pub fn route(&mut self, id: u64, queue: AuxQueue) {
        self.queues.insert(id, queue);
    }

    /// The events, in the order that they were added.
    pub fn list(&mut self) -> &mut [Event] {
        &mut self.events
    }

    /// Whether every record can be matched to its event.
    pub fn can_be_told_apart(&self) -> bool {
        !self.is_ambiguous
    }

    /// The index of the event that `id` belongs to.
    pub fn index_of(&self, id: u64) -> Option<usize> {
        self.by_id.get(&id).copied()
    }

    /// The event at `index`.
    pub fn get(&self, index: usize) -> Option<&Event> {
        self.events.get(index)
    }

    /// The event and the AUX queue of the sample with this `body`.
    pub(super) fn of_sample(
        &self,
        body: &[u8],
        order: ByteOrder,
    ) -> Result<(&Event, Option<AuxQueue>), Malformed> {
        let first = self.events.first().ok_or(Malformed::UnknownEvent(0))?;
        let Some(position) = first.layout.id_in_sample() else {
            return Ok((first, None));
        };
        let mut fields = Cursor(body);
        fields.words(position)?;
        let id = order.u64(&mut fields)?;
        let event = match self.by_id.get(&id) {
            Some(&index) => &self.events[index],
            // perf gives the ID 0 to records that it makes up.
            None if id == 0 || self.events.len() == 1 => first,
            None => return Err(Malformed::UnknownEvent(id)),
        };
        Ok((event, self.queues.get(&id).copied()))
    }

    /// The layout of the trailer of any other kernel record.
    pub(super) fn of_trailer(&self, body: &[u8], order: ByteOrder) -> Layout {
        let first = self
            .events
            .first()
            .map(|event| event.layout)
            .unwrap_or_default();
        let layout = || {
            let word = body
                .as_rchunks()
                .1
                .iter()
                .nth_back(first.id_in_trailer()? as usize)?;
            Some(self.events[self.index_of(order.word(*word))?].layout)
        };
        layout().unwrap_or(first)
    }
}
