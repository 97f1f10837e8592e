//! Finds the records of one buffer, in pieces that may be cut anywhere.

use super::{Fields, Loss, Losses, packet};

/// The state of one AUX buffer.
#[derive(Debug, Default)]
pub struct Decoder {
    /// The start of a record whose end has yet to come.
    rest: Vec<u8>,
    /// Where the first byte that is not done with is in the stream.
    position: u64,
    /// Whether the start of the next record must be searched for.
    is_adrift: bool,
    /// What was left out. A stretch of damage counts once.
    pub losses: Losses,
}

impl Decoder {
    /// Takes the next piece, and gives `consume` each record that ends in it.
    pub fn push(&mut self, piece: &[u8], mut consume: impl FnMut(&Fields)) {
        let mut rest = std::mem::take(&mut self.rest);
        if rest.is_empty() {
            rest.extend(&piece[self.decode(piece, false, &mut consume)..]);
        } else {
            rest.extend(piece);
            rest.drain(..self.decode(&rest, false, &mut consume));
        }
        self.rest = rest;
    }

    /// Ends the stream. What is pushed next begins with a record.
    pub fn finish(&mut self, mut consume: impl FnMut(&Fields)) {
        let rest = std::mem::take(&mut self.rest);
        self.decode(&rest, true, &mut consume);
        self.is_adrift = false;
    }

    /// After [`Self::finish`], says that what comes next is at `position`, maybe within a record.
    pub fn seek(&mut self, position: u64) {
        (self.position, self.is_adrift) = (position, true);
    }

    /// Returns how many bytes it is done with.
    fn decode(&mut self, bytes: &[u8], is_last: bool, consume: &mut impl FnMut(&Fields)) -> usize {
        let mut done = 0;
        loop {
            let start = match self.is_adrift {
                true => memchr::memchr(packet::INSTRUCTION, &bytes[done..]),
                false => bytes[done..].iter().position(|&byte| byte != 0),
            };
            let Some(start) = start else {
                done = bytes.len();
                break;
            };
            done += start;
            match Fields::parse(&bytes[done..], self.position.wrapping_add(done as u64)) {
                Ok((fields, len)) if !self.is_adrift || fields.is_plausible() => {
                    consume(&fields);
                    (done, self.is_adrift) = (done + len, false);
                }
                Err(Loss::CutShort) if !is_last => break,
                outcome => {
                    if let (Err(loss), false) = (outcome, self.is_adrift) {
                        self.losses[loss] += 1;
                    }
                    (done, self.is_adrift) = (done + 1, true);
                }
            }
        }
        self.position = self.position.wrapping_add(done as u64);
        done
    }
}
