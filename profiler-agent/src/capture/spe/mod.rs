//! Live SPE. The CPU writes a record for any task, and no eBPF program sees it. So the sampler runs
//! beside it, at each tick of the clock and whenever a task leaves a CPU, and a record is kept only
//! if the sampler then passes the task that made it.

mod buffers;
mod pmu;
mod settings;
mod vouching;

pub use buffers::{Buffers, Drained};
pub use pmu::describe_spe;
pub use settings::SpeSettings;
pub use vouching::Vouching;
