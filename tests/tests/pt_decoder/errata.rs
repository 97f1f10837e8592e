//! The errata that libipt works around, by Intel's names. SKL168 is with the tests of time.

use profiler_agent::trace::TraceError::Overflow;

use crate::flow::{check, program};

#[test]
fn bdm64_a_wrong_target_before_an_abort() {
    let packets = "sync 1000, tnt N, tsx abort, fup 1000, tip 1310, tip 1100";
    assert_eq!(check(&program(), packets, "1000>1310 1310>1100", &[]), 4);
}

#[test]
fn bdm70_a_fup_in_the_psb_before_tracing_starts() {
    let packets = "sync 100b, pgd, sync 1310, pge 1310, tip 1000";
    check(&program(), packets, "100b>0 0>1310 1310>1000", &[]);
}

#[test]
fn skd007_an_overflow_within_a_cyc() {
    let padding = ", raw 0 0 0 0 0 0 0 0";
    let packets = format!("sync 1000, tnt T, raw f7, ovf, fup 01310, tip 1000{padding}");
    let branches = "1002>1000 0>1310 1310>1000";
    check(&program(), &packets, branches, &[Overflow]);
}

#[test]
fn skd010_no_fup_after_an_overflow() {
    for (after, branches) in [
        ("tip 01310, tip 1000", "0>1310 1310>1000"),
        ("tnt TT, tip 01000, tnt T", "0>1000 1002>1000"),
        ("tsx begin, fup 01310, tip 1000", "0>1310 1310>1000"),
        ("sync 1310, tip 1000", "1310>1000"),
        // The dropped packet would have given the rest of these addresses.
        ("tip 1310, tip 1000, tnt T", ""),
    ] {
        let packets = format!("sync 1000, ovf, {after}");
        check(&program(), &packets, branches, &[Overflow]);
    }
}

#[test]
fn skd022_a_fup_at_an_entry_to_a_guest() {
    let packets = "sync 19ff, fup 1a00, pgd";
    assert_eq!(check(&program(), packets, "1a00>0", &[]), 2);
}

#[test]
fn skl014_no_target_where_a_direct_branch_leaves_the_filter() {
    let mut code = program();
    code.filter = 0x1000..0x1100;
    assert_eq!(check(&code, "sync 1004, pgd", "1004>1100", &[]), 1);
}

#[test]
fn apl11_a_stop_after_an_overflow() {
    let packets = "sync 1000, ovf, pgd 01100, pge 01310, tip 1000";
    check(&program(), packets, "0>1310 1310>1000", &[Overflow]);
}

#[test]
fn apl12_a_fup_after_an_overflow_while_tracing_is_off() {
    for between in ["", "psb, psbend, "] {
        let packets = format!("sync 1000, ovf, fup 01100, {between}pge 01310, tip 1000");
        check(&program(), &packets, "0>1310 1310>1000", &[Overflow]);
    }
}

#[test]
fn skz84_a_corrupt_tma_and_a_stray_byte() {
    let packets = "sync 1310, raw 02 73 1 1 1 1 0 6, tip 1000";
    check(&program(), packets, "1310>1000", &[]);
}
