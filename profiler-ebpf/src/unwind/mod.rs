//! Unwinding of user stacks, compiled for eBPF and for the agent.
//!
//! eBPF walks a stack with the rules that are in the [`tables`]. Where one is missing, it hands its
//! [`Cursor`] and the rest of the stack to the agent, which goes on with the same [`Cursor::step`]
//! and loads the rules that it needed.

mod arch;
mod rule;
mod step;
pub mod tables;

pub use arch::Arch;
pub use rule::{Kind, Rule, Saved};
pub use step::{Cursor, End, Memory, REGISTERS};
