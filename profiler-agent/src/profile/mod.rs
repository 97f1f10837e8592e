//! Records in, a [`Profile`] out: the stage that joins samples, processes, names and trace.

mod branches;
mod builder;
mod captures;
mod listeners;
mod merge;
mod model;
mod namer;
mod operations;
mod refine;
mod timeline;
mod tracing;
mod waits;

pub use builder::Builder;
pub use listeners::{Listeners, SampleListener, Sampled};
pub use merge::Importer;
pub use model::{
    Edge, Frame, Function, Measure, Owner, Profile, Slice, Stack, State, Taken, Totals, Traced,
    Weight,
};
pub use operations::Operations;
pub use refine::refine;
pub use timeline::{SlowCall, Span, Timeline, TracedCall};
pub use tracing::{BranchListener, ThreadTrace};
