//! What a `snapshot` asks of an agent that runs beside it.

use std::path::Path;
use std::time::Duration;

use anyhow::Result;

use crate::capture::{Sampling, TraceMode};
use crate::state::Client;

const PATIENCE: Duration = Duration::from_secs(10);

/// Fails if the agent forbids the probes of `sampling`, or cannot say. It logs them.
pub fn ask_for_probes(state_dir: &Path, sampling: &Sampling) -> Result<()> {
    if sampling.triggers.is_empty() {
        return Ok(());
    }
    let rules = sampling
        .triggers
        .iter()
        .map(|rule| ("when", rule.to_string()));
    let mut query = form_urlencoded::Serializer::new(String::new());
    let request = format!("/snapshot/probes?{}", query.extend_pairs(rules).finish());
    match agent(state_dir)? {
        Some(agent) => agent.request("POST", &request)?.success().map(drop),
        None => Ok(()),
    }
}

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
