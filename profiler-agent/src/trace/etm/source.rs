//! The byte stream of one trace unit, decoded in turns of one context each.

use super::element::{AtomRun, Element};
use super::follower::{Bystander, Consumer, Follower, Status};
use super::packet::{self, FIRST_ATOM_HEADER, Fault, Fields, MAX_ATOMS, Packet};
use super::protocol::Protocol;
use super::{Config, Context, Event};
use crate::trace::flow::{Flow, Walk};
use crate::trace::{BlockGraph, CodeMemory, Outcome, Sink, Skip, TraceError};

/// An alignment synchronization packet is so many zeros, and then `SYNC_END`.
const SYNC_ZEROS: usize = 11;
const SYNC_END: u8 = 0x80;

/// Whether packet boundaries are known.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Alignment {
    Lost(Skip),
    /// A synchronization packet has begun with so many zeros. Padding adds to them.
    Confirming(usize),
    Found,
}

/// The packet layers of a source.
struct Reader {
    config: Config,
    /// The bytes from `at` are still to be decoded.
    bytes: Vec<u8>,
    at: usize,
    /// Whether those are too few to decode.
    is_starved: bool,
    alignment: Alignment,
    protocol: Protocol,
    /// The context of the committed elements.
    context: Option<Context>,
    timestamp: Option<u64>,
}

impl Reader {
    /// Gives `consumer` elements until the context changes or the bytes run out.
    ///
    /// The outcome counts only bytes.
    fn read(&mut self, consumer: &mut impl Consumer) -> Outcome {
        let (start, mut outcome) = (self.at, Outcome::default());
        let mut skipped = 0;
        while !self.is_starved {
            if let Some(element) = self.protocol.elements.pop() {
                match element {
                    Element::Context(new) if self.context.replace(new) != Some(new) => break,
                    Element::Note(Event::Timestamp(time)) => self.timestamp = Some(time),
                    _ => {}
                }
                consumer.element(element);
                continue;
            }
            let result = match self.alignment {
                Alignment::Found => self.packet(consumer),
                Alignment::Confirming(zeros) => self.confirm(zeros),
                Alignment::Lost(cause) => {
                    let bytes = self.seek();
                    outcome.skip(cause, bytes);
                    skipped += bytes;
                    Ok(())
                }
            };
            if let Err(error) = result {
                while let Some(element) = self.protocol.elements.pop() {
                    consumer.element(element);
                }
                consumer.fail(error);
                self.restart(Skip::AfterError);
                break;
            }
        }
        outcome.decoded_bytes = (self.at - start - skipped) as u64;
        outcome
    }

    fn restart(&mut self, cause: Skip) {
        self.alignment = Alignment::Lost(cause);
        self.protocol = Protocol::new(&self.config);
        self.context = None;
    }

    /// Looks for a synchronization packet, and returns how many bytes came before it.
    fn seek(&mut self) -> usize {
        let rest = &self.bytes[self.at..];
        let is_end = |&end: &usize| {
            let zeros = end.checked_sub(SYNC_ZEROS).map(|start| &rest[start..end]);
            zeros.is_some_and(|zeros| zeros == [0; SYNC_ZEROS])
        };
        let end = memchr::memchr_iter(SYNC_END, rest).find(is_end);
        match end {
            Some(_) => self.alignment = Alignment::Found,
            None => self.is_starved = true,
        }
        let skipped = end.unwrap_or(rest.len()).saturating_sub(SYNC_ZEROS);
        self.at += skipped;
        skipped
    }

    fn confirm(&mut self, zeros: usize) -> Result<(), TraceError> {
        let rest = &self.bytes[self.at..];
        let more = rest.iter().take_while(|&&byte| byte == 0).count();
        self.at += more;
        self.alignment = Alignment::Confirming(zeros + more);
        match rest.get(more) {
            None => self.is_starved = true,
            Some(&SYNC_END) if zeros + more >= SYNC_ZEROS => {
                self.at += 1;
                self.alignment = Alignment::Found;
            }
            Some(_) => return Err(TraceError::BadPacket),
        }
        Ok(())
    }

    #[inline(always)]
    fn packet(&mut self, consumer: &mut impl Consumer) -> Result<(), TraceError> {
        if self.protocol.is_plain() {
            self.skim(consumer);
        }
        let mut fields = Fields(&self.bytes[self.at..]);
        match fields.packet(&self.config) {
            Ok(packet) => {
                self.at = self.bytes.len() - fields.0.len();
                if packet == Packet::Zeros {
                    self.alignment = Alignment::Confirming(2);
                }
                self.protocol.take(packet)
            }
            Err(Fault::Cut) => {
                self.is_starved = true;
                Ok(())
            }
            Err(Fault::Bad) => Err(TraceError::BadPacket),
        }
    }

