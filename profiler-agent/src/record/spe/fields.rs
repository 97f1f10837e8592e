//! What the packets of one record say.

use super::Loss;
use super::packet::{self, Kind};

/// The architecture's limit (`PMSIDR_EL1.MaxSize`).
const MAX_RECORD_BYTES: usize = 2048;

/// The payload of a packet that has the address of an instruction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Instruction(pub u64);

impl Instruction {
    /// The virtual address. The packet has its low 56 bits.
    pub fn address(self) -> u64 {
        ((self.0 << 8).cast_signed() >> 8).cast_unsigned()
    }

    /// The exception level.
    pub fn level(self) -> u8 {
        (self.0 >> 61 & 3) as u8
    }

    /// Whether it ran outside the Secure state, as Linux does.
    pub fn is_non_secure(self) -> bool {
        self.0 >> 63 != 0
    }

    /// Whether Linux or one of its programs could have had it.
    fn is_plausible(self) -> bool {
        let top = if self.level() == 0 { 0x00 } else { 0x0f };
        self.is_non_secure() && self.0 >> 52 & 0xff == top && self.0 & 1 == 0
    }
}

/// A record. Latencies are in cycles, and stop at the counter's highest value.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Fields {
    /// The sampled instruction.
    pub instruction: Instruction,
    /// Where a branch goes on.
    pub target: Option<Instruction>,
    /// The target of the last taken branch before it.
    pub previous_target: Option<Instruction>,
    /// The virtual address of the data, with its tag.
    pub data_address: Option<u64>,
    /// Its physical address, with the attributes in the top byte.
    pub physical_address: Option<u64>,
    /// The class and the subclass of the operation.
    pub operation: Option<(u8, u8)>,
    /// A bit for each event that it caused.
    pub events: Option<u64>,
    /// From dispatch to completion.
    pub total_latency: Option<u16>,
    /// From dispatch to issue.
    pub issue_latency: Option<u16>,
    /// Of the address translation.
    pub translation_latency: Option<u16>,
    /// Where a load found its data. Each CPU has its own numbers.
    pub data_source: Option<u64>,
    /// `CONTEXTIDR_EL1` and `CONTEXTIDR_EL2`.
    pub contexts: [Option<u32>; 2],
    /// The value of the generic timer.
    pub timestamp: Option<u64>,
}

impl Fields {
    /// Reads the record that `bytes` begin with, and returns its length too.
    #[inline]
    pub(super) fn parse(bytes: &[u8], position: u64) -> Result<(Self, usize), Loss> {
        let bytes = &bytes[..bytes.len().min(MAX_RECORD_BYTES)];
        let (mut fields, mut len) = (Self::default(), 0);
        // For each kind of packet, a bit for each index.
        let mut seen = [0u32; Kind::Counter as usize + 1];
        loop {
            let packet = match packet::parse(&bytes[len..], position.wrapping_add(len as u64)) {
                Err(Loss::CutShort) if bytes.len() == MAX_RECORD_BYTES => Err(Loss::BadRecord),
                packet => packet,
            }?;
            len += packet.len;
            let (payload, bit) = (packet.payload, 1 << packet.index);
            // A record that lost its end runs into the next one.
            if seen[packet.kind as usize] & bit != 0 && packet.kind != Kind::Padding {
                return Err(Loss::BadRecord);
            }
            seen[packet.kind as usize] |= bit;
            match (packet.kind, packet.index) {
                (Kind::Address, 0) => fields.instruction = Instruction(payload),
                (Kind::Address, 1) => fields.target = Some(Instruction(payload)),
                (Kind::Address, 2) => fields.data_address = Some(payload),
                (Kind::Address, 3) => fields.physical_address = Some(payload),
                (Kind::Address, 4) => fields.previous_target = Some(Instruction(payload)),
                (Kind::Counter, 0) => fields.total_latency = Some(payload as u16),
                (Kind::Counter, 1) => fields.issue_latency = Some(payload as u16),
                (Kind::Counter, 2) => fields.translation_latency = Some(payload as u16),
                (Kind::Context, level @ 0..2) => {
                    fields.contexts[usize::from(level)] = Some(payload as u32)
                }
                (Kind::Operation, class) => fields.operation = Some((class, payload as u8)),
                (Kind::Events, _) => fields.events = Some(payload),
                (Kind::DataSource, _) => fields.data_source = Some(payload),
                (Kind::End | Kind::Timestamp, _) => {
                    fields.timestamp = (packet.kind == Kind::Timestamp).then_some(payload);
                    let has_instruction = seen[Kind::Address as usize] & 1 != 0;
                    return has_instruction
                        .then_some((fields, len))
                        .ok_or(Loss::BadRecord);
                }
                // Other indexes are reserved, or the CPU's own.
                (Kind::Address | Kind::Counter | Kind::Context | Kind::Padding, _) => {}
            }
        }
    }

    /// Nothing marks the start of a record, so after damage one must look like those of hardware.
    pub(super) fn is_plausible(&self) -> bool {
        self.instruction.is_plausible() && self.operation.is_some() && self.events.is_some()
    }

    /// The thread's ID in the initial pid namespace. A kernel at EL2 keeps it in that register.
    pub fn context(&self) -> Option<u32> {
        self.contexts[1].or(self.contexts[0])
    }
}
