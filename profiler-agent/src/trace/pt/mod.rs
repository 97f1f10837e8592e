//! Intel Processor Trace (Intel SDM, volume 3, chapter "Intel Processor Trace").
//!
//! Bytes become [`Packet`]s, packets drive the flow engine, and a [`Queue`] holds the state of
//! both between the pieces of one AUX buffer.

mod clock;
mod decoder;
mod framer;
mod overlap;
mod packet;
mod psb;
mod queue;
mod recovery;
mod runs;
mod since;
mod status;
mod time;

pub use clock::Timing;
pub use framer::packets;
pub use overlap::Snapshots;
pub use packet::{Ip, Packet};
pub use queue::Queue;
pub use runs::{Run, Runs, is_kernel};
pub use since::first_sync_point_since;
pub use time::widen_tsc;
