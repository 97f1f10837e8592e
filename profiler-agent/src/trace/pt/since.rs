//! Where a thread's own part of a snapshot begins.

use super::psb::sync_points;
use super::time::widen_tsc;

/// The offset and the time of the first PSB that was written at or after `since_tsc`.
pub fn first_sync_point_since(bytes: &[u8], since_tsc: u64) -> Option<(usize, u64)> {
    let mut timed = sync_points(bytes)
        .into_iter()
        .filter_map(|point| Some((point.offset, widen_tsc(point.tsc?, since_tsc))));
    timed.find(|&(_, tsc)| tsc >= since_tsc)
}
