//! The stages of the profiler.

pub mod trace;
