//! What the eBPF programs and the agent share: the layouts that cross the kernel boundary, and the
//! logic that is compiled for both sides. The programs themselves are in `src/bin`.

#![no_std]

pub mod annotation;
pub mod cpu;
pub mod filter;
pub mod lineage;
#[cfg(not(target_arch = "bpf"))]
pub mod objects;
pub mod runtime;
pub mod trigger;
pub mod unwind;
pub mod verdict;
pub mod wait;

/// Room for the name of a kernel symbol, with its size and its module.
pub const SYMBOL_BYTES: usize = 640;
