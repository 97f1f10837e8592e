//! Finds the points at which a decoder can start.

use std::sync::LazyLock;

use memchr::memmem::Finder;

use super::packet::{Packet, Parser};

/// The PSB packet. No other sequence of packets holds these bytes.
pub(super) const PSB: [u8; 16] =
    *b"\x02\x82\x02\x82\x02\x82\x02\x82\x02\x82\x02\x82\x02\x82\x02\x82";

/// Returns the offset of the first PSB at or after `from`.
pub(super) fn find(bytes: &[u8], from: usize) -> Option<usize> {
    static FINDER: LazyLock<Finder<'static>> = LazyLock::new(|| Finder::new(&PSB));
    let mut at = from + FINDER.find(bytes.get(from..)?)?;
    // The packet before may end in the same pattern, so the PSB is the end of the run.
    while bytes[at + PSB.len()..].starts_with(&PSB[..2]) {
        at += 2;
    }
    Some(at)
}

/// A PSB and what its status packets say.
#[derive(Clone, Copy, Debug)]
pub(super) struct SyncPoint {
    pub offset: usize,
    pub tsc: Option<u64>,
}

/// Lists the PSBs of `bytes`.
pub(super) fn sync_points(bytes: &[u8]) -> Vec<SyncPoint> {
    let offsets = std::iter::successors(find(bytes, 0), |at| find(bytes, at + PSB.len()));
    let points = offsets.map(|offset| SyncPoint {
        offset,
        tsc: status_tsc(&bytes[offset + PSB.len()..]),
    });
    points.collect()
}

fn status_tsc(mut status: &[u8]) -> Option<u64> {
    let mut parser = Parser::default();
    loop {
        match parser.parse(status).ok()? {
            (Packet::Tsc(tsc), _) => return Some(tsc),
            (Packet::PsbEnd | Packet::Psb | Packet::Ovf, _) => return None,
            (_, length) => status = &status[length..],
        }
    }
}
