//! The rig that the whole-product tests and the benchmarks share.

pub mod bench;
pub mod fleet;
pub mod folded;
pub mod generator;
pub mod guest;
pub mod host;
pub mod node;
pub mod python;
pub mod reference;
pub mod rig;
pub mod scrape;
pub mod spe;
pub mod stacks;
pub mod twins;
#[expect(missing_docs, reason = "its names are those of the format")]
pub mod writer;
