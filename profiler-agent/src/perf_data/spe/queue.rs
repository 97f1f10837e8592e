//! Joins the `AUXTRACE` pieces of one buffer.

use crate::record::spe::{Decoder, Fields, Losses};

/// perf pads each piece with up to so many zeros, and only the next piece's offset tells how many.
const MAX_PADDING: usize = 7;

#[derive(Default)]
pub struct Queue {
    decoder: Decoder,
    /// The offset up to which the decoder has had the stream.
    end: u64,
    /// The zeros after that, which may be padding.
    zeros: usize,
    newest: Option<u64>,
    /// The timestamp up to which records are repeats, as where snapshots overlap.
    repeats_until: Option<u64>,
}

impl Queue {
    pub fn push(&mut self, offset: u64, piece: &[u8], mut consume: impl FnMut(&Fields)) {
        match offset.wrapping_sub(self.end) {
            zeros if zeros <= self.zeros as u64 => {
                self.decode(Some(&[0; MAX_PADDING][..zeros as usize]), &mut consume)
            }
            _ => {
                self.close(&mut consume);
                self.decoder.seek(offset);
                self.repeats_until = self.newest;
            }
        }
        let last = piece.iter().rev().take(MAX_PADDING);
        self.zeros = last.take_while(|&&byte| byte == 0).count();
        let certain = &piece[..piece.len() - self.zeros];
        self.end = offset.wrapping_add(certain.len() as u64);
        self.decode(Some(certain), &mut consume);
    }

    pub fn finish(&mut self, mut consume: impl FnMut(&Fields)) -> Losses {
        self.close(&mut consume);
        std::mem::take(&mut self.decoder.losses)
    }

    fn close(&mut self, consume: &mut impl FnMut(&Fields)) {
        let zeros = std::mem::take(&mut self.zeros);
        self.decode(Some(&[0; MAX_PADDING][..zeros]), consume);
        self.decode(None, consume);
    }

    /// `None` ends the stream.
    fn decode(&mut self, bytes: Option<&[u8]>, consume: &mut impl FnMut(&Fields)) {
        let if_new = |fields: &Fields| {
            if fields.timestamp.is_none() || fields.timestamp > self.repeats_until {
                (self.newest, self.repeats_until) = (fields.timestamp, None);
                consume(fields);
            }
        };
        match bytes {
            Some(bytes) => self.decoder.push(bytes, if_new),
            None => self.decoder.finish(if_new),
        }
    }
}
