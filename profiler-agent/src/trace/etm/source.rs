//! The byte stream of one trace unit, decoded in turns of one context each.

use super::element::{AtomRun, Element};
use super::follower::{Bystander, Consumer, Status};
use super::packet::{self, FIRST_ATOM_HEADER, Fault, Fields, MAX_ATOMS, Packet};
use super::protocol::Protocol;
use super::transcript::Scribe;
use super::{Config, Context, Event, Transcript, Turn};
use crate::trace::flow::Flow;
use crate::trace::{Outcome, Skip, TraceError};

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
pub(super) struct Reader {
    pub config: Config,
    /// The bytes from `at` are still to be decoded.
    bytes: Vec<u8>,
    at: usize,
    /// Whether those are too few to decode.
    is_starved: bool,
    alignment: Alignment,
    protocol: Protocol,
    /// The context of the committed elements.
    pub context: Option<Context>,
    pub timestamp: Option<u64>,
    /// Whether tracing has been on, in one context, since that timestamp.
    is_ticking: bool,
    /// For how long that was so in the last turn.
    pub ticks: u64,
    /// The next turn ends at the first timestamp from this one on.
    pub deadline: Option<u64>,
}

impl Reader {
    /// Gives `consumer` elements until the context changes or the bytes run out.
    ///
    /// The outcome counts only bytes.
    pub fn read(&mut self, consumer: &mut impl Consumer) -> Outcome {
        let (start, mut outcome) = (self.at, Outcome::default());
        let mut skipped = 0;
        let deadline = self.deadline.take();
        self.ticks = 0;
        while !self.is_starved {
            if let Some(element) = self.protocol.elements.pop() {
                match element {
                    Element::Context(new) if self.context.replace(new) != Some(new) => {
                        self.is_ticking = false;
                        break;
                    }
                    Element::TraceOn => self.is_ticking = false,
                    Element::Note(Event::Timestamp(time)) => {
                        let last = self.timestamp.replace(time).filter(|_| self.is_ticking);
                        let passed = time.saturating_sub(last.unwrap_or(time));
                        (self.ticks, self.is_ticking) = (self.ticks.saturating_add(passed), true);
                        if deadline.is_some_and(|deadline| time >= deadline) {
                            consumer.element(element);
                            break;
                        }
                    }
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
    pub trace_id: u8,
    pub reader: Reader,
    pub status: Status,
    pub flow: Flow,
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
                is_ticking: false,
                ticks: 0,
                deadline: None,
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
                outcome += self.pass_over(Skip::AfterError, None, |_| {});
                continue;
            }
            let mut served = None;
            serve(Turn {
                source: self,
                outcome: &mut served,
                ticks: None,
            });
            outcome += served.unwrap_or_else(|| self.pass_over(Skip::BeforeSwitchIn, None, |_| {}));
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

    /// Reads a turn without following the program. If it has a context, its bytes count as `cause`.
    pub fn pass_over(
        &mut self,
        cause: Skip,
        transcript: Option<&mut Transcript>,
        events: impl FnMut(Event),
    ) -> Outcome {
        let context = self.reader.context;
        let mut bystander = Bystander {
            status: &mut self.status,
            outcome: Outcome::default(),
            events,
        };
        let mut outcome = match transcript {
            Some(transcript) => self.reader.read(&mut Scribe(transcript, &mut bystander)),
            None => self.reader.read(&mut bystander),
        };
        outcome += bystander.outcome;
        outcome.cut_calls += self.flow.abandon();
        if context.is_some() {
            let bytes = std::mem::take(&mut outcome.decoded_bytes) as usize;
            outcome.skip(cause, bytes);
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
