//! Adds the frames of language runtimes to a profile.

use std::time::Duration;

use foldhash::HashMap;
use profiler_ebpf::runtime::Piece;
use rustix::time::{ClockId, clock_gettime};

use super::Namer;
use crate::image::{Images, Module};
use crate::profile::{Frame, Function, Profile, Span};
use crate::record::Sample;
use crate::runtime::{Code, Outcome, Place, Runtimes};
use crate::unwind::{Store, Unwound};

pub struct Interpreted {
    runtimes: Runtimes,
    /// The frame of each key and position.
    frames: HashMap<(u64, u32), u32>,
}

impl Interpreted {
    pub fn new(store: Store) -> Self {
        Self {
            runtimes: Runtimes::new(store),
            frames: HashMap::default(),
        }
    }

    pub fn add(&mut self, piece: &Piece) {
        self.runtimes.add(piece);
    }

    /// Says that a new profile has begun.
    pub fn forget_frames(&mut self) {
        self.frames.clear();
    }

    /// The user half of a stack that has frames of a runtime, and whether it is cut short by them.
    pub fn places(
        &mut self,
        sample: &Sample<'_>,
        user: &Unwound<'_>,
        images: &mut Images,
        profile: &mut Profile,
    ) -> Option<(Vec<Place<u32>>, bool)> {
        let mixed = images
            .is_live()
            .then(|| self.runtimes.mix(sample, user, images))??;
        let outcome = match &mixed {
            Ok(mixed) if mixed.is_cut => Outcome::Depth,
            Ok(_) => Outcome::Named,
            Err(outcome) => *outcome,
        };
        profile.totals.interpreted[outcome as usize] += 1;
        let mixed = mixed.ok()?;
        let places = mixed.frames.into_iter().map(|place| match place {
            Place::Native(index) => Some(Place::Native(index)),
            Place::Runtime((code, position)) => {
                self.frame(&code, position, profile).map(Place::Runtime)
            }
        });
        Some((places.collect::<Option<_>>()?, mixed.is_cut))
    }

    fn frame(&mut self, code: &Code, position: u32, profile: &mut Profile) -> Option<u32> {
        if let Some(&frame) = self.frames.get(&(code.key, position)) {
            return Some(frame);
        }
        let (function, line) = code.at(position)?;
        let module = Module {
            path: function.file.clone(),
            build_id: "".into(),
            is_kernel: false,
            code_offset: 0,
        };
        let function = Function {
            name: function.name.clone(),
            source: Some(function.file.clone()),
            module: profile.modules.insert_full(module).0 as u32,
        };
        let frame = Frame {
            function: profile.functions.insert_full(function).0 as u32,
            line,
            ..Frame::default()
        };
        let frame = profile.frames.insert_full(frame).0 as u32;
        self.frames.insert((code.key, position), frame);
        Some(frame)
    }
}

impl Namer {
    /// If the sample that was just named came too early for its runtime's frames, names it again with
    /// those that its thread has now. They are right if it has not run by the start of the span.
    pub fn late_stack(
        &mut self,
        sample: &Sample<'_>,
        user: &Unwound<'_>,
        owner: u32,
    ) -> Option<Span> {
        let tid = sample.task.tid;
        let (header, frames) = self.interpreted.runtimes.walk_missed(tid)?;
        let now = Duration::try_from(clock_gettime(ClockId::Monotonic)).ok()?;
        let delay = (now.as_nanos() as u64).checked_sub(sample.monotonic_ns?)?;
        let mut again = *sample;
        again.user_stack.runtime = Some((header, bytemuck::cast_slice(&frames)));
        // The sample has been counted.
        let counts = self.profile.totals.interpreted;
        let stack = self.stack(&again, user, owner);
        self.profile.totals.interpreted = counts;
        Some(Span {
            start: sample.time + delay,
            period: 0,
            tid,
            stack,
        })
    }
}

impl Profile {
    /// The source file of a function that has no other file of code, as one of Python has not.
    pub fn script(&self, function: u32) -> Option<&str> {
        let Function { module, source, .. } = &self.functions[function as usize];
        let path = &self.modules[*module as usize].path;
        source.as_deref().filter(|source| **source == **path)
    }
}
