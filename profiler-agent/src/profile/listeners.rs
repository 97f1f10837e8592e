//! What is wanted from a builder besides its profile.

use std::sync::Arc;

use super::{BranchListener, ThreadTrace};
use crate::image::{Images, Kernel};
use crate::process::Process;
use crate::record::Sample;
use crate::unwind::Unwound;

/// A sample, with what was known at its time.
#[derive(Clone, Copy)]
pub struct Sampled<'a> {
    /// The sample.
    pub sample: &'a Sample<'a>,
    /// The thread's name.
    pub comm: &'a Option<Arc<str>>,
    /// Its process.
    pub process: &'a Process,
    /// The user half of its stack.
    pub user: &'a Unwound<'a>,
}

/// Takes each sample, in time order.
pub trait SampleListener {
    /// Takes one.
    fn sample(&mut self, sampled: &Sampled<'_>, images: &mut Images, kernel: &Kernel);

    /// Takes live CoreSight trace, which is not in samples.
    fn trace(&mut self, _: &ThreadTrace<'_>, _: &mut Images) {}
}

/// By default, nothing.
#[derive(Default)]
pub struct Listeners<'a> {
    /// Takes the decoded trace, which then is not in the profile's functions.
    pub branches: Option<&'a mut dyn BranchListener>,
    /// Takes the samples.
    pub samples: Option<&'a mut dyn SampleListener>,
    /// Whether the profile is to have the call stacks of the trace, which makes decoding slower.
    pub traced_stacks: bool,
    /// Whether the profile is to have a timeline.
    pub timeline: bool,
    /// The functions whose traced calls are wanted, with a timeline or without.
    pub watched: &'a [String],
}
