//! The CoreSight trace formatter's frames (Arm IHI 0029), which interleave several sources.
//!
//! A frame is 16 bytes. An even byte with bit 0 set changes the trace ID; any other is data. The
//! last byte has a flag for each even byte: its data's bit 0, or that its ID comes a byte late.

const FRAME_BYTES: usize = 16;
/// Bit 0 of each even byte.
const ID_BITS: u128 = 0x0001_0001_0001_0001_0001_0001_0001_0001;
/// A frame synchronization packet, which can come between frames.
const SYNC: [u8; 4] = 0x7fff_ffff_u32.to_le_bytes();
/// Linux marks lost trace with so many of them in a row.
const BARRIER_SYNCS: u8 = 4;

/// Takes what frames hold.
pub(super) trait Demultiplexer {
    /// Takes data of the source `id`, which is `None` before the first ID.
    fn data(&mut self, id: Option<u8>, bytes: &[u8]);
    /// What follows does not follow on.
    fn barrier(&mut self);
}

/// The state between the pieces of a framed stream.
#[derive(Default)]
pub(super) struct Frames {
    id: Option<u8>,
    /// The start of a frame that the last piece cut off.
    cut: Vec<u8>,
    syncs: u8,
}

impl Frames {
    /// The bytes at the start of a buffer's last `len` that belong to a frame that began earlier.
    pub fn misalignment(len: usize) -> usize {
        len % FRAME_BYTES
    }

    /// The bytes that wait for the rest of their frame.
    pub fn held_bytes(&self) -> usize {
        self.cut.len()
    }

    /// Unpacks the next piece, which may be cut anywhere.
    pub fn unpack(&mut self, mut bytes: &[u8], out: &mut impl Demultiplexer) {
        while !self.cut.is_empty() && !bytes.is_empty() {
            let mut cut = std::mem::take(&mut self.cut);
            let (head, rest) = bytes.split_at(bytes.len().min(FRAME_BYTES - cut.len()));
            cut.extend_from_slice(head);
            self.cut = self.unpack_whole(&cut, out).to_vec();
            bytes = rest;
        }
        let rest = self.unpack_whole(bytes, out);
        self.cut.extend_from_slice(rest);
    }

    /// Returns what is left after the last whole frame.
    fn unpack_whole<'a>(&mut self, mut bytes: &'a [u8], out: &mut impl Demultiplexer) -> &'a [u8] {
        loop {
            if let Some(rest) = bytes.strip_prefix(&SYNC) {
                bytes = rest;
                self.syncs = (self.syncs + 1) % BARRIER_SYNCS;
                if self.syncs == 0 {
                    self.id = None;
                    out.barrier();
                }
            } else if let Some((frame, rest)) = bytes.split_first_chunk() {
                bytes = rest;
                self.syncs = 0;
                self.frame(*frame, out);
            } else {
                return bytes;
            }
        }
    }

    #[inline(always)]
    fn frame(&mut self, frame: [u8; FRAME_BYTES], out: &mut impl Demultiplexer) {
        const LAST: usize = FRAME_BYTES - 1;
        let (word, flags) = (u128::from_le_bytes(frame), frame[LAST]);
        let spread = |four: u8| u128::from(u64::from(four) * 0x2000_4000_8001) & ID_BITS;
        let mut data = (word | spread(flags & 0xf) | spread(flags >> 4) << 64).to_le_bytes();
        let mut changes = word & ID_BITS;
        if changes == 0 {
            return out.data(self.id, &data[..LAST]);
        }
        let mut start = 0;
        while changes != 0 {
            let at = changes.trailing_zeros() as usize / 8;
            changes &= changes - 1;
            let is_late = at + 1 < LAST && flags >> (at / 2) & 1 == 1;
            data[at] = data[at + 1];
            let end = at + usize::from(is_late);
            out.data(self.id, &data[start..end]);
            (self.id, start) = (Some(frame[at] >> 1), end + 1);
        }
        out.data(self.id, &data[start..LAST]);
    }
}
