//! Arm's instruction trace of A64 code: ETMv4 (Arm IHI 0064) and ETE (Arm ARM, part D).
//!
//! A [`Queue`] splits the bytes of one AUX buffer among its trace sources. Each source's packets
//! become elements, which are held until they are committed and then drive the flow engine.
//! `docs/coresight.md` has the whole picture.

mod config;
mod element;
mod event;
mod follower;
mod frames;
mod packet;
mod protocol;
mod queue;
mod source;
mod speculation;
mod transcript;
mod turn;

pub use config::{Config, Registers, Unsupported};
pub use event::{Context, Event, Transaction};
pub use queue::Queue;
pub use transcript::Transcript;
pub use turn::Turn;
