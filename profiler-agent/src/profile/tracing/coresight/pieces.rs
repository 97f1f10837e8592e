//! Holds the trace of one AUX buffer until `AUX` records say what its parts are.

use std::collections::VecDeque;
use std::ops::Range;

/// An `AUXTRACE` record is padded to a multiple of this.
const ALIGNMENT: usize = 8;

struct Piece {
    offset: u64,
    bytes: Vec<u8>,
    /// How many of them were claimed.
    claimed: usize,
}

#[derive(Default)]
pub struct Pieces {
    /// By offset. Copies of an overwrite buffer can overlap.
    pieces: VecDeque<Piece>,
    /// The position up to which trace was claimed.
    position: u64,
    /// Where the newest piece ends.
    end: u64,
    held_bytes: usize,
    /// Bytes that were dropped without a record for them.
    unclaimed_bytes: u64,
}

impl Pieces {
    pub fn push(&mut self, offset: u64, bytes: &[u8]) {
        self.end = offset.saturating_add(bytes.len() as u64);
        self.held_bytes += bytes.len();
        self.pieces.push_back(Piece {
            offset,
            bytes: bytes.to_vec(),
            claimed: 0,
        });
    }

    pub fn held_bytes(&self) -> usize {
        self.held_bytes
    }

    /// Whether the recorder has read the buffer up to `position`.
    pub fn has_reached(&self, position: u64) -> bool {
        self.end >= position
    }

    /// Returns what there is of `range` and was not claimed before, and drops all that is older.
    pub fn claim(&mut self, range: Range<u64>) -> &[u8] {
        while self
            .pieces
            .get(1)
            .is_some_and(|next| next.offset <= range.start)
        {
            self.drop_oldest();
        }
        let start = range.start.max(self.position);
        let within = |piece: &Piece| {
            let index = |at: u64| {
                at.saturating_sub(piece.offset)
                    .min(piece.bytes.len() as u64)
            };
            index(start) as usize..index(range.end.max(start)) as usize
        };
        let pieces = self
            .pieces
            .iter_mut()
            .take_while(|piece| piece.offset < range.end);
        let Some(piece) = pieces.max_by_key(|piece| within(piece).len()) else {
            return &[];
        };
        let found = within(piece);
        self.position = self.position.max(range.end);
        piece.claimed += found.len();
        &piece.bytes[found]
    }

    /// Drops all pieces, and returns how many bytes no record has claimed since the last time.
    pub fn clear(&mut self) -> u64 {
        while !self.pieces.is_empty() {
            self.drop_oldest();
        }
        std::mem::take(&mut self.unclaimed_bytes)
    }

    fn drop_oldest(&mut self) {
        if let Some(Piece { bytes, claimed, .. }) = self.pieces.pop_front() {
            self.held_bytes -= bytes.len();
            self.unclaimed_bytes +=
                (bytes.len().saturating_sub(claimed) / ALIGNMENT * ALIGNMENT) as u64;
        }
    }
}
