//! Hand-built packets over a small program.

use anyhow::Result;
use profiler_agent::trace::TraceError::{self, *};
use profiler_agent::trace::pt::Queue;
use profiler_agent::trace::{BlockCounts, BlockGraph, CodeMapping, Counted, ImageId, Location};
use tests::reference::perf;

use crate::Decoding;
use crate::handmade::{BASE, Code, assemble, perf_file};

/// Every byte that is not listed is a NOP.
pub fn program() -> Code {
    Code::new(&[
        (0x1002, b"\x74\xfc"),             // je 0x1000
        (0x1004, b"\xe8\xf7\x00\x00\x00"), // call 0x1100
        (0x1009, b"\xff\xd0"),             // call rax
        (0x100b, b"\x0f\x05"),             // syscall
        (0x100e, b"\xeb\xf0"),             // jmp 0x1000
        (0x1101, b"\xc3"),                 // ret
        (0x1200, b"\xe8\x00\x00\x00\x00"), // call 0x1205
        (0x1205, b"\x58\xc3"),             // pop rax; ret
        (0x1300, b"\xc7\xf8\x0a\0\0\0"),   // xbegin 0x1310
        (0x1308, b"\x0f\x01\xd5"),         // xend
        (0x1310, b"\xff\xe0"),             // jmp rax
        (0x1401, b"\xeb\xfd"),             // jmp 0x1400
        (0x1500, b"\x48\xb8\0\0\0\0"),     // movabs rax, ...; in 32-bit mode: dec eax; mov eax, 0
        (0x1506, b"\xff\xe0"),             // the rest of it;  in 32-bit mode: jmp eax
        (0x150a, b"\xff\x28"),             // jmp far [rax]
        (0x1600, b"\xf3\x0f\xae\xe0"),     // ptwrite eax
        (0x1604, b"\xff\xe0"),             // jmp rax
        (0x1700, b"\x74\x05"),             // je 0x1707
        (0x1702, b"\xe8\xf9\xff\xff\xff"), // call 0x1700
        (0x1707, b"\xc3"),                 // ret
        (0x1800, b"\xe9\xfb\x7a\x00\x00"), // jmp 0x9300
        (0x1a00, b"\x0f\x01\xc2"),         // vmlaunch
        (0x1901, b"\x0f\x04"),             // no instruction
    ])
}

/// Writes branches as `FROM>TO`.
pub fn show(branches: &[(u64, u64)]) -> String {
    let each = branches.iter().map(|(from, to)| format!("{from:x}>{to:x}"));
    each.collect::<Vec<_>>().join(" ")
}

/// Checks the trace whole, cut in two at each byte, and with a graph that is flushed at each step.
#[track_caller]
pub fn check(code: &Code, packets: &str, branches: &str, errors: &[TraceError]) -> u64 {
    let trace = assemble(packets);
    let whole = Decoding::of(code.clone(), &trace);
    assert_eq!(show(&whole.branches), branches);
    assert_eq!(whole.errors(), errors);
    for cut in 0..trace.len() {
        let mut split = Decoding::new(code.clone());
        if cut == 0 {
            split.graph = BlockGraph::with_budget(0);
        }
        split.stream(&trace[..cut]);
        split.stream(&trace[cut..]);
        assert_eq!(show(&split.branches), branches, "cut at {cut}");
        assert_eq!(split.total.instructions, whole.total.instructions);
    }
    whole.total.instructions
}

/// [`check`] of a trace on which perf must agree. Returns the number of instructions.
#[track_caller]
fn as_perf(packets: &str, branches: &str, errors: &[TraceError]) -> Result<u64> {
    if let Some([data, _image]) = perf_file(&program(), &assemble(packets))? {
        assert_eq!(show(&perf::branches(data.path())?), branches, "by perf");
    }
    Ok(check(&program(), packets, branches, errors))
}

