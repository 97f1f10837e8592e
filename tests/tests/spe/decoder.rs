//! Bytes in, records out.

use std::fs;

use anyhow::Result;
use fastrand::Rng;
use profiler_agent::record::spe::{Fields, Loss, Losses};
use tests::rig::corpus;
use tests::spe::encoder::{encode, instruction, operation};
use tests::spe::{cut, listing};

use crate::decode;

#[test]
fn public_records_have_the_fields_of_their_references() -> Result<()> {
    let Some(folder) = corpus("arm-spe") else {
        return Ok(());
    };
    let mut all = Vec::new();
    for name in [
        "quipper-records/records",
        "arm-telemetry-records/get_frame",
        "arm-telemetry-records/get_frame_final_packet_end",
        "arm-telemetry-records/get_frame_final_packet_ts",
    ] {
        let mut bytes = fs::read(folder.join(format!("{name}.bin")))?;
        let text = fs::read_to_string(folder.join(format!("{name}.expected.txt")))?;
        let lines = text.lines();
        let mut packets: Vec<_> = lines
            .filter_map(|line| line.split('\t').next_back())
            .collect();
        // This one was cut out of a stream before a timestamp, and not after it.
        if packets[0].starts_with("TS") {
            bytes.rotate_left(9);
            packets.rotate_left(1);
        }
        let expected = listing::records(packets)?;
        assert_eq!(decode([&bytes[..]]), (expected.clone(), Losses::default()));
        all.extend(expected);
    }
    assert_eq!(all.len(), 5);
    let (kernel, user) = (all[0], all[3].instruction);
    assert_eq!(kernel.instruction.address(), 0xffff_ba66_eda1_c2d0);
    assert_eq!(
        (kernel.instruction.level(), kernel.context()),
        (2, Some(0x5f80))
    );
    assert_eq!((user.address(), user.level()), (0x7ffd_bf21_43e0, 0));
    Ok(())
}

/// Records with every kind of packet, their bytes, and where each ends.
fn stream(random: &mut Rng) -> (Vec<Fields>, Vec<u8>, Vec<usize>) {
    let (mut records, mut bytes, mut ends) = (Vec::new(), Vec::new(), Vec::new());
    for _ in 0..20 {
        let address = random.i64(-1 << 44..1 << 44) as u64 & !3;
        let fields = Fields {
            previous_target: random.bool().then_some(instruction(address ^ 0xf00)),
            contexts: [(); 2].map(|()| random.bool().then(|| random.u32(..))),
            timestamp: random.bool().then(|| random.u64(..)),
            ..operation(address, random)
        };
        encode(&fields, random.bool(), random, &mut bytes);
        assert_eq!(fields.instruction.address(), address);
        records.push(fields);
        ends.push(bytes.len());
        bytes.resize(bytes.len() + random.usize(..6).pow(5), 0);
    }
    (records, bytes, ends)
}

#[test]
fn any_split_gives_the_same_records() {
    for seed in 0..100 {
        let random = &mut Rng::with_seed(seed);
        let (records, bytes, _) = stream(random);
        let pieces = cut(&bytes, 1 << random.u32(..14), random);
        assert_eq!(decode(pieces), (records, Losses::default()), "seed {seed}");
    }
}

#[test]
fn damage_costs_one_record_and_is_counted_by_cause() {
    for seed in 0..300 {
        let random = &mut Rng::with_seed(seed);
        let (mut records, mut bytes, ends) = stream(random);
        let victim = random.usize(1..19);
        let padding = bytes[ends[victim - 1]..].iter().position(|&byte| byte != 0);
        let start = ends[victim - 1] + padding.unwrap();
        let cause = [Loss::BadPacket, Loss::BadRecord, Loss::CutShort][seed as usize % 3];
        let mut lost = victim..victim + 1;
        match cause {
            Loss::BadPacket => bytes[start] = 0xff,
            // As the driver pads what a full buffer cut off.
            Loss::BadRecord => bytes[start + random.usize(1..10)..ends[victim]].fill(0),
            _ => {
                bytes.truncate(random.usize(start + 1..ends[victim]));
                lost.end = records.len();
            }
        }
        records.drain(lost);
        let mut losses = Losses::default();
        losses[cause] = 1;
        assert_eq!(
            decode(cut(&bytes, 300, random)),
            (records, losses),
            "seed {seed}"
        );
    }
}

#[test]
fn random_bytes_end_alike_however_they_are_split() {
    const HEADERS: [u8; 12] = [
        0, 0, 1, 0x20, 0x23, 0x42, 0x49, 0x71, 0x80, 0x98, 0xb0, 0xb0,
    ];
    let mut found = 0;
    for seed in 0..300 {
        let random = &mut Rng::with_seed(seed);
        let mut bytes = stream(random).1;
        for _ in 0..1 << random.u32(..14) {
            let (at, header) = (random.usize(..bytes.len()), HEADERS[random.usize(..12)]);
            bytes[at] = if seed % 2 == 0 { header } else { random.u8(..) };
        }
        let whole = decode([&bytes[..]]);
        assert_eq!(decode(cut(&bytes, 500, random)), whole, "seed {seed}");
        found += whole.0.len();
    }
    assert!(found > 1000, "{found}");
}
