//! Arm's Statistical Profiling Extension (Arm ARM, "Statistical Profiling Extension Sample Record
//! Specification"): bytes of an AUX buffer in, one record for each sampled operation out.
//!
//! Unlike instruction trace, a record needs no code to be understood, so it becomes a sample at once.

mod decoder;
mod fields;
mod loss;
mod operation;
mod packet;

pub use decoder::Decoder;
pub use fields::{Fields, Instruction};
pub use loss::{Loss, Losses};
pub use operation::{Class, Operation, Outcome};

/// The name of the event that the samples are of.
pub const EVENT: &str = "spe";
