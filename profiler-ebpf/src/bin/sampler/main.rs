//! The sampler: a perf-event program that filters and annotates, the raw tracepoints that keep
//! its tables current, and the programs that time calls and waits.

#![no_std]
#![no_main]
#![allow(unsafe_code, reason = "every helper call and map access is unsafe")]

mod calls;
mod maps;
mod probe;
mod record;
mod registers;
mod runtime;
mod sample;
mod task;
mod unwind;
mod wait;

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier refuses a program in which this can be reached.
    loop {}
}

/// The kernel lends its tracing helpers only to programs under a GPL-compatible licence.
#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";
