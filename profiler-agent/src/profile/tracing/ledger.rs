//! Holds one thread's calls until their times and depths are known, then moves them to the timeline.

use crate::profile::{Timeline, TracedCall};

/// In place of the function of an entry that was no call after all.
const STRUCK: u32 = u32::MAX;

/// Where calls go.
pub struct Outlets<'a> {
    pub timeline: &'a mut Timeline,
    /// Whether all go to its `calls`.
    pub keeps_all: bool,
    /// Which functions' calls go to its `watched`.
    pub is_watched: &'a mut dyn FnMut(u32) -> bool,
    /// The thread that they are of.
    pub tid: u32,
}

/// Trace that has no break. Its calls reach to the first of the next.
#[derive(Default)]
struct Stretch {
    first: usize,
    is_anchored: bool,
    /// Whether it goes on from the last one that was handed over.
    continues: bool,
}

/// The calls that the last stretch left open in one list, each with its index there.
#[derive(Default)]
struct LooseEnds(Vec<(usize, TracedCall)>);

#[derive(Default)]
pub struct Ledger {
    pub calls: Vec<TracedCall>,
    /// How many it may hold.
    pub limit: usize,
    left_out: u64,
    stretches: Vec<Stretch>,
    /// The functions that the last stretch left open, and whether it was anchored.
    last_stack: (Vec<u32>, bool),
    all: LooseEnds,
    watched: LooseEnds,
}

impl Ledger {
    /// Returns its index, if there is room.
    #[inline]
    pub fn add(&mut self, call: TracedCall) -> Option<usize> {
        let index = self.calls.len();
        if index >= self.limit {
            self.left_out += 1;
            return None;
        }
        self.calls.push(call);
        Some(index)
    }

    pub fn strike(&mut self, call: usize) {
        self.calls[call].function = STRUCK;
    }

    pub fn begin_stretch(&mut self) {
        let first = self.calls.len();
        self.stretches.pop_if(|last| last.first == first);
        self.stretches.push(Stretch {
            first,
            ..Stretch::default()
        });
    }

    pub fn continue_last(&mut self) {
        (self.stretches.last_mut().into_iter()).for_each(|last| last.continues = true);
    }

    pub fn anchor_last(&mut self, is_anchored: bool) {
        (self.stretches.last_mut().into_iter()).for_each(|last| last.is_anchored = is_anchored);
    }

    /// Moves all calls, which must have ended, to `outlets`.
    pub fn hand_over(&mut self, is_timed: bool, outlets: &mut Outlets<'_>) {
        let (mut calls, stretches) = (
            std::mem::take(&mut self.calls),
            std::mem::take(&mut self.stretches),
        );
        let ends = stretches.iter().skip(1).map(|next| next.first);
        for (stretch, end) in stretches.iter().zip(ends.chain([calls.len()])) {
            let calls = &mut calls[stretch.first..end];
            let (start, top) = (
                calls.first().map_or(0, |first| first.start),
                calls.iter().map(|call| call.depth).min().unwrap_or(0),
            );
            for call in &mut *calls {
                call.depth -= top;
                (call.tid, call.is_anchored) = (outlets.tid, stretch.is_anchored);
                call.is_timed = is_timed;
                if call.is_cut_at_start {
                    call.start = start;
                }
            }
            self.hand_over_stretch(stretch, calls, outlets);
        }
        outlets.timeline.calls_left_out += std::mem::take(&mut self.left_out);
    }

    fn hand_over_stretch(
        &mut self,
        stretch: &Stretch,
        calls: &[TracedCall],
        outlets: &mut Outlets<'_>,
    ) {
        // The callers from before the stretch were found one by one, and belong in front.
        let calls = calls.iter().filter(|call| call.function != STRUCK);
        let mut earlier: Vec<_> = calls.clone().filter(|call| call.is_cut_at_start).collect();
        earlier.sort_by_key(|call| call.depth);
        let later = calls.filter(|call| !call.is_cut_at_start);
        let calls = earlier.iter().copied().chain(later);

        let (functions, was_anchored) = &self.last_stack;
        let joins = stretch.continues
            && stretch.is_anchored == *was_anchored
            && earlier.iter().map(|call| &call.function).eq(functions);
        let open = calls.clone().filter(|call| call.is_cut_at_end);
        let open = open.map(|call| call.function).collect();
        self.last_stack = (open, stretch.is_anchored);

        let all = outlets.keeps_all.then(|| calls.clone());
        let timeline = &mut *outlets.timeline;
        (self.all).append(all.into_iter().flatten(), joins, &mut timeline.calls);
        let watched = calls.filter(|call| (outlets.is_watched)(call.function));
        self.watched.append(watched, joins, &mut timeline.watched);
    }
}

impl LooseEnds {
    /// Adds `calls` to `list`. If the stretch `joins` the last, its first calls are the rest of
    /// those that were left open, unless these have been taken away meanwhile.
    fn append<'a>(
        &mut self,
        calls: impl Iterator<Item = &'a TracedCall>,
        joins: bool,
        list: &mut Vec<TracedCall>,
    ) {
        let mut ends = std::mem::take(&mut self.0);
        if !joins || ends.iter().any(|(at, call)| list.get(*at) != Some(call)) {
            ends.clear();
        }
        let mut ends = ends.into_iter();
        for call in calls {
            let index = match ends.next() {
                Some((index, _)) => {
                    (list[index].end, list[index].is_cut_at_end) = (call.end, call.is_cut_at_end);
                    index
                }
                None => {
                    list.push(*call);
                    list.len() - 1
                }
            };
            if call.is_cut_at_end {
                self.0.push((index, list[index]));
            }
        }
    }
}
