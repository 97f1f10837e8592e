//! Puts a sample's calls on top of those that the thread's earlier samples showed.
//!
//! The hardware holds a window on the top of the stack. A call to a full window pushes the oldest
//! entry out, and a return clears the newest, so the window's base rises only while it is full and
//! falls only while it is empty (Intel SDM, volume 3, "LBR Stack Enhancement").

use profiler_ebpf::annotation::MAX_USER_FRAMES;

use super::Stitch;

/// A call that has not returned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Call {
    pub from: u64,
    pub to: u64,
    /// The start of the function that made it.
    pub caller: u64,
}

/// What the hardware held at one sample.
#[derive(Debug)]
pub struct Window {
    /// Oldest first.
    pub calls: Vec<Call>,
    /// The start of the running function.
    pub leaf: u64,
    /// The slot of the newest call, which follows the stack's depth modulo `capacity`.
    pub index: Option<usize>,
    pub capacity: usize,
}

/// What is known of a thread's stack.
#[derive(Debug, Default)]
pub struct History {
    /// The stack at the last sample, oldest first.
    pub calls: Vec<Call>,
    /// Whether the first of them is the root's.
    pub is_whole: bool,
    /// Whether the hardware can have been wiped since then without a record of it.
    pub may_be_wiped: bool,
    /// The running function, or `None` before the first sample.
    leaf: Option<u64>,
    /// Where in `calls` the last window began.
    base: usize,
    index: Option<usize>,
    /// How far the stack has lately moved between samples, in sixteenths of a frame.
    pace: usize,
}

/// A place in the known stack at which a window can begin.
#[derive(Clone, Copy, Debug)]
struct Fit {
    base: usize,
    /// The calls from there on that are the same in both.
    shared: usize,
    /// The fewest calls and returns that lead to it.
    travel: usize,
    suits_index: bool,
}

impl History {
    /// Goes on to the stack of `window`, which `is_whole` if it has the root's call.
    pub fn advance(&mut self, window: &Window, is_whole: bool) -> Stitch {
        let moved = self.moved(window);
        if let Some(moved) = moved {
            let distance = moved.min(window.capacity - moved);
            self.pace = (self.pace * 7 + 16 * distance) / 8;
        }
        let found = match self.leaf {
            _ if is_whole => Err(Stitch::NotNeeded),
            None => Err(Stitch::NoHistory),
            Some(leaf) => self.choose(window, &self.fits(window, leaf, moved), moved.is_some()),
        };
        self.base = found.unwrap_or(0);
        self.is_whole = is_whole || self.is_whole && found.is_ok();
        self.calls.truncate(self.base);
        self.calls.extend(&window.calls);
        if let excess @ 1.. = self.calls.len().saturating_sub(MAX_USER_FRAMES) {
            self.calls.drain(..excess);
            (self.base, self.is_whole) = (self.base.saturating_sub(excess), false);
        }
        (self.leaf, self.index) = (Some(window.leaf), window.index);
        found.err().unwrap_or(Stitch::Made)
    }

    /// How much deeper the stack has become, modulo the capacity.
    fn moved(&self, window: &Window) -> Option<usize> {
        Some(window.index?.wrapping_sub(self.index?) % window.capacity)
    }

    /// Every place at which the known stack is in the function that the window begins in.
    fn fits(&self, window: &Window, leaf: u64, moved: Option<usize>) -> Vec<Fit> {
        let (known, count) = (self.calls.len(), window.calls.len());
        let first = window.calls.first().map_or(window.leaf, |call| call.caller);
        let functions = self.calls.iter().map(|call| call.caller).chain([leaf]);
        let places = functions.enumerate().filter(|&(_, at)| at == first);
        let fit = |(base, _)| {
            let shared = common(&self.calls[base..], &window.calls);
            let kept = if base < self.base { 0 } else { shared };
            let overflow =
                usize::from(base > self.base) * 2 * window.capacity.saturating_sub(count);
            Fit {
                base,
                shared,
                travel: (known - base - kept) + (count - kept) + overflow,
                suits_index: moved.is_none_or(|moved| {
                    (base + count).wrapping_sub(known) % window.capacity == moved
                }),
            }
        };
        places.map(fit).collect()
    }

    /// The base of the one fit that can be trusted.
    fn choose(&self, window: &Window, fits: &[Fit], has_index: bool) -> Result<usize, Stitch> {
        // The base rises only as calls push entries out, so the new oldest was there before.
        let possible = fits
            .iter()
            .filter(|fit| fit.suits_index && (fit.shared > 0 || fit.base <= self.base));
        let best = possible
            .min_by_key(|fit| fit.travel)
            .ok_or(Stitch::NoMatch)?;

        let calls = &window.calls;
        let recurs = (1..calls.len()).filter(|&at| calls[at].caller == calls[0].caller);
        let in_window = recurs.map(|at| common(&calls[at..], calls));
        let in_known = fits.iter().filter(|fit| fit.base != best.base);
        let rival = in_known.map(|fit| fit.shared).chain(in_window).max();
        let is_distinct = rival.is_none_or(|rival| best.shared >= rival + 4);
        let is_calm =
            has_index && self.pace <= 2 * window.capacity && best.travel <= window.capacity;
        let is_witnessed = best.shared > 0 || has_index;
        if self.may_be_wiped && !(has_index && best.shared > 0) {
            Err(Stitch::Ambiguous)
        } else if is_distinct && is_witnessed || is_calm {
            Ok(best.base)
        } else {
            Err(Stitch::Ambiguous)
        }
    }
}

/// The length of the common start.
fn common(a: &[Call], b: &[Call]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}
