//! Decides which window each slice belongs to.

use super::coverage::SEAM;
use super::layout::Window;
use super::{Millis, Period, millis};
use crate::output::pprof::sampled;
use crate::profile::{Measure, Slice};

const WINDOW: Millis = 15_000;
/// An idle stretch leaves one empty file this often.
const IDLE_WINDOW: Millis = 600_000;
/// A window is closed early after this many stacks, which bounds its memory.
const MAX_STACKS: usize = 200_000;
/// What a slice is taken to have lasted if the clock was set during it.
const TICK: Millis = 500;

pub struct Cutter {
    next_number: u64,
    open: Option<Window>,
    /// A pprof file has one event.
    measure: Option<Measure>,
    stacks: usize,
}

impl Cutter {
    pub fn new(next_number: u64) -> Self {
        Self {
            next_number,
            open: None,
            measure: None,
            stacks: 0,
        }
    }

    /// Makes the next slice start a window.
    pub fn cut(&mut self) {
        self.open = None;
    }

    /// The time of `slice`, and its window up to its end.
    pub fn place(&mut self, slice: &Slice) -> (Period, Window) {
        let (profile, end) = (&slice.profile, millis(slice.end));
        let start = Some(millis(slice.start)).filter(|start| (0..=WINDOW).contains(&(end - start)));
        let start = start.unwrap_or(end - TICK);
        let period = Period { start, end };
        let is_idle =
            profile.stacks.is_empty() && profile.traced.is_empty() && profile.totals.lost == 0;
        let measure = sampled(profile);

        let goes_on = |open: &Window| {
            let length = end - open.period.start;
            let has_room = match open.is_idle {
                true => is_idle && length <= IDLE_WINDOW,
                false => length <= WINDOW && self.stacks < MAX_STACKS,
            };
            let is_alike = (self.measure.as_ref().zip(measure)).is_none_or(|(old, new)| old == new);
            has_room && is_alike && (start - open.period.end).abs() <= SEAM
        };
        let mut window = self.open.filter(goes_on).unwrap_or_else(|| {
            (self.measure, self.stacks) = (None, 0);
            self.next_number += 1;
            Window {
                number: self.next_number - 1,
                period,
                is_idle,
            }
        });
        window.period.end = window.period.end.max(end);
        self.stacks += profile.stacks.len();
        self.measure = self.measure.take().or(measure.cloned());
        self.open = Some(window);
        (period, window)
    }
}