#[test]
fn returns_decode_alike_with_and_without_compression() -> Result<()> {
    let branches = "1002>1000 1004>1100 1101>1009 1009>1100 1101>100b";
    for packets in [
        "sync 1000, tnt TNT, tip 1100, tnt T",
        "sync 1000, tnt TN, tip 1009, tip 1100, tip 100b",
    ] {
        assert_eq!(as_perf(packets, branches, &[])?, 12);
    }
    Ok(())
}

#[test]
fn a_deferred_tip_comes_after_later_atoms() -> Result<()> {
    let branches = "1004>1100 1101>1009 1009>1000 1002>1000 1002>1000";
    as_perf("sync 1000, tnt NTTT, tip 1000", branches, &[]).map(drop)
}

#[test]
fn the_walk_ends_at_the_last_packet() -> Result<()> {
    assert_eq!(as_perf("sync 1000, tnt TN", "1002>1000", &[])?, 6);
    assert_eq!(as_perf("sync 1004, fup 1101", "1004>1100", &[])?, 2);
    Ok(())
}

#[test]
fn a_system_call_stops_and_starts_tracing() -> Result<()> {
    let packets = "psb, mode 64, psbend, pge 0100b, pgd, pge 100d, tnt T";
    as_perf(packets, "0>100b 100b>0 0>100d 100e>1000 1002>1000", &[]).map(drop)
}

#[test]
fn an_interrupt_cuts_a_block() -> Result<()> {
    let untraced = "sync 1000, fup 1001, pgd, pge 1001, tnt T";
    assert_eq!(as_perf(untraced, "1001>0 0>1001 1002>1000", &[])?, 3);
    let traced = "sync 1000, fup 1002, tip 1310, tip 1002, tnt T";
    assert_eq!(as_perf(traced, "1002>1310 1310>1002 1002>1000", &[])?, 4);
    Ok(())
}

#[test]
fn a_stop_shows_its_target_if_it_has_one() -> Result<()> {
    as_perf("sync 1310, pgd 5000", "1310>5000", &[])?;
    // An address filter also stops tracing at direct and conditional branches.
    check(&program(), "sync 1004, pgd 1100", "1004>1100", &[]);
    check(&program(), "sync 1001, pgd 1000", "1002>1000", &[]);
    Ok(())
}

#[test]
fn a_zero_length_call_is_not_returned_from() -> Result<()> {
    let branches = "1009>1200 1200>1205 1206>100b";
    as_perf("sync 1009, tip 1200, tnt T", branches, &[]).map(drop)
}

#[test]
fn only_an_abort_of_a_transaction_is_a_branch() -> Result<()> {
    let commit = "sync 1300, tsx begin, fup 1300, tsx commit, fup 1308, tip 1000";
    assert_eq!(as_perf(commit, "1310>1000", &[])?, 10);
    let abort = "sync 1300, tsx begin, fup 1300, tsx abort, fup 1307, tip 1310, tip 1000";
    assert_eq!(as_perf(abort, "1307>1310 1310>1000", &[])?, 3);
    Ok(())
}

#[test]
fn a_fup_that_belongs_to_another_packet_is_no_branch() -> Result<()> {
    for event in [
        "raw 02 92 1 2 3 4",                         // PTW
        "raw 02 c2 0 0 0 0 1 0 0 0 02 22 0 1 02 e2", // MWAIT, PWRE, EXSTOP
        "raw 02 63 81 0c 1 2 3 4 02 b3",             // BBP, BIP, BEP
        "raw 02 53 0 1 2 3 4 5 6 7 8 02 13 81 0e",   // EVD, CFE
        "mode 64",
    ] {
        let packets = format!("sync 1600, {event}, fup 1604, tip 1000");
        assert_eq!(as_perf(&packets, "1604>1000", &[])?, 2);
    }
    Ok(())
}

#[test]
fn tracing_starts_again_after_an_overflow() -> Result<()> {
    for resume in ["fup 0100d", "pge 0100d"] {
        let packets = format!("sync 1000, tnt T, ovf, {resume}, tnt T");
        let branches = "1002>1000 0>100d 100e>1000 1002>1000";
        as_perf(&packets, branches, &[Overflow])?;
    }
    Ok(())
}

