//! Puts a sample's calls on top of those that the thread's earlier samples showed.
//!
//! The hardware holds a window on the top of the stack. A call to a full window pushes the oldest
//! entry out, and a return clears the newest, so the window's base rises only while it is full and
//! falls only while it is empty (Intel SDM, volume 3, "LBR Stack Enhancement").

use profiler_ebpf::annotation::MAX_USER_FRAMES;

use super::Stitch;

/// The pace is a moving average over about this many samples, and is kept in units of its inverse.
const PACE_SAMPLES: usize = 16;
/// In recursion, content alone decides only if one fit shares this many times as many calls as any
/// other, and `MARGIN` more.
const LEAD: usize = 3;
const MARGIN: usize = 6;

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
    /// How far the window's base has lately moved between samples, as the index shows it.
    pace: Option<usize>,
}

/// A place in the known stack at which a window can begin.
#[derive(Clone, Copy, Debug)]
struct Fit {
    base: usize,
    /// The calls from there on that are the same in both.
    shared: usize,
    /// The fewest calls and returns that lead to it.
    travel: usize,
}

impl History {
    /// Drops the stack. The pace belongs to the program, so it stays.
    pub fn forget(&mut self) {
        *self = Self {
            pace: self.pace,
            ..Self::default()
        };
    }

