//! What a `snapshot` asks of an agent that runs beside it.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;

use crate::capture::{Sampling, TraceMode};
use crate::state::Client;

const PATIENCE: Duration = Duration::from_secs(10);

/// Has the agent leave the trace PMU alone until the result is dropped, or this process ends.
pub fn borrow_trace(state_dir: &Path, sampling: &Sampling) -> Option<Client> {
    // Older cores cannot trace and record branches at once.
    if sampling.trace == TraceMode::Off && sampling.lbr.is_none() {
        return None;
    }
    let borrowed = agent(state_dir)
        .and_then(|agent| agent.map(|agent| agent.hold("/snapshot/trace")).transpose());
    let borrowed =
        borrowed.inspect_err(|error| log::warn!("cannot borrow the agent's trace PMU: {error:#}"));
    borrowed.ok().flatten()
}

/// An agent whose directory this user cannot enter is not theirs to ask.
fn agent(state_dir: &Path) -> Result<Option<Client>> {
    let is_closed = |error: &anyhow::Error| {
        let cause = error.downcast_ref::<std::io::Error>();
        cause.is_some_and(|cause| cause.kind() == std::io::ErrorKind::PermissionDenied)
    };
    match Client::connect(state_dir) {
        Err(error) if is_closed(&error) => Ok(None),
        agent => agent?.map(|agent| agent.patience(PATIENCE)).transpose(),
    }
}
