//! Names generated code. A runtime may write a name after its first sample, or only as it exits, so a
//! frame without one waits for it until the profile is handed over.

use std::sync::Arc;

use foldhash::HashMap;

use super::add_frame;
use crate::image::{Images, Module, Source};
use crate::jit::{RuntimeId, Runtimes};
use crate::process::Process;
use crate::profile::Profile;
use crate::record::Sample;

/// More frames than this stay unnamed.
const MAX_WAITING: usize = 1 << 18;
const MODULE: &str = "[jit]";
const UNNAMED: &str = "[anon]";

pub struct Generated {
    runtimes: Runtimes,
    module: Module,
    /// The frame that stands in for each address.
    waiting: HashMap<RuntimeId, HashMap<u64, u32>>,
    /// What each stand-in will become.
    replacements: HashMap<u32, u32>,
}

impl Generated {
    pub fn new(source: &Source) -> Self {
        Self {
            runtimes: Runtimes::new(source),
            module: Module {
                path: MODULE.into(),
                build_id: "".into(),
                is_kernel: false,
                code_offset: 0,
            },
            waiting: HashMap::default(),
            replacements: HashMap::default(),
        }
    }

    /// The frame of `address`, or one that stands in for it. `unnamed` makes that of code with no name.
    pub fn frame(
        &mut self,
        (sample, process, address): (&Sample<'_>, &Process, u64),
        images: &mut Images,
        profile: &mut Profile,
        unnamed: impl FnOnce(&mut Profile) -> u32,
    ) -> u32 {
        let (id, is_current) = self.runtimes.sampled(sample, process, images);
        let runtime = self.runtimes.get(id).filter(|_| is_current);
        if let Some((name, offset)) = runtime.and_then(|runtime| runtime.function(address)) {
            return add_frame(profile, name, &self.module, offset);
        }
        if !self.runtimes.is_live() || self.replacements.len() >= MAX_WAITING {
            return unnamed(profile);
        }
        let waiting = self.waiting.entry(id).or_default();
        *waiting.entry(address).or_insert_with(|| {
            let (name, unique) = (Arc::from(UNNAMED), self.replacements.len() as u64);
            let stand_in = add_frame(profile, name, &self.module, unique);
            self.replacements.insert(stand_in, unnamed(profile));
            stand_in
        })
    }

    /// Looks for the names that are awaited, and lets go of processes that are gone.
    pub fn sweep(&mut self, images: &mut Images, profile: &mut Profile) {
        for (&id, waiting) in &mut self.waiting {
            self.runtimes.refresh(id, images);
            let Some(runtime) = self.runtimes.get(id) else {
                continue;
            };
            waiting.retain(|&address, &mut stand_in| {
                let Some((name, offset)) = runtime.function(address) else {
                    return true;
                };
                let frame = add_frame(profile, name, &self.module, offset);
                self.replacements.insert(stand_in, frame);
                false
            });
        }
        self.runtimes.sweep();
        self.waiting
            .retain(|&id, waiting| !waiting.is_empty() && self.runtimes.get(id).is_some());
    }

    /// Takes every stand-in out of the stacks of `profile`.
    pub fn finish(&mut self, images: &mut Images, profile: &mut Profile) {
        if self.replacements.is_empty() {
            return;
        }
        self.sweep(images, profile);
        self.waiting.clear();
        let replacements = std::mem::take(&mut self.replacements);
        let timed = profile.timeline.stacks_mut();
        for frame in timed.flat_map(|(_, stack)| &mut stack.frames) {
            *frame = *replacements.get(frame).unwrap_or(frame);
        }
        profile.reframe_operations(|frame| vec![*replacements.get(frame).unwrap_or(frame)]);
        for (mut stack, weight) in std::mem::take(&mut profile.stacks) {
            for frame in &mut stack.frames {
                *frame = *replacements.get(frame).unwrap_or(frame);
            }
            *profile.stacks.entry(stack).or_default() += weight;
        }
    }
}