    /// Goes on to the stack of `window`, which `is_whole` if it has the root's call.
    pub fn advance(&mut self, window: &Window, is_whole: bool) -> Stitch {
        let rise = self.rise(window);
        if let Some(rise) = rise {
            // A base that jumps at random moves a quarter of the capacity on average.
            let pace = self.pace.unwrap_or(PACE_SAMPLES * window.capacity / 4);
            self.pace = Some(pace - pace.div_ceil(PACE_SAMPLES) + rise.min(window.capacity - rise));
        }
        let found = match self.leaf {
            _ if is_whole => Err(Stitch::NotNeeded),
            None => Err(Stitch::NoHistory),
            Some(leaf) => self.choose(window, &self.fits(window, leaf), rise),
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

    /// How far the window's base has risen, modulo the capacity.
    fn rise(&self, window: &Window) -> Option<usize> {
        let base = window.index?.wrapping_sub(window.calls.len());
        let last = self.index?.wrapping_sub(self.calls.len() - self.base);
        Some(base.wrapping_sub(last) % window.capacity)
    }

    /// Every place at which the known stack is in the function that the window begins in.
    fn fits(&self, window: &Window, leaf: u64) -> Vec<Fit> {
        let (known, count) = (self.calls.len(), window.calls.len());
        let first = window.calls.first().map_or(window.leaf, |call| call.caller);
        let functions = self.calls.iter().map(|call| call.caller).chain([leaf]);
        let places = functions.enumerate().filter(|&(_, at)| at == first);
        let fit = |(base, _)| {
            let shared = common(&self.calls[base..], &window.calls);
            // To lower its base the window had to empty, and to raise it, to fill.
            let kept = if base < self.base { 0 } else { shared };
            let to_fill = usize::from(base > self.base) * window.capacity.saturating_sub(count);
            Fit {
                base,
                shared,
                travel: (known - base - kept) + (count - kept) + 2 * to_fill,
            }
        };
        places.map(fit).collect()
    }

    /// The base of the one fit that can be trusted.
    fn choose(&self, window: &Window, fits: &[Fit], rise: Option<usize>) -> Result<usize, Stitch> {
        let capacity = window.capacity;
        // The index gives the base only modulo the capacity. The nearest such base is the true one if
        // the base moves little, and it does if the moves that the index shows are far from random.
        let is_slow = |sixteenths: usize| {
            let limit = PACE_SAMPLES * capacity * sixteenths / 16;
            rise.is_some() && self.pace.is_some_and(|pace| pace <= limit)
        };
        let possible = fits.iter().filter(|fit| {
            let suits = |rise| fit.base.wrapping_sub(self.base) % capacity == rise;
            // Where the base rose to a call that is new, the frames under it may be new too.
            rise.is_none_or(suits) && (fit.shared > 0 || fit.base <= self.base)
        });
        let Some(best) = possible.min_by_key(|fit| fit.travel) else {
            // After a tail call, a frame is in another function. Only the index can place that.
            let fall = rise.map(|rise| (capacity - rise) % capacity);
            return fall
                .filter(|&fall| fall < capacity / 4 && is_slow(1) && !self.may_be_wiped)
                .and_then(|fall| self.base.checked_sub(fall))
                .ok_or(Stitch::NoMatch);
        };

        let is_near = is_slow(3) && best.base.abs_diff(self.base) < capacity / 2;
        let is_witnessed = match (best.shared > 0, rise.is_some()) {
            (by_content, by_index) if self.may_be_wiped => by_content && by_index,
            (by_content, by_index) => by_content || by_index,
        };
        let is_distinct = match self.rival(window, fits, best) {
            // A function can recur in the part of the stack that is unknown.
            None if self.is_whole || rise.is_some() => true,
            rival => best.shared >= LEAD * rival.unwrap_or(0) + MARGIN,
        };
        (is_witnessed && (is_distinct || is_near))
            .then_some(best.base)
            .ok_or(Stitch::Ambiguous)
    }

    /// The most calls that the window shares with another place in its first function, if that recurs.
    fn rival(&self, window: &Window, fits: &[Fit], best: &Fit) -> Option<usize> {
        let calls = &window.calls;
        let recurrences = (1..calls.len()).filter(|&at| calls[at].caller == calls[0].caller);
        let in_window = recurrences.map(|at| common(&calls[at..], calls));
        let others = fits.iter().filter(|fit| fit.base != best.base);
        others.map(|fit| fit.shared).chain(in_window).max()
    }
}

/// The length of the common start.
fn common(a: &[Call], b: &[Call]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

#[cfg(test)]
mod tests {
    use super::*;

    const CAPACITY: usize = 32;

    /// Samples a stack that takes a step towards a random depth up to `steps` times between samples.
    /// `callee` picks the function that another calls. Returns the samples that were whole and wrong.
    fn walk(
        seed: u64,
        steps: usize,
        has_index: bool,
        callee: impl Fn(u64, &mut fastrand::Rng) -> u64,
    ) -> (usize, usize) {
        let mut random = fastrand::Rng::with_seed(seed);
        let (mut stack, mut history) = (Vec::<Call>::new(), History::default());
        let (mut base, mut goal, mut whole, mut wrong) = (0, 0, 0, 0);
        for _ in 0..500 {
            for _ in 0..random.usize(..=steps) {
                if stack.len() == goal {
                    goal = random.usize(1..200);
                } else if stack.len() > goal {
                    stack.pop();
                } else {
                    let caller = stack.last().map_or(1, |call| call.to);
                    let to = callee(caller, &mut random);
                    let from = caller ^ to.rotate_left(32);
                    stack.push(Call { from, to, caller });
                }
                base = base.clamp(stack.len().saturating_sub(CAPACITY), stack.len());
            }
            let window = Window {
                calls: stack[base..].to_vec(),
                leaf: stack.last().map_or(1, |call| call.to),
                index: has_index.then_some(stack.len() % CAPACITY),
                capacity: CAPACITY,
            };
            history.advance(&window, base == 0);
            let is_false_claim = history.is_whole && history.calls != stack;
            wrong += usize::from(!stack.ends_with(&history.calls) || is_false_claim);
            whole += usize::from(history.is_whole);
        }
        (whole, wrong)
    }

    /// Each function has one caller, so content cannot mislead.
    fn tree(caller: u64, random: &mut fastrand::Rng) -> u64 {
        fastrand::Rng::with_seed(caller ^ random.u64(..2) << 40).u64(..)
    }

    fn recursion(caller: u64, _: &mut fastrand::Rng) -> u64 {
        (caller + 1).min(4)
    }

    #[test]
    fn content_is_enough_without_recursion() {
        for (seed, steps) in (0..40).zip([3, 30, 300, 3000].into_iter().cycle()) {
            let (whole, wrong) = walk(seed, steps, false, tree);
            assert_eq!(wrong, 0, "seed {seed}");
            assert!(steps > 3 || whole > 25, "seed {seed}: {whole}");
        }
    }

    #[test]
    fn the_index_follows_slow_recursion() {
        for seed in 0..20 {
            assert_eq!(walk(seed, 5, true, recursion), (500, 0), "seed {seed}");
        }
    }

    #[test]
    fn recursion_is_refused_when_fast_or_without_an_index() {
        for seed in 0..20 {
            assert_eq!(walk(seed, 5, false, recursion).1, 0, "seed {seed}");
        }
        // Random moves can look slow for a while, but not in one sample of a thousand.
        let wrong = (0..20).map(|seed| walk(seed, 1000, true, recursion).1);
        assert!(wrong.sum::<usize>() < 10);
    }
}
