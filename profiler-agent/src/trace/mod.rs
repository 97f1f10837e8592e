//! Hardware-trace decoding: bytes and code in, blocks and branches out.
//!
//! A packet layer ([`pt`], [`etm`]) tells the flow engine which way each branch went. The engine follows
//! the program through a [`BlockGraph`], which it builds from [`CodeMemory`] as it goes, and
//! reports to a [`Sink`]. `docs/trace-decoder.md` has the whole picture.

mod a64;
mod block;
mod counts;
pub mod etm;
mod flow;
mod graph;
mod memory;
mod outcome;
pub mod pt;
mod sink;
mod strides;
mod views;
mod x86;

pub(crate) use a64::classify as classify_a64;
pub(crate) use block::Exit;
pub use counts::{BlockCounts, Counted};
pub use graph::BlockGraph;
pub use memory::{CodeMapping, CodeMemory, ImageId, Location};
pub use outcome::{Began, Outcome, Skip, TraceError};
pub use sink::{Branches, Entry, Sink, Step, Transfer};
