//! One AUX buffer's trace, as a stream or as snapshots.

use std::ops::RangeInclusive;

use super::frames::{Demultiplexer, Frames};
use super::source::Source;
use super::{Config, Turn};
use crate::trace::{Outcome, Skip, TraceError};

/// The IDs that sources can have. The others mark padding, flushes and triggers.
const TRACE_IDS: RangeInclusive<u8> = 1..=0x6f;
/// A longer piece is decoded in parts, so that the copies of its sources' streams stay in cache.
const PART_BYTES: usize = 64 << 10;

/// The state of decoding one AUX buffer.
///
/// Each call decodes all that its bytes prove. It hands the trace to `serve` in [`Turn`]s, so that
/// each context can have its own address space and sink. A source's turns come in order; those of
/// different sources are not ordered by time.
pub struct Queue {
    /// `None` for a raw stream.
    frames: Option<Frames>,
    /// By trace ID. That of a raw stream is 0.
    sources: Vec<Option<Box<Source>>>,
    /// Where the last snapshot ended.
    head: u64,
}

impl Queue {
    /// For the stream of one trace unit, as a TRBE writes it.
    pub fn raw(config: Config) -> Self {
        Self {
            frames: None,
            sources: vec![Some(Box::new(Source::new(0, config)))],
            head: 0,
        }
    }

    /// For CoreSight frames, as a TMC writes them. It has no sources yet.
    pub fn framed() -> Self {
        Self {
            frames: Some(Frames::default()),
            sources: (0..=*TRACE_IDS.end()).map(|_| None).collect(),
            head: 0,
        }
    }

    /// Says which unit has `trace_id` in the frames from here on.
    ///
    /// This does nothing to a raw stream, or for an ID that no source can have.
    pub fn set_source(&mut self, trace_id: u8, config: Config) {
        if self.frames.is_some() && TRACE_IDS.contains(&trace_id) {
            let source = &mut self.sources[usize::from(trace_id)];
            if source.as_ref().is_none_or(|old| old.config() != config) {
                *source = Some(Box::new(Source::new(trace_id, config)));
            }
        }
    }

    /// Decodes the next piece of a whole trace. Pieces may be cut anywhere.
    ///
    /// Bytes of a frame or a packet that is cut off are counted by the call that settles them.
    pub fn stream(&mut self, bytes: &[u8], serve: impl FnMut(Turn<'_>)) -> Outcome {
        let mut router = Router {
            sources: &mut self.sources,
            serve,
            outcome: Outcome::default(),
            data_bytes: 0,
        };
        for part in bytes.chunks(PART_BYTES) {
            if let Some(frames) = &mut self.frames {
                let given = frames.held_bytes() + part.len();
                frames.unpack(part, &mut router);
                let framing = given - frames.held_bytes() - std::mem::take(&mut router.data_bytes);
                router.outcome.decoded_bytes += framing as u64;
            } else {
                router.data(Some(0), part);
            }
            router.drain();
        }
        router.outcome
    }

    /// Decodes a copy of an overwrite buffer, oldest byte first, that ends at `aux_head`.
    ///
    /// What the queue's previous snapshot held is left out. Taking a snapshot stops the trace, so
    /// each is decoded by itself.
    pub fn snapshot(
        &mut self,
        bytes: &[u8],
        aux_head: u64,
        mut serve: impl FnMut(Turn<'_>),
    ) -> Outcome {
        let mut outcome = self.gap();
        let previous = std::mem::replace(&mut self.head, aux_head);
        let new = aux_head.wrapping_sub(previous).min(bytes.len() as u64) as usize;
        // Before the first snapshot, the rest of the buffer was never written.
        let cause = match previous {
            0 => Skip::BeforeSync,
            _ => Skip::Overlap,
        };
        outcome.skip(cause, bytes.len() - new);
        let cut = self
            .frames
            .as_ref()
            .map_or(0, |_| Frames::misalignment(new));
        outcome.skip(Skip::BeforeSync, cut);
        outcome += self.stream(&bytes[bytes.len() - new + cut..], &mut serve);
        for source in self.sources.iter_mut().flatten() {
            outcome += source.stop(&mut serve);
        }
        outcome += self.gap();
        outcome
    }

    /// [`Self::gap`], where the buffer lost trace. That counts as an overflow.
    pub fn loss(&mut self) -> Outcome {
        let mut outcome = self.gap();
        outcome.fail(TraceError::Overflow);
        outcome
    }

    /// Says that the trace has ended, or that what comes next does not follow on.
    ///
    /// The outcome counts the calls that were left open, and the bytes that were cut off.
    pub fn gap(&mut self) -> Outcome {
        let mut outcome = gap(&mut self.sources);
        if let Some(frames) = &mut self.frames {
            outcome.skip(Skip::BeforeSync, std::mem::take(frames).held_bytes());
        }
        outcome
    }
}

fn gap(sources: &mut [Option<Box<Source>>]) -> Outcome {
    let mut outcome = Outcome::default();
    for source in sources.iter_mut().flatten() {
        outcome += source.gap();
    }
    outcome
}

/// Hands data to its source.
struct Router<'a, F> {
    sources: &'a mut [Option<Box<Source>>],
    serve: F,
    outcome: Outcome,
    /// The bytes that were a source's, as against framing and padding.
    data_bytes: usize,
}

impl<F: FnMut(Turn<'_>)> Router<'_, F> {
    fn drain(&mut self) {
        for source in self.sources.iter_mut().flatten() {
            self.outcome += source.drain(&mut self.serve);
        }
    }
}

impl<F: FnMut(Turn<'_>)> Demultiplexer for Router<'_, F> {
    #[inline(always)]
    fn data(&mut self, id: Option<u8>, bytes: &[u8]) {
        match id.map(|id| (id, self.sources.get_mut(usize::from(id)))) {
            Some((_, Some(Some(source)))) => source.input().extend_from_slice(bytes),
            Some((id, _)) if !TRACE_IDS.contains(&id) => return,
            Some(_) => self.outcome.skip(Skip::UnknownSource, bytes.len()),
            None => self.outcome.skip(Skip::BeforeSync, bytes.len()),
        }
        self.data_bytes += bytes.len();
    }

    fn barrier(&mut self) {
        self.drain();
        self.outcome += gap(self.sources);
    }
}
