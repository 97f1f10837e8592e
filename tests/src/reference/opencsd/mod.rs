//! OpenCSD, the reference decoder for Arm's trace: its library, its snapshots and its listings.

mod library;
pub mod listing;
mod snapshot;

pub use library::{available, count_instructions, ranges};
pub use snapshot::{Buffer, Code, Snapshot, Unit};
