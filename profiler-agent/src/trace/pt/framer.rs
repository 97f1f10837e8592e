//! Cuts a stream into packets, however it is split into pieces, and recovers from damage.

use super::packet::{Packet, Parser, Unparsed};
use super::psb::{self, PSB};
use crate::trace::{Outcome, Skip, TraceError};

/// What a [`Framer`] gives its packets to.
pub(super) trait Consumer {
    /// May take packets straight from `bytes`, moving `at` past those that it took.
    fn skim(&mut self, _bytes: &[u8], _at: &mut usize) -> Result<(), TraceError> {
        Ok(())
    }

    /// Takes the packet at `offset` of the piece, which is 0 if it began in an earlier piece.
    fn packet(&mut self, packet: Packet, offset: usize) -> Result<(), TraceError>;

    /// Completes any work that was put off: no more packets come for now.
    fn pause(&mut self) -> Result<(), TraceError> {
        Ok(())
    }

    /// Whether packets are being passed over, in search of an address to go on from.
    fn is_lost(&self) -> bool {
        false
    }

    /// Learns of an error, its own or the framer's. The next packet is a PSB.
    fn fail(&mut self, error: TraceError);
}

/// The position in a stream of packets.
pub(super) struct Framer {
    parser: Parser,
    /// Why bytes are being skipped, while a PSB is sought.
    seeking: Option<Skip>,
    /// The end of the last piece, if it may be the start of a packet.
    carry: Vec<u8>,
    /// The PAD packets that the stream ends in.
    trailing_pads: usize,
}

impl Default for Framer {
    fn default() -> Self {
        Self {
            parser: Parser::default(),
            seeking: Some(Skip::BeforeSync),
            carry: Vec::new(),
            trailing_pads: 0,
        }
    }
}

impl Framer {
    /// Takes back the last `zeros` bytes, which were not trace. Fails if they completed a packet.
    pub fn retract(&mut self, zeros: usize) -> bool {
        let kept = self.carry.len().checked_sub(zeros);
        self.carry.truncate(kept.unwrap_or(0));
        kept.is_some() || self.seeking.is_some() || self.trailing_pads >= zeros
    }

    /// Passes on the packets of the next piece, and returns what became of its bytes.
    pub fn feed(&mut self, piece: &[u8], consumer: &mut impl Consumer) -> Outcome {
        let mut joined = std::mem::take(&mut self.carry);
        let carried = joined.len();
        let bytes = if carried == 0 {
            piece
        } else {
            joined.extend_from_slice(piece);
            &joined
        };
        let mut outcome = Outcome::default();
        let mut counted = carried;
        let mut count = |up_to: usize, cause: Option<Skip>| {
            let length = up_to.saturating_sub(counted);
            counted += length;
            match cause {
                Some(cause) => outcome.skip(cause, length),
                None => outcome.decoded_bytes += length as u64,
            }
        };
        let (mut at, mut lost) = (0, 0);
        loop {
            if self.seeking.is_some() {
                // Only the two bytes after the pattern show that it has ended.
                let whole = PSB.len() + 2;
                let Some(found) = psb::find(bytes, at).filter(|at| at + whole <= bytes.len())
                else {
                    at = at.max(bytes.len().saturating_sub(whole - 1));
                    break;
                };
                at = found;
                count(at, self.seeking.take());
                self.parser = Parser::default();
            }
            let Err(error) = self.deliver(bytes, &mut at, carried, &mut lost, consumer) else {
                break;
            };
            consumer.fail(error);
            count(at, None);
            self.seeking = Some(Skip::AfterError);
            // Damage can make a packet swallow the start of a PSB. This is too little to find
            // one again that was passed on whole.
            at = at.saturating_sub(PSB.len() - 1);
        }
        count(bytes.len(), self.seeking);
        let lost = outcome.decoded_bytes.min(lost as u64);
        outcome.decoded_bytes -= lost;
        outcome.skip(Skip::AfterError, lost as usize);
        self.carry = bytes[at..].to_vec();
        outcome
    }

    /// Passes on packets from `at`, which stops at the first that is incomplete or in error.
    ///
    /// `lost` counts the bytes of those that the consumer passed over.
    fn deliver(
        &mut self,
        bytes: &[u8],
        at: &mut usize,
        carried: usize,
        lost: &mut usize,
        consumer: &mut impl Consumer,
    ) -> Result<(), TraceError> {
        loop {
            if !self.parser.is_in_block() {
                let before = *at;
                consumer.skim(bytes, at)?;
                if *at > before {
                    self.trailing_pads = 0;
                }
            }
            match self.parser.parse(&bytes[*at..]) {
                Ok((packet, length)) => {
                    consumer.packet(packet, at.saturating_sub(carried))?;
                    *at += length;
                    *lost += length * usize::from(consumer.is_lost());
                    self.trailing_pads = match packet {
                        Packet::Pad => self.trailing_pads + 1,
                        _ => 0,
                    };
                }
                Err(Unparsed::Truncated) => return consumer.pause(),
                Err(Unparsed::Invalid) => return consumer.pause().and(Err(TraceError::BadPacket)),
            }
        }
    }
}

/// Calls `each` with the offset of every packet from the first PSB on, and with the packet.
///
/// After bytes that are no packet it goes on at the next PSB. The outcome counts errors and bytes.
pub fn packets(bytes: &[u8], each: impl FnMut(usize, Packet)) -> Outcome {
    struct Lister<F>(F, Outcome);

    impl<F: FnMut(usize, Packet)> Consumer for Lister<F> {
        fn packet(&mut self, packet: Packet, offset: usize) -> Result<(), TraceError> {
            (self.0)(offset, packet);
            Ok(())
        }

        fn fail(&mut self, error: TraceError) {
            self.1.fail(error);
        }
    }

    let mut lister = Lister(each, Outcome::default());
    let mut outcome = Framer::default().feed(bytes, &mut lister);
    outcome += lister.1;
    outcome
}
