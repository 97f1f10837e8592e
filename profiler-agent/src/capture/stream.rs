//! Turns what the rings held into records, in time order.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::Result;
use perf_event_open_sys::bindings::PERF_RECORD_SAMPLE;
use profiler_ebpf::annotation::StackPage;
use profiler_ebpf::trigger::MAX_TRIGGERS;
use rustix::time::{ClockId, clock_gettime};

use super::arming::Arming;
use super::branches::Join;
use super::handover::Handovers;
use super::rings::Round;
use super::spe::{Drained, Vouching};
use super::{Counts, TriggerStatus};
use crate::record::{Events, Header, Orderer, Record, TraceCopy, split};

/// The state of a capture.
#[derive(Clone, Copy, Debug, Default)]
pub struct Status {
    /// What became of the samples.
    pub counts: Counts,
    /// Whether a trace window is open.
    pub tracing: bool,
    /// That of each trigger, in the order of the rules.
    pub triggers: [TriggerStatus; MAX_TRIGGERS],
}

pub struct Batch {
    pub rounds: [Round; 2],
    pub stack_pages: Vec<StackPage>,
    /// CoreSight trace from before the rounds, if the capture can have any.
    pub copies: Option<Vec<TraceCopy>>,
    pub spe: Option<Drained>,
    pub pieces: Vec<profiler_ebpf::runtime::Piece>,
    /// When the rings were drained.
    pub time: Instant,
    pub events: Arc<Events>,
    pub status: Status,
    /// Sideband records before this batch for which the queue had no room.
    pub sideband_dropped: u64,
    pub is_last: bool,
}

impl Batch {
    pub fn size(&self) -> usize {
        size_of::<Self>()
            + self
                .copies
                .iter()
                .flatten()
                .map(TraceCopy::size)
                .sum::<usize>()
            + size_of_val(&self.stack_pages[..])
            + self.spe.as_ref().map_or(0, Drained::size)
            + size_of_val(&self.pieces[..])
            + self
                .rounds
                .iter()
                .map(|round| round.samples.len() + round.sideband.len())
                .sum::<usize>()
    }
}

/// The receiving end of a capture.
pub struct Stream {
    batches: mpsc::Receiver<Batch>,
    queued: Arc<AtomicUsize>,
    reader: JoinHandle<Result<()>>,
    orderer: Orderer,
    handovers: Handovers,
    branches: Option<Join>,
    arming: Option<Arming>,
    spe: Vouching,
    counts: Counts,
}

impl Stream {
    pub(super) fn new(
        batches: mpsc::Receiver<Batch>,
        queued: Arc<AtomicUsize>,
        reader: JoinHandle<Result<()>>,
        has_branches: bool,
        arming: Option<Arming>,
    ) -> Self {
        Self {
            batches,
            queued,
            reader,
            arming,
            orderer: Orderer::default(),
            handovers: Handovers::default(),
            branches: has_branches.then(Join::default),
            spe: Vouching::default(),
            counts: Counts::default(),
        }
    }

    /// Waits for the next batch and gives its records to `consume`. Returns `None` after the last.
    pub fn next_batch(&mut self, mut consume: impl FnMut(Record<'_>)) -> Option<Status> {
        let batch = self.batches.recv().ok()?;
        let mut sink = |record: Record<'_>| {
            self.arming
                .iter_mut()
                .for_each(|arming| arming.observe(&record));
            consume(record);
        };
        if let Some(drained) = &batch.spe {
            let has_gap = batch.status.counts.queue_full != self.counts.queue_full;
            let rings = batch.rounds.each_ref().map(|round| &round.samples[..]);
            self.spe.add(drained, rings, &batch.events, has_gap);
        }
        let mut consume = |record: Record<'_>| match batch.spe {
            Some(_) => self.spe.deliver(record, &mut sink),
            None => sink(record),
        };
        let Counts {
            kept,
            malformed,
            sideband_lost,
            branch_stacks_lost,
            ..
        } = self.counts;
        let mut counts = Counts {
            kept,
            malformed,
            sideband_lost,
            branch_stacks_lost,
            ..batch.status.counts
        };
        if batch.sideband_dropped != 0 {
            counts.sideband_lost += batch.sideband_dropped;
            consume(Record::SidebandLost);
        }
        if batch.copies.is_some() {
            consume(Record::TraceCopiesFollow);
        }
        self.handovers.add(&batch.stack_pages, batch.time);
        batch
            .pieces
            .iter()
            .map(Record::Piece)
            .for_each(&mut consume);
        let is_lossy = counts.dropped() != self.counts.dropped();
        let samples = batch.rounds.each_ref().map(|round| {
            // The LOST records of a sample ring repeat what the eBPF program has counted.
            let samples = split(&round.samples).filter(|(header, _)| is_sample(header));
            let samples = samples.map(|(_, record)| record);
            match &mut self.branches {
                Some(branches) => branches.pair(samples, &batch.events, is_lossy),
                None => samples.collect(),
            }
        });
        let mut release = |record: &[u8]| match batch.events.parse(record) {
            Ok(Some(Record::Lost(count))) => {
                counts.sideband_lost += count;
                consume(Record::SidebandLost);
            }
            Ok(Some(Record::Sample(mut sample))) => {
                counts.kept += 1;
                self.handovers.attach(&mut sample);
                if let Some(branches) = &mut self.branches {
                    counts.branch_stacks_lost += u64::from(!branches.attach(&mut sample));
                }
                consume(Record::Sample(sample));
            }
            Ok(Some(mut record)) => {
                if let Record::Marked { sample, .. } = &mut record {
                    self.handovers.attach(sample);
                }
                consume(record);
            }
            Ok(None) => {}
            Err(_) if Header::parse(record).is_ok_and(|header| is_sample(&header)) => {
                counts.malformed += 1
            }
            Err(_) => counts.sideband_lost += 1,
        };
        for (round, samples) in batch.rounds.iter().zip(samples) {
            let sideband = split(&round.sideband).map(|(_, record)| record);
            for record in sideband.chain(samples) {
                self.orderer
                    .push(batch.events.time(record).unwrap_or(0), record);
            }
            self.orderer.end_round(&mut release);
        }
        if batch.is_last {
            self.orderer.finish(&mut release);
        }
        for copy in batch.copies.iter().flatten() {
            consume(Record::TraceCopy(copy));
        }
        let now = Duration::try_from(clock_gettime(ClockId::Monotonic)).unwrap_or_default();
        let monotonic_ns = now.saturating_sub(batch.time.elapsed()).as_nanos() as u64;
        consume(Record::ReadUntil { monotonic_ns });
        if batch.spe.is_some() {
            self.spe.end_batch(batch.is_last, &mut sink);
        }
        self.handovers.expire(batch.time);
        self.arming.iter_mut().for_each(Arming::flush);
        self.branches.iter_mut().for_each(Join::end_batch);
        self.queued.fetch_sub(batch.size(), Ordering::Relaxed);
        self.counts = counts;
        Some(Status {
            counts,
            ..batch.status
        })
    }

    /// Waits until the capture has left the kernel, and says why it ended if it was not stopped.
    pub fn finish(self) -> Result<()> {
        self.arming.into_iter().for_each(Arming::finish);
        self.reader
            .join()
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

fn is_sample(header: &Header) -> bool {
    header.kind == PERF_RECORD_SAMPLE
}