    /// Takes atoms and plain addresses, which are nearly all of a trace. Atoms go in batches.
    #[inline(never)]
    fn skim(&mut self, consumer: &mut impl Consumer) {
        let mut rest = &self.bytes[self.at..];
        loop {
            let mut run = AtomRun::default();
            while let [header @ FIRST_ATOM_HEADER..=u8::MAX, after @ ..] = rest
                && run.count <= u64::BITS - MAX_ATOMS
            {
                let more = packet::atoms(*header);
                run.bits = run.bits << more.count | more.bits;
                run.count += more.count;
                rest = after;
            }
            consumer.atoms(run);
            match rest {
                [header @ 0x90..=0x9f, payload @ ..] => {
                    let mut fields = Fields(payload);
                    let Ok(address) = fields.address(*header) else {
                        break;
                    };
                    rest = fields.0;
                    consumer.address(self.protocol.history.expand(address));
                }
                [FIRST_ATOM_HEADER..=u8::MAX, ..] => {}
                _ => break,
            }
        }
        self.at = self.bytes.len() - rest.len();
    }
}

/// The state of decoding one trace unit.
pub(super) struct Source {
    trace_id: u8,
    reader: Reader,
    status: Status,
    flow: Flow,
}

impl Source {
    pub fn new(trace_id: u8, config: Config) -> Self {
        Self {
            trace_id,
            reader: Reader {
                config,
                bytes: Vec::new(),
                at: 0,
                is_starved: true,
                alignment: Alignment::Lost(Skip::BeforeSync),
                protocol: Protocol::new(&config),
                context: None,
                timestamp: None,
            },
            status: Status::default(),
            flow: Flow::default(),
        }
    }

    pub fn config(&self) -> Config {
        self.reader.config
    }

    /// Where the next bytes of the stream are to be appended.
    pub fn input(&mut self) -> &mut Vec<u8> {
        self.reader.is_starved = false;
        &mut self.reader.bytes
    }

    /// Decodes the input, and keeps only a packet that its end cuts off.
    pub fn drain(&mut self, serve: &mut impl FnMut(Turn<'_>)) -> Outcome {
        let mut outcome = Outcome::default();
        while !self.reader.is_starved {
            let is_aarch32 = |reader: &Reader| reader.context.is_some_and(|it| !it.is_aarch64);
            if is_aarch32(&self.reader) {
                outcome += self.pass_over(|_| {});
                continue;
            }
            let mut served = None;
            serve(Turn {
                source: self,
                outcome: &mut served,
            });
            outcome += served.unwrap_or_else(|| self.pass_over(|_| {}));
            if is_aarch32(&self.reader) {
                outcome.fail(TraceError::AArch32);
            }
        }
        self.reader.bytes.drain(..self.reader.at);
        self.reader.at = 0;
        outcome
    }

    /// Says that tracing stopped after the input, so that a branch without a target has left it.
    pub fn stop(&mut self, serve: &mut impl FnMut(Turn<'_>)) -> Outcome {
        let reader = &mut self.reader;
        reader.is_starved =
            reader.context.is_none() || reader.protocol.take(Packet::Discard).is_err();
        self.drain(serve)
    }

    /// Reads a turn without following the program.
    fn pass_over(&mut self, events: impl FnMut(Event)) -> Outcome {
        let context = self.reader.context;
        let mut bystander = Bystander {
            status: &mut self.status,
            outcome: Outcome::default(),
            events,
        };
        let mut outcome = self.reader.read(&mut bystander);
        outcome += bystander.outcome;
        outcome.cut_calls += self.flow.abandon();
        if let Some(context) = context {
            let bytes = std::mem::take(&mut outcome.decoded_bytes) as usize;
            match context.is_aarch64 {
                true => outcome.skip(Skip::BeforeSwitchIn, bytes),
                false => outcome.skip(Skip::AfterError, bytes),
            }
        }
        outcome
    }

    /// Says that what comes next does not follow on. All input must have been drained.
    pub fn gap(&mut self) -> Outcome {
        let mut outcome = Outcome::default();
        let cause = match self.reader.alignment {
            Alignment::Lost(cause) => cause,
            _ => Skip::BeforeSync,
        };
        outcome.skip(cause, self.reader.bytes.len());
        outcome.cut_calls = self.flow.abandon();
        self.reader.bytes.clear();
        self.reader.restart(Skip::BeforeSync);
        self.reader.timestamp = None;
        self.status.lose_track();
        outcome
    }
}

/// The trace of one source up to its next change of context, or to the end of the bytes given.
///
/// Decode it in the address space that the context calls for. If it is dropped instead, its bytes
/// count as [`Skip::BeforeSwitchIn`].
pub struct Turn<'a> {
    source: &'a mut Source,
    outcome: &'a mut Option<Outcome>,
}

impl Turn<'_> {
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
            *self.outcome = Some(source.pass_over(events));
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
    }
}
