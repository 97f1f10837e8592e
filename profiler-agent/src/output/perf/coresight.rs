//! CoreSight trace in a perf.data file: a raw ETE stream, in which context IDs name the threads.

use perf_event_open_sys::bindings as abi;

use super::records::{Fields, Records};
use crate::profile::ThreadTrace;
use crate::record::{AuxFragment, TscClock};
use crate::trace::etm::Registers;

/// The ID of the event, and its PMU's number in this file.
pub const EVENT_ID: u64 = 2;
pub const PMU: u32 = 9;
/// `contextid` and `timestamp`.
pub const CONFIG: u64 = 1 << 14 | 1 << 28;

const AUXTRACE: u32 = 71;
const AUXTRACE_BYTES: u64 = 48;

/// What has been written.
#[derive(Default)]
pub struct CoreSight {
    /// A made-up CPU for each kind of trace unit, with the length of its stream. Every version of
    /// perf reads that, and it has no limit on trace IDs to mind.
    queues: Vec<(Registers, u64)>,
    /// Where each `AUXTRACE` is among the records.
    positions: Vec<u64>,
    /// The time of the last `AUX` record. Their order must be that of the stream.
    time: u64,
    pub clock: Option<TscClock>,
}

impl CoreSight {
    /// Writes `trace`, to be decoded with the mappings of `time`.
    pub fn write(&mut self, trace: &ThreadTrace<'_>, time: u64, records: &mut Records) {
        let (registers, bytes) = (trace.transcript.registers(), trace.transcript.bytes());
        let queue = self.queues.iter().position(|it| it.0 == registers);
        let queue = queue.unwrap_or_else(|| {
            self.queues.push((registers, 0));
            self.queues.len() - 1
        });
        let (offset, size) = (self.queues[queue].1, bytes.len().next_multiple_of(8));
        self.queues[queue].1 += size as u64;
        (self.time, self.clock) = (self.time.max(time), trace.clock);
        self.positions.push(records.size());
        let reference = self.clock.map_or(0, |clock| clock.tsc(self.time));
        let header = Fields::default()
            .words(&[size as u64, offset, reference])
            .halves(&[queue as u32, u32::MAX, queue as u32, 0]);
        records.write(header.record(AUXTRACE, 0).padded(bytes, size));
        let aux = Fields::default()
            .words(&[offset, bytes.len() as u64, u64::from(AuxFragment::RAW) << 8])
            .halves(&[trace.task.pid, trace.task.tid])
            .words(&[self.time, queue as u64, EVENT_ID]);
        records.write(aux.record(abi::PERF_RECORD_AUX, 0));
    }

    /// The body of `AUXTRACE_INFO`, in version 1 of tools/perf/util/cs-etm.h.
    pub fn info(&self) -> Fields {
        const KIND: u64 = 3;
        const ETE_MAGIC: u64 = 0x5050_5050_5050_5050;
        let units = u64::from(PMU) << 32 | self.queues.len() as u64;
        let start = Fields::default().words(&[KIND, 1, units, 0]);
        let ts_source = self.clock.map_or(u32::MAX, |_| 1);
        (0..).zip(&self.queues).fold(start, |info, (cpu, (it, _))| {
            let (trace_id, authstatus) = (0x10 + 2 * cpu, 0);
            let parameters = [
                it.configr, trace_id, it.idr0, it.idr1, it.idr2, it.idr8, authstatus, it.devarch,
                ts_source,
            ];
            info.words(&[ETE_MAGIC, cpu.into(), parameters.len() as u64])
                .words(&parameters.map(u64::from))
        })
    }

    /// The feature that lists the `AUXTRACE` records, if the records begin at `start`.
    pub fn index(&self, start: u64) -> Fields {
        let count = Fields::default().words(&[self.positions.len() as u64]);
        let positions = self.positions.iter();
        positions.fold(count, |index, at| {
            index.words(&[start + at, AUXTRACE_BYTES])
        })
    }
}
