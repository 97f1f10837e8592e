//! Records in, a [`Profile`] out: the stage that joins samples, processes, names and trace.

mod builder;
mod model;
mod namer;
mod schedule;
mod stretches;
mod tracing;

pub use builder::Builder;
pub use model::{Frame, Function, Measure, Owner, Profile, Stack, Totals, Traced, Weight};
pub use tracing::BranchWriter;
