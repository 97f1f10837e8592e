//! Turns the executed instructions of a program into Intel PT and perf.data, or into [`etm`] trace.
//!
//! [`Log::record`] runs a program, [`pt::encode`] gives the packets that the hardware would have
//! emitted, and [`layout`] wraps them as `perf record` would. Nothing here uses the agent's decoder
//! or parsers, so the two cannot share a misreading.
//!
//! ```no_run
//! use tests::generator::{Log, layout, pt};
//!
//! let log = Log::record(&["/usr/bin/gzip", "-c", "/usr/bin/bash"], Some(1_000_000))?;
//! let trace = pt::encode(&log, &pt::Options::default());
//! assert!(trace.branches.iter().copied().eq(log.branches()));
//! std::fs::write("perf.data", layout::per_thread(&log, &pt::Options::default()).file)?;
//! # anyhow::Ok(())
//! ```

mod a64;
mod calls;
pub mod etm;
pub mod layout;
pub mod lbr;
mod log;
pub mod machine;
mod perf_data;
pub mod programs;
pub mod pt;
mod qemu;
mod recording;
mod x86;

pub use calls::Calls;
pub use log::{Block, Branch, Exit, Log, Mapping};
pub use perf_data::nanoseconds;
