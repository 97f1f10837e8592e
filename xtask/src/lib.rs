//! The development tasks behind `cargo xtask`.

pub mod arm64;
pub mod ebpf;
pub mod fleet;
pub mod package;
pub mod perfetto;
pub mod process;
pub mod python;
pub mod setup;
pub mod tasks;