#[test]
fn a_psb_ends_return_compression_but_not_the_call() -> Result<()> {
    let packets = "sync 1004, sync 1101, tip 1009";
    as_perf(packets, "1004>1100 1101>1009", &[])?;
    let cut_calls = |packets| {
        let mut decoding = Decoding::of(program(), &assemble(packets));
        [decoding.total.cut_calls, decoding.gap().cut_calls]
    };
    assert_eq!(cut_calls(packets), [0, 0]);
    assert_eq!(cut_calls("sync 1100, tip 1009, tip 1700, tnt NN"), [1, 2]);
    let compressed = "sync 1004, sync 1101, tnt T";
    check(&program(), compressed, "1004>1100", &[Mismatch]);
    Ok(())
}

#[test]
fn deep_recursion_unwinds() {
    let calls = "tnt NNNNNN, ".repeat(50);
    let returns = "tnt TTTT, ".repeat(16) + &"tip 1707, ".repeat(236);
    let packets = format!("sync 1700, {calls} tnt T, {returns} tip 1000");
    let branches = "1702>1700 ".repeat(300) + "1700>1707 " + &"1707>1707 ".repeat(300);
    check(&program(), &packets, &(branches + "1707>1000"), &[]);
}

#[test]
fn the_first_address_after_a_psb_is_compressed_against_zero() {
    let packets = "psb, psbend, pge 7f0000001000, pgd, psb, fup 1000, psbend, tnt T";
    let branches = "0>7f0000001000 1002>1000";
    check(&program(), packets, branches, &[MissingCode]);
}

#[test]
fn code_is_read_in_the_mode_that_the_trace_gives() {
    let packets = "sync 1500, mode 32, tip 1500, tip 150a, mode 64, tip 1500, tip 1000";
    let branches = "150a>1500 1506>150a 150a>1500 150a>1000";
    assert_eq!(check(&program(), packets, branches, &[]), 8);
    let packets = "sync 150a, mode 16, tip 1000, tnt T, sync 1310, tip 1000";
    let branches = "150a>1000 1310>1000";
    check(&program(), packets, branches, &[UnsupportedMode]);
}

#[test]
fn each_error_has_its_cause_and_ends_at_the_next_psb() {
    for (damage, branches, error) in [
        ("sync 1000, tnt T, raw 02 ff", "1002>1000 ", BadPacket),
        ("sync 1000, raw 19 1", "", BadPacket),
        ("psb, tnt T, psbend", "", BadPacket),
        ("sync 1000, fup 1001, fup 1001", "", BadPacket),
        ("sync 1310, tip 5000, tnt T", "1310>5000 ", MissingCode),
        ("sync 1900, tnt T", "", BadInstruction),
        ("sync 1000, tip 1100", "", Mismatch),
        ("sync 1310, tnt T", "", Mismatch),
        ("sync 1000, fup 1004, tip 1100", "", Mismatch),
        ("sync 1500, fup 1501, tip 1100", "", Mismatch),
        ("sync 1004, tnt N", "1004>1100 ", Mismatch),
        ("sync 1310", "", Mismatch),
        ("psb, psbend, tnt T", "", Mismatch),
    ] {
        let trace = assemble(&format!("{damage}, sync 1604, tip 1100"));
        let decoding = Decoding::of(program(), &trace);
        assert_eq!(decoding.errors(), [error], "{damage}");
        assert_eq!(show(&decoding.branches), format!("{branches}1604>1100"));
    }
}

#[test]
fn an_endless_loop_is_left() -> Result<()> {
    for packet in ["tnt T", "tip 1000", "fup 1000", "pgd"] {
        let trace = assemble(&format!("sync 1400, {packet}")).repeat(3);
        let decoding = Decoding::of(program(), &trace);
        assert_eq!(decoding.errors(), [EndlessLoop; 3], "{packet}");
        assert!(decoding.branches.len() < 10);
    }
    as_perf("sync 1401, fup 1400, pgd", "1401>1400 1400>0", &[]).map(drop)
}

