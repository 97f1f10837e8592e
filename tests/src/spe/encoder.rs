//! Makes up records, and writes their packets.

use fastrand::Rng;
use profiler_agent::record::spe::{Fields, Instruction};

/// The payload for a Non-secure instruction. The kernel runs at EL2.
pub fn instruction(address: u64) -> Instruction {
    Instruction(1 << 63 | (address >> 63) << 62 | address & ((1 << 56) - 1))
}

/// A record of the instruction at `address`, without a context or a timestamp.
pub fn operation(address: u64, random: &mut Rng) -> Fields {
    let latency = random.u16(1..4096);
    let fields = Fields {
        instruction: instruction(address),
        total_latency: Some(latency),
        issue_latency: Some(random.u16(..latency)),
        ..Fields::default()
    };
    match random.u8(..3) {
        0 => Fields {
            operation: Some((0, random.u8(..2))),
            events: Some(random.u64(..4)),
            ..fields
        },
        1 => Fields {
            operation: Some((1, [0, 1, 4, 5][random.usize(..4)])),
            events: Some(0x16 | random.u64(..) & random.u64(..) & 0xf28),
            translation_latency: Some(random.u16(..latency)),
            data_address: Some(random.u64(..)),
            physical_address: random.bool().then(|| 1 << 63 | random.u64(..1 << 44)),
            data_source: Some(random.u64(..300)),
            ..fields
        },
        _ => Fields {
            operation: Some((2, random.u8(..3))),
            events: Some(2 | random.u64(..) & 0xc0),
            target: Some(instruction(random.u64(..1 << 46) * 4)),
            ..fields
        },
    }
}

/// Appends a record in one of its many spellings. A `rare` one has packets that perf 6.1 does not list.
pub fn encode(fields: &Fields, rare: bool, random: &mut Rng, out: &mut Vec<u8>) {
    let address = |instruction: Option<Instruction>| instruction.map(|instruction| instruction.0);
    let sized = |header: u8, value: Option<u64>, least: u8| {
        let fits = |size: &u8| value.unwrap_or(0).unbounded_shr(8 << size) == 0;
        (header | (least..4).find(fits).unwrap_or(3) << 4, value)
    };
    let (class, subclass) = fields.operation.unzip();
    let mut packets = vec![
        (0xb1, address(fields.target)),
        (0xb2, fields.data_address),
        (0xb3, fields.physical_address),
        (0xb4, address(fields.previous_target)),
        (0x98, fields.total_latency.map(u64::from)),
        (0x99, fields.issue_latency.map(u64::from)),
        (0x9a, fields.translation_latency.map(u64::from)),
        (0x64, fields.contexts[0].map(u64::from)),
        (0x65, fields.contexts[1].map(u64::from)),
        (0x48 | class.unwrap_or(0), subclass.map(u64::from)),
        sized(0x42, fields.events, random.u8(..4)),
        sized(0x43, fields.data_source, random.u8(..2)),
    ];
    random.shuffle(&mut packets);
    packets.insert(0, (0xb0, Some(fields.instruction.0)));
    for (header, value) in packets {
        let Some(value) = value else { continue };
        if header > 0x80 && header != 0xb0 && random.u8(..8) == 0 {
            out.push(0x20);
        }
        out.push(header);
        out.extend(&value.to_le_bytes()[..1 << (header >> 4 & 3)]);
        out.resize(out.len() + random.usize(..12).saturating_sub(8), 0);
    }
    if rare {
        // The counter and the address with the indexes 8 and 24, then an alignment to 8 bytes.
        out.extend([
            0x21, 0x98, 1, 1, 0x23, 0xb0, 1, 1, 1, 1, 1, 1, 1, 1, 0x22, 0x00,
        ]);
        out.resize(out.len().next_multiple_of(8), 0xee);
    }
    match fields.timestamp {
        Some(ticks) => out.extend([0x71].into_iter().chain(ticks.to_le_bytes())),
        None => out.push(0x01),
    }
}
