//! Decodes the CoreSight trace of a recording. That of a capture is in [`live`].
//!
//! Each `AUX` record describes a *fragment*: trace that begins where tracing was turned on, in the
//! format that the record's flags give. Fragments are decoded one by one, in the order of their
//! records, once their bytes have been read.

mod admissions;
mod live;
mod pieces;
mod units;

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use perf_event_open_sys::bindings as abi;

use super::MAX_HELD_BYTES;
use super::consumers::Consumers;
use super::decoder::Decoder;
use super::owners::{Owners, Thread};
use super::worker::Conversion;
use crate::process::Processes;
use crate::profile::namer::Namer;
use crate::record::{AuxFragment, AuxQueue, Record, TscClock};
use crate::trace::TraceError;
use crate::trace::etm::Turn;
pub use admissions::{Admission, Admissions};
pub use live::{Snapshot, ThreadTrace};
use pieces::Pieces;
use units::Units;

/// `PERF_AUXTRACE_CS_ETM`.
pub const KIND: u32 = 3;

const LOSSES: u32 =
    abi::PERF_AUX_FLAG_TRUNCATED | abi::PERF_AUX_FLAG_PARTIAL | abi::PERF_AUX_FLAG_COLLISION;

/// The records that wait for their bytes. With an overwrite buffer, most never get any.
const MAX_WAITING: usize = 1 << 18;

/// What an AUX buffer belongs to.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Buffer {
    Cpu(u32),
    Thread(Option<u32>),
}

/// The stages that decoded trace goes through.
pub struct Stages<'a, 'b> {
    pub owners: &'a mut Owners,
    pub decoder: &'a mut Decoder,
    pub consumers: &'a mut Consumers<'b>,
    pub processes: &'a Processes,
    pub namer: &'a mut Namer,
}

#[derive(Default)]
pub struct CoreSight {
    units: Units,
    buffers: BTreeMap<Buffer, (AuxQueue, Pieces)>,
    waiting: VecDeque<AuxFragment>,
    /// The conversion of timestamps, if they are those of the kernel's clock.
    clock: Option<TscClock>,
    /// The bytes that were left out, for each reason.
    left_out: BTreeMap<String, u64>,
}

impl CoreSight {
    /// Takes the words of `AUXTRACE_INFO`.
    pub fn new(words: &[[u8; 8]]) -> Self {
        let units = Units::read(words).unwrap_or_else(|error| {
            log::warn!("cannot use the description of its CoreSight trace: {error}");
            Units::default()
        });
        for unsupported in units.unsupported().collect::<BTreeSet<_>>() {
            log::warn!("trace is left out: this version cannot decode {unsupported}");
        }
        Self {
            units,
            ..Self::default()
        }
    }

    /// Takes a record if it is about trace, and returns whether it was.
    pub fn add(&mut self, record: &Record<'_>, stages: &mut Stages<'_, '_>) -> bool {
        let mut is_full = false;
        match *record {
            Record::TraceSource { cpu, hardware_id } => self.units.route(cpu, hardware_id),
            Record::Aux(fragment) => self.waiting.push_back(fragment),
            Record::Trace(piece) => {
                stages.namer.profile.totals.trace_bytes += piece.bytes.len() as u64;
                self.clock = piece.clock.filter(|_| self.units.is_timed);
                let queue = piece.queue;
                let buffer = queue.cpu.map_or(Buffer::Thread(queue.tid), Buffer::Cpu);
                let (_, pieces) = self
                    .buffers
                    .entry(buffer)
                    .or_insert((queue, Pieces::default()));
                pieces.push(piece.offset, piece.bytes);
                is_full = pieces.held_bytes() > MAX_HELD_BYTES;
            }
            _ => return false,
        }
        if is_full {
            self.release(stages);
        }
        self.decode_ready(MAX_WAITING, stages);
        true
    }

    /// Decodes all that can be, and warns of what was left out.
    pub fn flush(&mut self, stages: &mut Stages<'_, '_>) {
        self.release(stages);
        if stages
            .namer
            .profile
            .totals
            .trace
            .errors(TraceError::AArch32)
            > 0
        {
            log::warn!("trace is left out: this version cannot decode AArch32");
        }
        for (reason, bytes) in std::mem::take(&mut self.left_out) {
            log::warn!("{bytes} bytes of trace are left out: {reason}");
        }
    }

    fn release(&mut self, stages: &mut Stages<'_, '_>) {
        self.decode_ready(0, stages);
        let buffers = self.buffers.values_mut();
        let unclaimed = buffers.map(|(_, pieces)| pieces.clear()).sum();
        self.leave_out(
            unclaimed,
            "no AUX record describes them, or they repeat a snapshot",
        );
    }

