//! Holds the pieces of whole traces until the records that explain them have been read.

use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::sync::Arc;

use foldhash::HashSet;

use super::owners::{Owners, Thread};
use super::parallel;
use super::worker::{Conversion, Job, Kind, Shared};
use crate::process::Processes;
use crate::profile::Totals;
use crate::profile::namer::Namer;
use crate::record::{AuxQueue, TracePiece};
use crate::trace::Skip;
use crate::trace::pt::{Run, Runs, Snapshots, is_kernel};

/// The records that explain a piece of trace can be a round behind it in the file, and ordering
/// holds them for one more.
const ROUNDS_HELD: u64 = 2;

/// Trace of one queue and one thread.
#[derive(Clone)]
pub struct Stretch {
    pub job: Job,
    pub thread: Option<Rc<Thread>>,
    /// Whether it has branches, and no thread.
    pub is_unowned: bool,
    /// Whether its thread's last trace does not lead up to it.
    pub is_sudden: bool,
}

struct Piece {
    queue: AuxQueue,
    bytes: Arc<[u8]>,
    follows_gap: bool,
    position: u64,
    conversion: Option<Conversion>,
    round: u64,
}

#[derive(Default)]
struct Held {
    pieces: VecDeque<Piece>,
    snapshots: Snapshots,
    /// Where the next piece should start, give or take the padding of the last.
    next_position: u64,
    runs: Option<Runs>,
    /// A time that the pieces are no older than.
    time: u64,
    /// The thread of the last run that was released.
    tid: Option<u32>,
}

#[derive(Default)]
pub struct Backlog {
    queues: BTreeMap<u32, Held>,
    bytes: usize,
    losses: HashSet<u64>,
    round: u64,
}

impl Backlog {
    pub fn push(&mut self, piece: &TracePiece<'_>, is_snapshot: bool, totals: &mut Totals) {
        let held = self.queues.entry(piece.queue.index).or_default();
        let (start, follows_on) = match is_snapshot {
            true => held.snapshots.join(piece.bytes),
            false => (0, held.next_position.wrapping_sub(piece.offset) < 8),
        };
        held.next_position = piece.offset.wrapping_add(piece.bytes.len() as u64);
        totals.trace_bytes += piece.bytes.len() as u64;
        totals.trace.skip(Skip::Overlap, start);
        self.bytes += piece.bytes.len() - start;
        held.pieces.push_back(Piece {
            queue: piece.queue,
            bytes: piece.bytes[start..].into(),
            follows_gap: !follows_on,
            position: piece.offset,
            conversion: piece.clock.map(|clock| Conversion {
                clock,
                near: piece.reference_tsc,
            }),
            round: self.round,
        });
    }

    /// Notes that a full buffer stopped the trace at `position`.
    pub fn lost_at(&mut self, position: u64) {
        self.losses.insert(position);
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// No trace that is held is older than this.
    pub fn horizon(&self) -> u64 {
        let waiting = self.queues.values().filter(|held| !held.pieces.is_empty());
        waiting.map(|held| held.time).min().unwrap_or(u64::MAX)
    }

    /// Ends a round, and returns the stretches that can now be decoded, or else `all`.
    pub fn release(
        &mut self,
        all: bool,
        shared: &Shared,
        owners: &mut Owners,
        processes: &Processes,
        namer: &mut Namer,
    ) -> Vec<Stretch> {
        self.round += 1;
        let is_ready = |piece: &mut Piece| all || piece.round + ROUNDS_HELD < self.round;
        let (mut tasks, mut bytes) = (Vec::new(), 0);
        for held in self.queues.values_mut() {
            let mut ready = Vec::new();
            while let Some(mut piece) = held.pieces.pop_front_if(is_ready) {
                piece.follows_gap |= self.losses.remove(&piece.position);
                bytes += piece.bytes.len();
                ready.push((piece, Vec::new()));
            }
            tasks.extend((!ready.is_empty()).then_some((held, ready)));
        }
        self.bytes -= bytes;
        parallel::for_each(
            &mut tasks,
            bytes,
            |(held, ready), _| {
                for (piece, runs) in ready {
                    held.runs.take_if(|_| piece.follows_gap);
                    let scanner = held
                        .runs
                        .get_or_insert_with(|| Runs::new(shared.setup.timing));
                    *runs = scanner.scan(&piece.bytes);
                }
            },
            |()| (),
        );

        let mut stretches = Vec::new();
        for (held, ready) in tasks {
            for (piece, runs) in ready {
                let mut thread_of =
                    |time, address| owners.of(piece.queue, time, address, processes, namer);
                stretches.extend(held.stretches(&piece, &runs, shared, &mut thread_of));
            }
        }
        owners.forget_threads();
        stretches
    }
}

impl Held {
    /// Joins the runs of `piece` that have the same thread and code.
    fn stretches(
        &mut self,
        piece: &Piece,
        runs: &[Run],
        shared: &Shared,
        thread_of: &mut impl FnMut(Option<std::ops::Range<u64>>, u64) -> Option<Rc<Thread>>,
    ) -> Vec<Stretch> {
        let mut stretches = Vec::<Stretch>::new();
        let ends = runs.iter().skip(1).map(|run| run.start);
        for (run, end) in runs.iter().zip(ends.chain([piece.bytes.len()])) {
            if run.start == end && !piece.bytes.is_empty() {
                continue;
            }
            let time = piece
                .conversion
                .zip(run.earliest)
                .map(|(conversion, earliest)| {
                    // A piece was read after all of its trace was written.
                    let latest = run
                        .latest
                        .or((conversion.near != 0).then_some(conversion.near));
                    conversion.time(earliest)..latest.map_or(u64::MAX, |tsc| conversion.time(tsc))
                });
            self.time = time.as_ref().map_or(self.time, |time| time.start);
            let thread = run
                .address
                .and_then(|address| thread_of(time.clone(), address));
            let is_in_kernel = run.address.is_some_and(is_kernel);
            let kernel_version = shared
                .kcore
                .as_ref()
                .map_or(0, |kcore| kcore.version(self.time));
            let job = Job {
                queue: piece.queue.index,
                kind: match piece.follows_gap && stretches.is_empty() {
                    true => Kind::AfterGap,
                    false => Kind::Next,
                },
                piece: Arc::clone(&piece.bytes),
                bytes: run.start..end,
                thread: thread.as_ref().map(|thread| (thread.serial, thread.owner)),
                kernel_version,
                conversion: piece.conversion,
            };
            let tid = thread.as_ref().map(|thread| thread.task.tid);
            let is_unowned = run.address.is_some() && thread.is_none();
            match stretches.last_mut() {
                Some(last)
                    if (last.job.thread, last.is_unowned, last.job.kernel_version)
                        == (job.thread, is_unowned, kernel_version) =>
                {
                    last.job.bytes.end = end;
                }
                _ => stretches.push(Stretch {
                    is_sudden: matches!(job.kind, Kind::AfterGap)
                        || is_in_kernel && tid != self.tid,
                    job,
                    thread,
                    is_unowned,
                }),
            }
            self.tid = tid.or(self.tid);
        }
        stretches
    }
}
