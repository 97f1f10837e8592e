//! Reads perf.data (tools/perf/Documentation/perf.data-file-format.txt) as a stream of records.
//!
//! `input` frames and decompresses the records of a file, `sorter` puts them in time order, and
//! `delivery` parses them. `description` holds what the header, or a pipe's first records, say.

mod attr;
mod delivery;
mod description;
mod features;
mod folder;
mod header;
mod input;
pub mod kind;
mod reader;
mod sorter;
mod spe;
mod trace;

pub use features::Origin;
pub use reader::{Ending, PerfData};