#[test]
fn blocks_serve_wherever_their_image_is_mapped() {
    let mut decoding = Decoding::of(program(), &assemble("sync 1000, tnt NT"));
    decoding.gap();
    decoding.memory.mappings = vec![Code::mapped_at(0x9000)];
    decoding.memory.bytes.clear();
    decoding.stream(&assemble("sync 9000, tnt NT"));
    let branches = "1004>1100 1101>1009 9004>9100 9101>9009";
    assert_eq!(show(&decoding.branches), branches);

    decoding.graph.forget(ImageId(0));
    decoding.stream(&assemble("tip 9000"));
    assert_eq!(decoding.errors(), [MissingCode]);
}

#[test]
fn an_image_can_be_mapped_twice() {
    let mut code = program();
    code.mappings.push(Code::mapped_at(0x9000));
    let packets = "sync 1009, tip 9009, tip 1100, tnt T, pgd, pge 9101, tnt T";
    let branches = "1009>9009 9009>1100 1101>900b 900b>0 0>9101 9101>100b";
    check(&code, packets, branches, &[]);
}

#[test]
fn an_instruction_can_span_two_mappings_of_its_image() {
    let (mut code, whole) = (program(), Code::mapped_at(BASE));
    let low = CodeMapping {
        end: 0x1006,
        ..whole
    };
    let high = CodeMapping {
        start: 0x1006,
        offset: 6,
        ..whole
    };
    code.mappings = vec![low, high];
    check(&code, "sync 1000, tnt NT", "1004>1100 1101>1009", &[]);
    code.mappings[1].image = ImageId(1);
    check(&code, "sync 1000, tnt NT", "", &[MissingCode]);
}

#[test]
fn counts_name_places_and_outlive_a_flush() {
    let mut code = program();
    let image = ImageId(1);
    code.mappings.push(CodeMapping {
        image,
        ..Code::mapped_at(0x9000)
    });
    let trace = assemble("sync 100d, tnt TNT, tip 1800, tip 1000, fup 1001, pgd");
    let (mut graph, mut counts) = (BlockGraph::default(), BlockCounts::default());
    let at = |offset| Location {
        image: ImageId(0),
        offset,
    };
    let other = Location {
        image,
        offset: 0x300,
    };
    let ran = |at, count| Counted::Instructions { at, count };
    let jump = |from, to| Counted::Jump { from, to, count: 1 };
    let expected = [
        ran(at(0xd), 2),
        jump(Some(at(0xe)), at(0)),
        ran(at(0), 6),
        ran(at(4), 1),
        Counted::Call {
            to: at(0x100),
            count: 1,
        },
        ran(at(0x100), 2),
        ran(at(9), 1),
        ran(at(0x800), 1),
        ran(other, 10),
        ran(at(0), 1),
        Counted::Call {
            to: at(0x800),
            count: 1,
        },
        jump(None, other),
        jump(None, at(0)),
    ];
    for _ in 0..2 {
        Queue::default().stream(&trace, &mut graph, &mut code, &mut counts);
        let mut counted = Vec::new();
        counts.drain(&graph, |item| counted.push(item));
        assert_eq!(counted.len(), expected.len(), "{counted:x?}");
        assert!(
            expected.iter().all(|item| counted.contains(item)),
            "{counted:x?}"
        );
    }

    // Here it is another sink's trace that flushes the graph.
    let mut other = Decoding::new(program());
    other.graph = BlockGraph::with_budget(graph.used_bytes() / 2);
    let first = assemble("sync 1000, tnt TTT");
    Queue::default().stream(&first, &mut other.graph, &mut code, &mut counts);
    other.memory = code;
    assert!(other.stream(&trace).graph_flushes > 0);
    let mut counted = Vec::new();
    counts.drain(&other.graph, |item| counted.push(item));
    assert_eq!(counted, [ran(at(0), 9)]);
}
