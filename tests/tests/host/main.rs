//! The agent on this machine, on processes that the tests start.

mod decode;
mod errors;
mod perf_output;
mod scope;
mod snapshot;

use std::path::PathBuf;

use anyhow::Result;
use tests::host::workload;

/// A workload with frame pointers.
fn with_frame_pointers(name: &str) -> Result<PathBuf> {
    workload(name, &["-O0", "-pthread"])
}
