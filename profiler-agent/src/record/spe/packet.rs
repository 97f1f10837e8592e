//! The packets of a record. A header has one byte, or two if its index is above 7.

use super::Loss;

/// The header of the address of the sampled instruction.
pub const INSTRUCTION: u8 = 0xb0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Padding,
    End,
    Timestamp,
    Events,
    DataSource,
    Context,
    Operation,
    Address,
    Counter,
}

#[derive(Clone, Copy, Debug)]
pub struct Packet {
    pub kind: Kind,
    /// Which address, counter or context it is, or the class of an operation. It is below 32.
    pub index: u8,
    pub payload: u64,
    pub len: usize,
}

/// Reads the packet that `bytes` begin with, which are at `position` of their buffer.
#[inline]
pub fn parse(bytes: &[u8], position: u64) -> Result<Packet, Loss> {
    let bare = |kind, len| Packet {
        kind,
        index: 0,
        payload: 0,
        len,
    };
    let (header, high_index, header_len) = match *bytes {
        [] | [0x20..=0x23] => return Err(Loss::CutShort),
        [0x00, ..] => {
            let zeros = bytes.iter().take_while(|&&byte| byte == 0).count();
            return Ok(bare(Kind::Padding, zeros));
        }
        [0x01, ..] => return Ok(bare(Kind::End, 1)),
        // An alignment packet, which only the first issues of the architecture had.
        [first @ 0x20..=0x23, 0x00, ..] => {
            let len = 2 + (position.wrapping_add(2).wrapping_neg() % (2 << (first & 3))) as usize;
            let packet = bytes.get(..len).map(|_| bare(Kind::Padding, len));
            return packet.ok_or(Loss::CutShort);
        }
        [
            first @ 0x20..=0x23,
            second @ (0x98..=0x9f | 0xb0..=0xb7),
            ..,
        ] => (second, first & 3, 2),
        [first, ..] => (first, 0, 1),
    };
    let (kind, index) = match header {
        0x71 => (Kind::Timestamp, 0),
        0x42 | 0x52 | 0x62 | 0x72 => (Kind::Events, 0),
        0x43 | 0x53 | 0x63 | 0x73 => (Kind::DataSource, 0),
        0x64..=0x67 => (Kind::Context, header & 3),
        0x48..=0x4b => (Kind::Operation, header & 3),
        0xb0..=0xb7 => (Kind::Address, high_index << 3 | header & 7),
        0x98..=0x9f => (Kind::Counter, high_index << 3 | header & 7),
        _ => return Err(Loss::BadPacket),
    };
    let size = 1 << (header >> 4 & 3);
    let rest = &bytes[header_len..];
    let payload = match rest.first_chunk() {
        Some(word) => u64::from_le_bytes(*word) & u64::MAX >> (64 - 8 * size),
        None => {
            let bytes = rest.get(..size).ok_or(Loss::CutShort)?.iter();
            bytes.rfold(0, |value, &byte| value << 8 | u64::from(byte))
        }
    };
    Ok(Packet {
        kind,
        index,
        payload,
        len: header_len + size,
    })
}
