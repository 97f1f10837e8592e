//! What can be done with a stretch of trace in one context.

use super::follower::Follower;
use super::source::Source;
use super::{Context, Event, Transcript};
use crate::trace::block::Isa;
use crate::trace::flow::Walk;
use crate::trace::{BlockGraph, CodeMemory, Outcome, Sink, Skip};

/// The trace of one source up to its next change of context, or to the end of the bytes given.
///
/// Decode it in the address space that the context calls for. If it is dropped instead, its bytes
/// count as [`Skip::BeforeSwitchIn`].
pub struct Turn<'a> {
    pub(super) source: &'a mut Source,
    pub(super) outcome: &'a mut Option<Outcome>,
    pub(super) ticks: Option<&'a mut u64>,
}

impl<'a> Turn<'a> {
    /// The source's trace ID, or 0 in a raw stream.
    pub fn trace_id(&self) -> u8 {
        self.source.trace_id
    }

    /// The state of the processor. Until the trace gives it, there is no code to follow.
    pub fn context(&self) -> Option<Context> {
        self.source.reader.context
    }

    /// The thread's ID in the initial pid namespace, if the trace has it.
    pub fn thread(&self) -> Option<u32> {
        self.source.reader.config.thread(self.context()?)
    }

    /// The source's last timestamp before the turn.
    pub fn timestamp(&self) -> Option<u64> {
        self.source.reader.timestamp
    }

    /// Has decoding put in `ticks` how long the timestamps say that tracing was on.
    pub fn timed(self, ticks: &'a mut u64) -> Self {
        let ticks = Some(ticks);
        Self { ticks, ..self }
    }

    /// Counts its bytes as skipped for `cause`.
    pub fn skip(self, cause: Skip) {
        *self.outcome = Some(self.source.pass_over(cause, None, |_| {}));
    }

    /// The same, but a new turn begins at the first timestamp from `ticks` on.
    pub fn skip_until(self, ticks: Option<u64>, cause: Skip) {
        self.source.reader.deadline = ticks;
        self.skip(cause);
    }

    /// An empty transcript that this turn can begin, as the trace of `thread` at about `ticks`.
    pub fn begin_transcript(&self, thread: u32, ticks: u64) -> Transcript {
        let traces_waits = self.source.reader.config.isa == Isa::A64 { traces_waits: true };
        let mut transcript = Transcript::new(thread, traces_waits, ticks);
        if let Some(address) = self.source.status.announced() {
            transcript.target(address);
        }
        transcript
    }

    /// Appends it to `transcript`, in place of decoding it.
    pub fn transcribe(self, transcript: &mut Transcript) {
        let cause = Skip::BeforeSwitchIn;
        *self.outcome = Some(self.source.pass_over(cause, Some(transcript), |_| {}));
    }

    /// Follows the program through the turn. The queue's outcome includes what this finds.
    pub fn decode(
        self,
        graph: &mut BlockGraph,
        memory: &mut impl CodeMemory,
        sink: &mut impl Sink,
    ) {
        self.follow::<false>(graph, memory, sink, |_| {});
    }

    /// [`Self::decode`], and also tells `events` of each range, timestamp and so on.
    pub fn decode_with_events(
        self,
        graph: &mut BlockGraph,
        memory: &mut impl CodeMemory,
        sink: &mut impl Sink,
        events: impl FnMut(Event),
    ) {
        self.follow::<true>(graph, memory, sink, events);
    }

    fn follow<const EVENTS: bool>(
        self,
        graph: &mut BlockGraph,
        memory: &mut impl CodeMemory,
        sink: &mut impl Sink,
        events: impl FnMut(Event),
    ) {
        let source = self.source;
        if source.reader.context.is_none() {
            *self.outcome = Some(source.pass_over(Skip::BeforeSync, None, events));
            return;
        }
        let mut follower = Follower::<_, _, _, EVENTS> {
            status: &mut source.status,
            walk: Walk::new(&mut source.flow, graph, memory, sink),
            has_return_stack: source.reader.config.has_return_stack,
            events,
        };
        follower.walk.set_isa(source.reader.config.isa);
        let mut outcome = source.reader.read(&mut follower);
        outcome += follower.walk.end();
        *self.outcome = Some(outcome);
        if let Some(ticks) = self.ticks {
            *ticks = source.reader.ticks;
        }
    }
}
