//! The stages of the profiler, in the order that data flows through them. Each imports only those
//! before it; `docs/architecture.md` has the picture.

mod text;
mod units;
mod web_client;

mod logging;

mod sys;

mod cgroup;

pub mod record;

pub mod image;

pub mod labels;

pub mod perf_data;

pub mod process;

pub mod jit;

pub mod trace;
pub mod unwind;

pub mod lbr;
pub mod probe;

pub mod capture;

pub mod runtime;

pub mod profile;

pub mod metrics;
pub mod output;
pub mod push;

pub mod history;

pub mod state;

pub mod http;

pub mod cli;
