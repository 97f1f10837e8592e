//! Trace of the kernel, whose code comes from a copy of `/proc/kcore` and from text-poke records.

use anyhow::Result;
use tempfile::NamedTempFile;
use tests::generator::machine::{Event, by_hand};
use tests::generator::{Mapping, nanoseconds};
use tests::rig;

use crate::decoder;

#[expect(dead_code, reason = "only the assembler is needed")]
#[path = "../pt_decoder/handmade.rs"]
mod handmade;

const TEXT: u64 = 0xffff_ffff_8100_0000;
const NOP: &[u8] = b"\x66\x90";
/// To the `sysretq` at offset 0x10.
const JUMP: &[u8] = b"\xeb\x0e";

/// An ELF file with one segment: `first`, NOPs, `sysretq` at 8 and 0x10, and `jmp rax` at 0x20.
fn kcore(first: &[u8]) -> Result<NamedTempFile> {
    let mut code = [0x90; 0x30];
    for (at, instruction) in [
        (0, first),
        (8, b"\x48\x0f\x07"),
        (0x10, b"\x48\x0f\x07"),
        (0x20, b"\xff\xe0"),
    ] {
        code[at..][..instruction.len()].copy_from_slice(instruction);
    }
    let header = [
        0x0001_0102_464c_457f,
        0,
        0x1_003e_0004,
        0,
        64,
        0,
        0x38_0040 << 32,
        1,
    ];
    let segment = [0x7_0000_0001, 120, TEXT, 0, 0x30, 0x30, 1];
    let words = header.into_iter().chain(segment).flat_map(u64::to_le_bytes);
    let file = NamedTempFile::new()?;
    std::fs::write(&file, Vec::from_iter(words.chain(code)))?;
    Ok(file)
}

#[test]
fn patches_apply_in_time_order_and_switches_split_kernel_code() -> Result<()> {
    let program = NamedTempFile::new()?;
    // `syscall`, again and again.
    std::fs::write(&program, b"\x0f\x05".repeat(8))?;
    let mapping = &Mapping {
        path: program.path().into(),
        start: 0x1000,
        length: 0x1000,
        offset: 0,
    };
    let (text, spin) = (format!("{TEXT:x}"), format!("{:x}", TEXT + 0x20));
    let trace = handmade::assemble(&format!(
        "sync 1000 1000, tip {text}, tip 01002, tsc 3000, tip {text}, tip 01004, tsc 5000, \
         tip {spin}, tip {spin}, tsc 6000, tip {spin}, tsc 7000, tip {text}, tip 01008, tsc 8000"
    ));
    let file = by_hand(
        &trace,
        &[
            (0x100, Event::Map(1, mapping)),
            (0x100, Event::Map(2, mapping)),
            (0x200, Event::Switch(0, 1)),
            (0x2000, Event::Poke(TEXT, NOP, JUMP)),
            (0x4000, Event::Poke(TEXT, JUMP, NOP)),
            (0x6800, Event::Switch(1, 2)),
        ],
    )
    .save()?;
    let expected = [
        (0x1000, TEXT, 1, 0x1000),
        (TEXT + 8, 0x1002, 1, 0x1000),
        (0x1002, TEXT, 1, 0x3000),
        (TEXT, TEXT + 0x10, 1, 0x3000),
        (TEXT + 0x10, 0x1004, 1, 0x3000),
        (0x1004, TEXT + 0x20, 1, 0x5000),
        (TEXT + 0x20, TEXT + 0x20, 1, 0x5000),
        (TEXT + 0x20, TEXT + 0x20, -1, 0x6000),
        (TEXT + 0x20, TEXT, 2, 0x7000),
        (TEXT + 8, 0x1008, 2, 0x7000),
    ];
    let line = |(from, to, pid, tsc)| format!("{from:x} {to:x} {pid} {pid} {}\n", nanoseconds(tsc));
    // Whenever the copy was made.
    for first in [NOP, JUMP] {
        let kcore = kcore(first)?;
        let branches = rig::output(decoder(&file, "branches").arg("--kcore").arg(kcore.path()))?;
        assert_eq!(branches, expected.map(line).concat());
    }

    // Without it, user space is still followed.
    let output = decoder(&file, "branches")
        .args(["--kcore", "/etc/passwd"])
        .output()?;
    let (branches, errors) = (
        String::from_utf8(output.stdout)?,
        String::from_utf8(output.stderr)?,
    );
    assert!(
        errors.contains("cannot use --kcore /etc/passwd: it is not a 64-bit ELF"),
        "{errors}"
    );
    assert!(branches.contains(&line(expected[5])) && !branches.contains(&line(expected[3])));
    Ok(())
}