    /// Decodes the fragments whose bytes have been read, and all but the newest `most_waiting`.
    fn decode_ready(&mut self, most_waiting: usize, stages: &mut Stages<'_, '_>) {
        while let Some(&fragment) = self.waiting.front() {
            let buffer = self.buffers.get(&self.buffer_of(&fragment));
            let is_read = buffer.is_some_and(|(_, pieces)| pieces.has_reached(fragment.end));
            if !is_read && fragment.size > 0 && self.waiting.len() <= most_waiting {
                return;
            }
            self.waiting.pop_front();
            self.decode(&fragment, stages);
        }
    }

    fn buffer_of(&self, fragment: &AuxFragment) -> Buffer {
        let cpu = fragment.cpu.map(Buffer::Cpu);
        let cpu = cpu.filter(|buffer| self.buffers.contains_key(buffer));
        cpu.unwrap_or(Buffer::Thread(fragment.task.map(|task| task.tid)))
    }

    fn decode(&mut self, fragment: &AuxFragment, stages: &mut Stages<'_, '_>) {
        let (buffer, format) = (self.buffer_of(fragment), fragment.format());
        let range = fragment.end.saturating_sub(fragment.size)..fragment.end;
        let buffer = self.buffers.get_mut(&buffer);
        let found = buffer.map(|(queue, pieces)| (*queue, pieces.claim(range)));
        let len = found.map_or(0, |(_, bytes)| bytes.len() as u64);
        match (found, self.units.queue(format, fragment.cpu)) {
            (Some((queue, bytes)), Some(mut decoder)) => {
                // Frames may hold the trace of other CPUs, which ran other tasks.
                let own_id = fragment.cpu.and_then(|cpu| self.units.trace_id(cpu));
                let is_own =
                    |id| format == AuxFragment::RAW || queue.cpu.is_none() || Some(id) == own_id;
                stages.owners.forget_threads();
                let mut outcome = decoder.snapshot(bytes, len, |turn| {
                    let is_own = is_own(turn.trace_id());
                    stages.follow(turn, fragment, queue, is_own, self.clock);
                });
                if fragment.flags & u64::from(LOSSES) != 0 {
                    outcome += decoder.loss();
                    stages.consumers.interrupt(None, queue.index, true);
                }
                stages.namer.profile.totals.trace += outcome;
            }
            _ if format > AuxFragment::RAW => {
                self.leave_out(
                    len,
                    &format!("their AUX format, {format:#04x}00, is unknown"),
                );
            }
            _ => self.leave_out(len, "their trace unit is unknown or unsupported"),
        }
        if fragment.flags & u64::from(abi::PERF_AUX_FLAG_OVERWRITE) == 0 {
            self.leave_out(
                fragment.size.saturating_sub(len),
                "they are not in the file",
            );
        }
    }

    fn leave_out(&mut self, bytes: u64, reason: &str) {
        if bytes > 0 {
            let sum = self.left_out.entry(reason.into()).or_default();
            *sum = sum.saturating_add(bytes);
        }
    }
}

impl Stages<'_, '_> {
    /// Decodes a turn as the thread that its context names. Without that, an event that follows a
    /// task has a fragment for each time that the task ran.
    fn follow(
        &mut self,
        turn: Turn<'_>,
        fragment: &AuxFragment,
        queue: AuxQueue,
        is_own: bool,
        clock: Option<TscClock>,
    ) {
        let Some(context) = turn.context() else {
            return;
        };
        let task = turn.thread().map(|tid| self.processes.task(tid));
        let task = task.or(fragment.task.filter(|_| is_own && queue.tid.is_some()));
        let (time, is_kernel) = (fragment.time, context.exception_level > 0);
        let address = if is_kernel { u64::MAX } else { 0 };
        let (processes, namer) = (self.processes, &mut *self.namer);
        let Some(thread) = (self.owners).of_task(task, Some(time..time), address, processes, namer)
        else {
            return;
        };
        self.credit(turn, &thread, queue.index, time, clock);
    }

    /// Decodes a turn of `thread` from a fragment that ended at `end`.
    fn credit(
        &mut self,
        turn: Turn<'_>,
        thread: &Thread,
        queue: u32,
        end: u64,
        clock: Option<TscClock>,
    ) {
        let conversion = clock.map(|clock| Conversion {
            clock,
            near: clock.tsc(end),
        });
        let images = &mut self.namer.images;
        let mut steps = self.decoder.turn(turn, end, conversion, thread, images);
        // Steps before the turn's first timestamp have none.
        let first = steps.iter().map(|step| step.0).find(|&time| time != 0);
        let untimed = steps.iter_mut().take_while(|step| step.0 == 0);
        untimed.for_each(|step| step.0 = first.unwrap_or(end));
        self.consumers.stacks.has_deadlines = first.is_none();
        (self.consumers).steps(thread, queue, &steps, 0..steps.len(), self.namer);
    }
}
