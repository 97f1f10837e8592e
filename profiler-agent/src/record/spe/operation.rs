//! What a sample keeps of a record.

use bytemuck::{Pod, Zeroable};

use super::Fields;
use crate::record::{Address, Sample, UserStack};

/// The classes of operation that are told apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// A load, a store or an atomic operation.
    Access = 1,
    /// A branch, or a return from an exception.
    Branch = 2,
}

/// What can have happened to one, by its bit in the events packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// It caused a refill of the first level of data cache.
    L1dMiss = 3,
    /// It caused a walk of the translation tables.
    TlbMiss = 5,
    /// It made the CPU correct the predicted flow.
    Mispredicted = 7,
    /// It missed the last level of cache.
    LlcMiss = 9,
}

/// A sampled operation. It has no address of data, so none can reach an output.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Operation {
    address: Address,
    events: u32,
    /// The cycles from its dispatch to its completion.
    pub latency: u16,
    class: u8,
    level: u8,
}

impl From<&Fields> for Operation {
    fn from(fields: &Fields) -> Self {
        Self {
            address: fields.instruction.address().to_le_bytes(),
            events: fields.events.unwrap_or(0) as u32,
            latency: fields.total_latency.unwrap_or(0),
            class: fields.operation.map_or(0, |(class, _)| class),
            level: fields.instruction.level(),
        }
    }
}

impl Operation {
    /// Whether it is of `class`.
    pub fn is(&self, class: Class) -> bool {
        self.class == class as u8
    }

    /// Whether it had `outcome`.
    pub fn had(&self, outcome: Outcome) -> bool {
        self.events >> outcome as u32 & 1 != 0
    }

    /// Whether it is the kernel's.
    pub fn is_in_kernel(&self) -> bool {
        self.level != 0
    }

    /// Its sample. `about` gives the event, the thread, the time and the period.
    pub fn sample<'a>(&'a self, about: Sample<'a>) -> Sample<'a> {
        let stack = std::slice::from_ref(&self.address);
        let (kernel_stack, frames) = stack.split_at(self.is_in_kernel().into());
        Sample {
            kernel_stack,
            user_stack: UserStack {
                frames,
                ..UserStack::default()
            },
            operation: Some(self),
            ..about
        }
    }
}
