//! Reads perf.data (tools/perf/Documentation/perf.data-file-format.txt) as a stream of records.

mod attr;
mod features;
mod header;
mod reader;

pub use features::Origin;
pub use reader::{Ending, PerfData};
