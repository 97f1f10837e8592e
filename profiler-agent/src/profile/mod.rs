//! Records in, a [`Profile`] out: the stage that joins samples, processes, names and trace.

mod branches;
mod builder;
mod listeners;
mod model;
mod namer;
mod refine;
mod tracing;

pub use builder::Builder;
pub use listeners::{Listeners, SampleListener, Sampled};
pub use model::{
    Edge, Frame, Function, Measure, Owner, Profile, Stack, Taken, Totals, Traced, Weight,
};
pub use refine::refine;
pub use tracing::BranchListener;
