//! Gives a time to each place in one thread's trace. Timing packets fix some places, and those
//! between two are spread by instructions.

use crate::profile::TracedCall;

/// The nanoseconds that an instruction is taken to need until that has been measured.
const NOMINAL_NS: f64 = 0.5;
/// The measured pace is that of about so many instructions.
const MEMORY: f64 = (1 << 20) as f64;

/// One of a call's two times.
#[derive(Clone, Copy)]
pub enum Edge {
    Start,
    End,
}

/// How far the thread has come since the last time that is known.
#[derive(Clone, Copy, Default)]
struct Position {
    instructions: u64,
    /// Its stays out of the trace's sight, as in the kernel.
    gaps: u32,
}

#[derive(Default)]
pub struct Pace {
    /// The last time that was given out.
    time: u64,
    /// Whether `position` counts from that very time.
    is_pinned: bool,
    position: Position,
    /// Whether no instruction has run since the last gap.
    ends_in_gap: bool,
    /// Whether the steps since the last settling had times.
    has_times: bool,
    /// The edges that wait for the next time, each with the index of its call.
    waiting: Vec<(usize, Edge, Position)>,
    /// The nanoseconds and the instructions of recent stretches without a gap.
    measured: (f64, f64),
}

impl Pace {
    /// Starts at `time`, unless that is 0.
    pub fn since(time: u64) -> Self {
        Self {
            time,
            is_pinned: time != 0,
            ..Self::default()
        }
    }

    #[inline]
    pub fn run(&mut self, instructions: u64) {
        self.position.instructions += instructions;
        self.ends_in_gap &= instructions == 0;
    }

    /// Says that the thread has come back into sight.
    pub fn gap(&mut self) {
        self.position.gaps = self.position.gaps.saturating_add(1);
        self.ends_in_gap = true;
    }

    /// Has an edge of a call set to the present time, once that is known.
    pub fn stamp(&mut self, call: usize, edge: Edge) {
        self.waiting.push((call, edge, self.position));
    }

    pub fn has_times(&self) -> bool {
        self.has_times
    }

    /// Takes the time of the last timing packet, or 0.
    #[inline]
    pub fn see(&mut self, time: u64, calls: &mut [TracedCall]) {
        self.has_times |= time != 0;
        if time <= self.time {
            return;
        }
        if self.is_pinned && self.position.gaps == 0 {
            let (ns, instructions) = &mut self.measured;
            let kept = if *instructions > MEMORY { 0.5 } else { 1.0 };
            *ns = *ns * kept + (time - self.time) as f64;
            *instructions = *instructions * kept + self.position.instructions as f64;
        }
        self.reach(time, calls);
    }

    /// Says that the trace was read with the thread out of sight. If it is known how fast the
    /// thread runs, the time that is left over was spent there.
    pub fn end_unseen(&mut self) {
        if self.measured.1 > 0.0 {
            self.gap();
        }
    }

    /// Gives all waiting edges a time, with the present at `now` if that is known.
    pub fn settle(&mut self, now: Option<u64>, calls: &mut [TracedCall]) {
        let has_times = std::mem::take(&mut self.has_times);
        self.is_pinned &= has_times;
        let now = now.filter(|&now| has_times || now > self.time);
        let now = now.unwrap_or_else(|| self.time.saturating_add(self.running_ns()));
        self.reach(now.max(self.time), calls);
        self.is_pinned = has_times;
    }

    /// What the instructions since the last time should have taken.
    fn running_ns(&self) -> u64 {
        let each = match self.measured {
            (ns, instructions) if instructions > 0.0 => ns / instructions,
            _ => NOMINAL_NS,
        };
        (self.position.instructions as f64 * each).ceil() as u64
    }

    /// Spreads the time up to `now`. Where there were gaps, instructions get only what they should
    /// have taken, or else a sleep would be charged to the calls before it.
    fn reach(&mut self, now: u64, calls: &mut [TracedCall]) {
        let (Position { instructions, gaps }, running) = (self.position, self.running_ns());
        let from = match self.is_pinned {
            true => self.time,
            false => self.time.max(now.saturating_sub(running)),
        };
        let all = now - from;
        let running = if gaps > 0 { running.min(all) } else { all };
        let each = running as f64 / instructions.max(1) as f64;
        for (call, edge, at) in self.waiting.drain(..) {
            // A timing packet that comes as a gap ends is most likely due to that gap.
            let unseen = match self.ends_in_gap {
                _ if at.gaps == gaps => all - running,
                true => 0,
                false => (all - running) / u64::from(gaps) * u64::from(at.gaps),
            };
            let ran = match at.instructions == instructions {
                true => running,
                false => ((at.instructions as f64 * each) as u64).min(running),
            };
            let has_moved = at.instructions > 0 || at.gaps > 0 || self.time == 0;
            let call = &mut calls[call];
            *match edge {
                Edge::Start => &mut call.start,
                Edge::End => &mut call.end,
            } = if has_moved {
                from + ran + unseen
            } else {
                self.time
            };
        }
        (self.time, self.is_pinned) = (now, true);
        (self.position, self.ends_in_gap) = (Position::default(), false);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sleep_goes_to_the_call_that_slept() {
        let (mut pace, mut calls) = (Pace::default(), [TracedCall::default(); 2]);
        pace.see(1000, &mut calls);
        pace.run(100);
        pace.see(1200, &mut calls);
        for call in 0..2 {
            pace.stamp(call, Edge::Start);
            pace.run(10);
            if call == 1 {
                pace.gap();
                pace.see(9000, &mut calls);
            }
            pace.stamp(call, Edge::End);
        }
        pace.settle(None, &mut calls);
        let times = calls.map(|call| call.start..call.end);
        assert_eq!(times, [1200..1220, 1220..9000]);
    }

    #[test]
    fn time_never_goes_back() {
        let mut random = fastrand::Rng::with_seed(6);
        for _ in 0..200 {
            let (mut pace, mut calls) = (Pace::default(), [TracedCall::default(); 100]);
            let time = |random: &mut fastrand::Rng| random.u64(..) >> random.u32(..64);
            for call in 0..calls.len() {
                match random.u8(..8) {
                    0 => pace.gap(),
                    1 => pace.see(time(&mut random), &mut calls),
                    2 => pace.settle(random.bool().then(|| time(&mut random)), &mut calls),
                    _ => pace.run(random.u64(..1000)),
                }
                pace.stamp(call, Edge::Start);
            }
            pace.settle(None, &mut calls);
            assert!(calls.is_sorted_by_key(|call| call.start));
        }
    }
}
