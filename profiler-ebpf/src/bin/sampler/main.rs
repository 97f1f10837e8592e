//! The sampler: a perf-event program that filters and annotates, the raw tracepoints that keep
//! its tables current, and the programs that time calls and waits.

#![no_std]
#![no_main]
#![feature(core_intrinsics)]
#![allow(
    internal_features,
    reason = "`core` has no atomic addition for this target"
)]
#![allow(unsafe_code, reason = "every helper call and map access is unsafe")]

mod calls;
mod maps;
mod object;
mod probe;
mod record;
mod registers;
mod requests;
mod runtime;
mod sample;
mod task;
mod unwind;
mod wait;
