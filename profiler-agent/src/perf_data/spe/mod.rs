//! Makes samples of the SPE records in a recording.
//!
//! A CPU's records reach the file when its buffer is half full, which may be long after the records
//! of process life that surround them. So each is packed as a record of our own and sorted in with
//! those, and the whole file is sorted as one round.

mod info;
mod queue;
mod threads;

use std::io;

use bytemuck::{Pod, Zeroable};
use foldhash::HashMap;

use super::delivery::Delivery;
use super::description::Description;
use super::sorter::Sorter;
use crate::record::spe::{EVENT, Fields, Loss, Losses, Operation};
use crate::record::{AuxQueue, Event, Record, Sample, TaskId, TracePiece, TscClock};
use info::Periods;
use queue::Queue;
use threads::Threads;

/// The `type` of `AUXTRACE_INFO`.
pub const KIND: u32 = 4;

/// No record that the kernel writes has this type, and no other is sorted.
const PACKED: u32 = u32::MAX;
/// Stands for an ID that is not known.
const NONE: u32 = u32::MAX;

/// An operation on its way through the sorter.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Packed {
    kind: u32,
    context: u32,
    cpu: u32,
    /// The thread that its buffer was opened on.
    tid: u32,
    /// Zero if it has none.
    time: u64,
    operation: Operation,
}

pub struct Spe {
    event: Event,
    periods: Periods,
    queues: HashMap<u32, (AuxQueue, Queue)>,
    threads: Threads,
    losses: Losses,
    /// Whether some records had no time.
    is_untimed: bool,
}

impl Spe {
    /// Takes the words of `AUXTRACE_INFO`.
    pub fn new(words: &[[u8; 8]], about: &mut Description) -> Self {
        Self {
            event: Event {
                name: EVENT.into(),
                ..Event::default()
            },
            periods: Periods::read(words, about.events.list()),
            queues: HashMap::default(),
            threads: Threads::new(about.has_switches),
            losses: Losses::default(),
            is_untimed: false,
        }
    }

    /// Decodes the payload of an `AUXTRACE` record into `sorter`.
    pub fn push(&mut self, piece: &TracePiece<'_>, sorter: &mut Sorter) -> io::Result<()> {
        let queue = self.queues.entry(piece.queue.index);
        let (place, queue) = queue.or_insert_with(|| (piece.queue, Queue::default()));
        let mut outcome = Ok(());
        queue.push(piece.offset, piece.bytes, |fields| {
            pack(fields, *place, piece.clock, sorter, &mut outcome)
        });
        outcome
    }

    /// The same for what the last pieces left over.
    pub fn flush(&mut self, clock: Option<TscClock>, sorter: &mut Sorter) -> io::Result<()> {
        let mut outcome = Ok(());
        for (place, queue) in self.queues.values_mut() {
            self.losses += queue.finish(|fields| pack(fields, *place, clock, sorter, &mut outcome));
        }
        outcome
    }

    /// Takes each record from the sorter, and leaves those of the kernel to `delivery`.
    pub fn deliver(
        &mut self,
        record: &[u8],
        delivery: &mut Delivery,
        about: &Description,
        consume: &mut impl FnMut(Record<'_>),
    ) {
        let packed = bytemuck::try_pod_read_unaligned::<Packed>(record);
        let Some(packed) = packed.ok().filter(|packed| packed.kind == PACKED) else {
            return delivery.add(record, about, &mut |record| {
                self.threads.observe(&record);
                if let Record::Aux(fragment) = &record {
                    self.losses.add_flags(fragment.flags);
                }
                consume(record)
            });
        };
        self.is_untimed |= packed.time == 0;
        let Some(task) = self.threads.of(&packed) else {
            self.losses[Loss::Unowned] += 1;
            return;
        };
        let cpu = known(packed.cpu);
        consume(Record::Sample(packed.operation.sample(Sample {
            cpu,
            period: self.periods.of(cpu),
            comm: (task == TaskId::default()).then_some(b"swapper"),
            ..Sample::bare(&self.event, task, packed.time)
        })));
    }

    /// Returns what was left out.
    pub fn finish(self) -> Losses {
        if self.is_untimed {
            log::warn!(
                "its SPE records have no usable time, so those before an exec may be misnamed: record with arm_spe/ts_enable=1/"
            );
        }
        self.losses
    }
}

/// A record without a time is sorted in where it was read.
fn pack(
    fields: &Fields,
    queue: AuxQueue,
    clock: Option<TscClock>,
    sorter: &mut Sorter,
    outcome: &mut io::Result<()>,
) {
    let time = fields.timestamp.zip(clock);
    let time = time.map(|(ticks, clock)| clock.time(ticks));
    let packed = Packed {
        kind: PACKED,
        context: fields.context().unwrap_or(NONE),
        cpu: queue.cpu.unwrap_or(NONE),
        tid: queue.tid.unwrap_or(NONE),
        time: time.unwrap_or(0),
        operation: fields.into(),
    };
    if outcome.is_ok() {
        *outcome = sorter.push(time.unwrap_or(sorter.newest()), bytemuck::bytes_of(&packed));
    }
}

fn known(id: u32) -> Option<u32> {
    (id != NONE).then_some(id)
}
