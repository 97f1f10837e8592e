//! The names of generated code.

mod maps;
mod runtimes;
