//! Cuts the full traces of a recording at their timestamps, and merges the queues in time order.

use std::ops::Range;
use std::rc::Rc;

use foldhash::{HashMap, HashSet};

use crate::record::{AuxQueue, TracePiece};
use crate::trace::pt::{Timestamps, widen_tsc};

/// The records that explain a piece of trace can be a round behind it in the file, and ordering
/// holds them for one more.
const ROUNDS_HELD: u64 = 2;
/// Where a file marks no rounds, this much trace is held at most.
const MAX_HELD_BYTES: usize = 256 << 20;

/// The trace of one queue between two timestamps.
pub struct Stretch {
    pub queue: AuxQueue,
    /// The perf times around it, if the trace has timestamps.
    pub time: Option<Range<u64>>,
    /// Whether trace was lost just before it.
    pub follows_gap: bool,
    piece: Rc<[u8]>,
    bytes: Range<usize>,
    /// Its position in its buffer, if it is the start of a piece.
    position: Option<u64>,
    round: u64,
}

impl Stretch {
    pub fn bytes(&self) -> &[u8] {
        &self.piece[self.bytes.clone()]
    }
}

#[derive(Default)]
struct Cutter {
    timestamps: Timestamps,
    time: Option<u64>,
    /// Where the next piece should start, give or take the padding of the last.
    next_offset: u64,
}

#[derive(Default)]
pub struct Stretches {
    cutters: HashMap<u32, Cutter>,
    held: Vec<Stretch>,
    held_bytes: usize,
    losses: HashSet<u64>,
    round: u64,
}

impl Stretches {
    pub fn push(&mut self, piece: &TracePiece<'_>) {
        let cutter = self.cutters.entry(piece.queue.index).or_default();
        let mut follows_gap = cutter.next_offset.wrapping_sub(piece.offset) >= 8;
        if follows_gap {
            cutter.timestamps = Timestamps::default();
        }
        cutter.next_offset = piece.offset.wrapping_add(piece.bytes.len() as u64);

        let time = |tsc| {
            piece
                .clock
                .map(|clock| clock.time(widen_tsc(tsc, piece.reference_tsc)))
        };
        let cuts = cutter
            .timestamps
            .scan(piece.bytes)
            .map(|(offset, tsc)| (offset, time(tsc)));
        let (bytes, mut start) = (Rc::<[u8]>::from(piece.bytes), 0);
        let read_at = time(piece.reference_tsc)
            .filter(|_| piece.reference_tsc != 0)
            .unwrap_or(u64::MAX);
        for (end, next_time) in cuts.chain([(bytes.len(), None)]) {
            if end > start {
                self.held.push(Stretch {
                    queue: piece.queue,
                    time: cutter.time.map(|time| time..next_time.unwrap_or(read_at)),
                    follows_gap: std::mem::take(&mut follows_gap),
                    piece: Rc::clone(&bytes),
                    bytes: start..end,
                    position: (start == 0).then_some(piece.offset),
                    round: self.round,
                });
                start = end;
            }
            // A queue's stretches stay in order even if its clock steps back.
            cutter.time = cutter.time.max(next_time);
        }
        self.held_bytes += bytes.len();
    }

    /// Notes that a full buffer stopped the trace at `position`.
    pub fn lost_at(&mut self, position: u64) {
        self.losses.insert(position);
    }

    pub fn is_full(&self) -> bool {
        self.held_bytes > MAX_HELD_BYTES
    }

    /// Ends a round, and returns the stretches that can now be decoded, oldest first.
    pub fn end_round(&mut self) -> Vec<Stretch> {
        self.round += 1;
        self.release(self.round.saturating_sub(ROUNDS_HELD))
    }

    /// Returns all stretches, oldest first.
    pub fn finish(&mut self) -> Vec<Stretch> {
        self.release(u64::MAX)
    }

    fn release(&mut self, before_round: u64) -> Vec<Stretch> {
        self.held
            .sort_by_key(|stretch| stretch.time.as_ref().map(|time| time.start));
        let ready = self
            .held
            .iter()
            .take_while(|stretch| stretch.round < before_round)
            .count();
        let mut ready: Vec<_> = self.held.drain(..ready).collect();
        for stretch in &mut ready {
            self.held_bytes -= stretch.bytes.len();
            stretch.follows_gap |= stretch
                .position
                .is_some_and(|position| self.losses.remove(&position));
        }
        ready
    }
}
