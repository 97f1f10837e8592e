//! Takes back the frames that were named by mappings from `/proc` which turn out to be too new.

use std::rc::Rc;

use foldhash::HashMap;

use crate::process::{Listed, wall_time};
use crate::profile::{Operations, Profile, Stack, Weight};
use crate::record::Sample;
use crate::runtime::Place;
use crate::unwind::{End, TRUNCATIONS, Unwound};

/// Only the first samples of a process that was already running are in doubt.
const MAX_DOUBTS: usize = 1 << 14;

struct Doubt {
    stack: Stack,
    period: u64,
    time: u64,
    operations: Option<Operations>,
    /// Each frame that `/proc` vouches for: its position in the stack, and its address.
    frames: Vec<(usize, u64)>,
    listed: Rc<Listed>,
    /// When `/proc` was read, by the perf clock.
    read_at: u64,
}

#[derive(Default)]
pub struct Doubts(Vec<Doubt>);

impl Doubts {
    /// Notes `stack`, which ends in the frames of `user` or else in `places`, if its sample is older
    /// than its mappings.
    pub fn note(
        &mut self,
        sample: &Sample<'_>,
        user: &Unwound<'_>,
        places: Option<&[Place<u32>]>,
        stack: &Stack,
    ) -> Option<()> {
        let listed = user.process.listed.as_ref()?;
        let delay = listed.read_at.duration_since(wall_time(sample)?).ok()?;
        let count = places.map_or(user.frames.len(), <[_]>::len);
        let first = stack.frames.len().checked_sub(count)?;
        let frames = (0..count)
            .filter_map(
                |at| match places.map_or(Place::Native(at), |places| places[at]) {
                    Place::Native(index) => Some((first + at, &user.frames[index])),
                    Place::Runtime(_) => None,
                },
            )
            .filter(|(_, (_, mapping))| mapping.is_some_and(|mapping| mapping.is_listed()))
            .map(|(position, &(address, _))| (position, address));
        (self.0.len() < MAX_DOUBTS).then(|| {
            self.0.push(Doubt {
                stack: stack.clone(),
                period: sample.period,
                time: sample.time,
                operations: Operations::of(sample),
                frames: frames.collect(),
                listed: Rc::clone(listed),
                read_at: sample.time + delay.as_nanos() as u64,
            })
        })
    }

    /// Cuts each stack at its first frame in code that was replaced before `/proc` was read.
    pub fn settle(&mut self, profile: &mut Profile, unknown: impl Fn(&mut Profile) -> u32) {
        // What each wrong stack becomes, and the time of its last sample.
        let mut cut = HashMap::default();
        for doubt in std::mem::take(&mut self.0) {
            let Doubt {
                mut stack, period, ..
            } = doubt;
            let mut frames = doubt.frames.iter();
            let wrong = frames.find(|frame| doubt.listed.was_replaced(frame.1, doubt.read_at));
            let (Some(&(position, _)), Some(weight)) = (wrong, profile.stacks.get_mut(&stack))
            else {
                continue;
            };
            weight.samples -= 1;
            weight.period = weight.period.saturating_sub(period);
            if weight.samples == 0 {
                profile.stacks.swap_remove(&stack);
            }
            let stale = TRUNCATIONS.iter().position(|cause| cause.0 == End::Stale);
            if let Some(stale) = stale.filter(|_| !stack.truncated) {
                profile.totals.truncated[stale] += 1;
            }
            let wrong = stack.clone();
            stack.frames.truncate(position);
            stack.frames.push(unknown(profile));
            stack.truncated = true;
            if let Some(moved) = doubt.operations {
                profile.move_operations(moved, &wrong, stack.clone());
            }
            cut.insert(wrong, (stack.clone(), doubt.time));
            *profile.stacks.entry(stack).or_default() += Weight { samples: 1, period };
        }
        for (time, stack) in profile.timeline.stacks_mut().filter(|_| !cut.is_empty()) {
            if let Some((right, _)) = cut.get(stack).filter(|(_, last)| time <= *last) {
                stack.clone_from(right);
            }
        }
    }
}
