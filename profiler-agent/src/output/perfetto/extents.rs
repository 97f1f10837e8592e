//! The stretch of time that each of a thread's samples and waits is drawn over.

use std::ops::Range;

use crate::profile::{Profile, SlowCall, Span, State};

/// The longest that a sample of another event than the clock is drawn.
const MAX_GUESS_NS: u64 = 10_000_000;

/// One range for each of `spans`, which are in order. No two overlap.
///
/// A sample is drawn over its period, around its time. It meets a neighbour that is about that far
/// away, and stays within its slow call.
pub fn extents(profile: &Profile, spans: &[&Span], slow: &[&SlowCall]) -> Vec<Range<u64>> {
    let guess = usual_distance(spans).min(MAX_GUESS_NS);
    // What is known of a span, and how far it reaches to each side of that.
    let shape = |span: &Span| match span.stack.state {
        State::Running if profile.measures[span.stack.measure as usize].counts_time => {
            (span.start..span.start, span.period.div_ceil(2))
        }
        State::Running => (span.start..span.start, guess.div_ceil(2)),
        _ => (span.start..span.start.saturating_add(span.period), 0),
    };
    let mut extents: Vec<Range<u64>> = Vec::with_capacity(spans.len());
    let mut before = None;
    for span in spans {
        let (known, reach) = shape(span);
        let mut extent = known.start.saturating_sub(reach)..known.end.saturating_add(reach);
        if let (Some(last), Some((last_end, last_reach))) = (extents.last_mut(), before) {
            let (gap, both) = (
                known.start.saturating_sub(last_end) as f64,
                last_reach as f64 + reach as f64,
            );
            // Samples are a period apart, but a wait comes at any moment within one.
            let slack = if reach.min(last_reach) == 0 { 2.5 } else { 1.5 };
            if both > 0.0 && gap <= both * slack {
                let share = (gap * last_reach as f64 / both) as u64;
                last.end = u64::saturating_add(last_end, share).max(last.start);
                extent.start = if reach == 0 { extent.start } else { last.end };
            }
            extent.start = extent.start.max(last.end);
        }
        extent.end = extent.end.max(extent.start);
        extents.push(extent);
        before = Some((known.end, reach));
    }
    for (span, extent) in spans.iter().zip(&mut extents) {
        let latest = slow[..slow.partition_point(|call| call.start <= span.start)].last();
        let around = latest.filter(|call| span.start <= call.end);
        if let Some(call) = around.filter(|_| span.stack.state == State::Running) {
            extent.start = extent.start.max(call.start).min(extent.end);
            extent.end = extent.end.min(call.end).max(extent.start);
        }
    }
    extents
}

/// The median time from one sample to the next.
fn usual_distance(spans: &[&Span]) -> u64 {
    let pairs = spans.windows(2);
    let mut distances: Vec<_> = pairs.map(|pair| pair[1].start - pair[0].start).collect();
    match distances.len() {
        0 => u64::MAX,
        count => *distances.select_nth_unstable(count / 2).1,
    }
}
