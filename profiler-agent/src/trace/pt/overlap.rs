//! Finds the trace that a sample shares with the one before.
//!
//! As in perf, two samples are joined only if they share a PSB.

use super::psb::{SyncPoint, sync_points};
use super::time::ticks_between;

/// Records are padded to a multiple of 8 bytes.
const MAX_PADDING: usize = 7;

/// Where the new part of a sample is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Overlap {
    /// The previous sample ended at `end`, not counting the `padding` bytes that it had after.
    Joined { end: usize, padding: usize },
    /// Trace is missing between the samples. PSBs from offset `new` on were not seen before.
    Gap { new: usize },
    /// The previous sample held all of it.
    Contained,
}

/// As much of a sample as it takes to recognize it in the next.
#[derive(Default)]
pub(super) struct Tail {
    /// From the last PSB that has a time or, if none has, from the first PSB.
    bytes: Vec<u8>,
    /// The offsets of the PSBs in `bytes`.
    psbs: Vec<usize>,
    /// The time of the first of them.
    pub tsc: Option<u64>,
}

impl Tail {
    pub fn clear(&mut self) {
        self.keep(&[], &[]);
    }

    /// Remembers `sample`, whose PSBs are `points`.
    pub fn keep(&mut self, sample: &[u8], points: &[SyncPoint]) {
        let timed = points.iter().rposition(|point| point.tsc.is_some());
        let points = &points[timed.unwrap_or(0)..];
        let start = points.first().map_or(sample.len(), |point| point.offset);
        self.tsc = points.first().and_then(|point| point.tsc);
        self.psbs.clear();
        self.psbs
            .extend(points.iter().map(|psb| psb.offset - start));
        self.bytes.clear();
        self.bytes.extend_from_slice(&sample[start..]);
    }

    /// Compares the next sample, whose PSBs are `points`.
    pub fn overlap(&self, sample: &[u8], points: &[SyncPoint]) -> Overlap {
        let Some(tsc) = self.tsc else {
            // A loop can repeat its trace exactly. Like perf, take the longest match.
            let joined = points.first().and_then(|first| {
                let mut suffixes = self.psbs.iter().map(|&psb| &self.bytes[psb..]);
                suffixes.find_map(|suffix| join(suffix, sample, first.offset))
            });
            return joined.unwrap_or(Overlap::Gap { new: 0 });
        };
        for point in points {
            match point.tsc.map(|time| ticks_between(tsc, time)) {
                Some(0) => {
                    if let Some(joined) = join(&self.bytes, sample, point.offset) {
                        return joined;
                    }
                    if self.bytes.starts_with(unpadded(&sample[point.offset..])) {
                        return Overlap::Contained;
                    }
                }
                Some(1..) => return Overlap::Gap { new: point.offset },
                _ => {}
            }
        }
        Overlap::Gap { new: sample.len() }
    }
}

/// Turns successive copies of an overwrite buffer into consecutive pieces of trace.
#[derive(Default)]
pub struct Snapshots(Tail);

impl Snapshots {
    /// Returns where the new part of `snapshot` starts, and whether it follows on from the last.
    pub fn join(&mut self, snapshot: &[u8]) -> (usize, bool) {
        let points = sync_points(snapshot);
        let Some(first) = points.first() else {
            return (0, false);
        };
        let joined = match self.0.overlap(snapshot, &points) {
            Overlap::Contained => return (snapshot.len(), true),
            // The kernel ends a snapshot between packets, so its padding was read as PAD packets.
            Overlap::Joined { end, .. } => (end, true),
            Overlap::Gap { new } if new <= first.offset => (0, false),
            Overlap::Gap { new } => (new, false),
        };
        self.0.keep(snapshot, &points);
        joined
    }
}

/// `bytes` without the zeros at the end that may be padding.
fn unpadded(bytes: &[u8]) -> &[u8] {
    let last = bytes.iter().rev().take(MAX_PADDING);
    &bytes[..bytes.len() - last.take_while(|&&byte| byte == 0).count()]
}

/// Joins the samples, if `sample` has the end of the older one, `suffix`, at `offset`.
fn join(suffix: &[u8], sample: &[u8], offset: usize) -> Option<Overlap> {
    let certain = unpadded(suffix);
    let rest = sample[offset..].strip_prefix(certain)?;
    let zeros = suffix.len() - certain.len();
    let shared = rest.iter().take(zeros).take_while(|&&b| b == 0).count();
    Some(Overlap::Joined {
        end: offset + certain.len() + shared,
        padding: zeros - shared,
    })
}
