//! Hardware-trace decoding.

mod memory;

pub use memory::{CodeMapping, CodeMemory, ImageId, Location};
