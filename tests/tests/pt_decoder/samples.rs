//! How AUX samples join, and which parts of them are refused.

use profiler_agent::trace::pt::widen_tsc;
use profiler_agent::trace::{Began, Skip};

use crate::Decoding;
use crate::flow::{program, show};
use crate::handmade::assemble;

/// Three stretches of trace, at these times. Stretch `n` branches to `0x130n`.
fn stretches(times: [&str; 3]) -> [Vec<u8>; 3] {
    [0, 1, 2].map(|n| assemble(&format!("sync 1310 {}, tip 130{n}", times[n])))
}

const TIMED: [&str; 3] = ["100", "200", "300"];

#[test]
fn shared_trace_is_decoded_once() {
    for (times, began) in [(TIMED, Began::AtTsc(0x100)), ([""; 3], Began::Untimed)] {
        let [a, b, c] = stretches(times);
        let mut decoding = Decoding::new(program());
        let first = decoding.sample(&[&[0; 5][..], &a, &b].concat(), None);
        assert_eq!(first.began, began);
        assert_eq!(first.skipped_bytes(Skip::BeforeSync), 5);
        let second = decoding.sample(&[&a[3..], &b, &c].concat(), None);
        assert_eq!(second.began, Began::Continued);
        assert_eq!(second.decoded_bytes, c.len() as u64);
        let again = decoding.sample(&[&b[..], &c].concat(), None);
        assert_eq!(again.decoded_bytes, 0);
        assert_eq!(show(&decoding.branches), "1310>1300 1310>1301 1310>1302");
        assert_eq!(decoding.errors(), []);
    }
}

#[test]
fn padding_is_taken_back() {
    for times in [TIMED, [""; 3]] {
        let trace = stretches(times).concat();
        // A packet that the padding completes cannot be told from a real one, so none is cut here.
        let psb = trace.len() / 3;
        for end in [psb - 3, psb, psb + 6, 2 * psb - 3] {
            for padding in 0..8 {
                let mut decoding = Decoding::new(program());
                let padded = [&trace[..end], &vec![0; padding]].concat();
                decoding.sample(&padded, None);
                decoding.sample(&trace, None);
                let branches = show(&decoding.branches);
                assert_eq!(branches, "1310>1300 1310>1301 1310>1302", "{end}+{padding}");
            }
        }
    }
}

#[test]
fn samples_that_share_no_psb_are_not_joined() {
    let [a, b, c] = stretches(TIMED);
    let mut decoding = Decoding::new(program());
    decoding.sample(&a, None);
    assert_eq!(decoding.sample(&b[1..], None).began, Began::Nothing);
    let outcome = decoding.sample(&[&b[1..], &c].concat(), None);
    assert_eq!(outcome.began, Began::AtTsc(0x300));
    assert_eq!(show(&decoding.branches), "1310>1300 1310>1302");
}

#[test]
fn a_clock_that_steps_back_costs_one_sample() {
    let mut decoding = Decoding::new(program());
    for stretch in stretches(["900", "100", "200"]) {
        decoding.sample(&stretch, None);
    }
    assert_eq!(show(&decoding.branches), "1310>1300 1310>1302");
}

#[test]
fn trace_from_before_the_switch_in_is_dropped() {
    let [a, b, c] = stretches(TIMED);
    let whole = [&a[..], &b, &c].concat();
    // Packets hold no top byte.
    for top in [0, 7 << 56] {
        let mut decoding = Decoding::new(program());
        let outcome = decoding.sample(&whole, Some(top | 0x200));
        assert_eq!(outcome.skipped_bytes(Skip::BeforeSwitchIn), a.len() as u64);
        assert_eq!(outcome.began, Began::AtTsc(0x200));
        assert_eq!(show(&decoding.branches), "1310>1301 1310>1302");
    }
    let mut decoding = Decoding::new(program());
    assert_eq!(decoding.sample(&whole, Some(0x301)).decoded_bytes, 0);
    let untimed = stretches([""; 3]).concat();
    decoding.gap();
    assert_eq!(decoding.sample(&untimed, Some(0)).decoded_bytes, 0);
}

#[test]
fn a_sample_is_continued_only_by_the_same_turn_on_the_cpu() {
    let [a, b, c] = stretches(TIMED);
    let (first, second) = (&a[..a.len() - 3], [&a[..], &b, &c].concat());
    for (since, began, branches) in [
        (0x100, Began::Continued, "1310>1300 1310>1301 1310>1302"),
        (0x101, Began::AtTsc(0x200), "1310>1301 1310>1302"),
    ] {
        let mut decoding = Decoding::new(program());
        decoding.sample(first, Some(0x100));
        assert_eq!(decoding.sample(&second, Some(since)).began, began);
        assert_eq!(show(&decoding.branches), branches);
    }
    // Wherever the first sample cuts the PSB+ that follows the switch, nothing after it is lost.
    for cut in 0..=b.len() {
        let mut decoding = Decoding::new(program());
        decoding.sample(&second[..a.len() + cut], Some(0x101));
        decoding.sample(&second, Some(0x101));
        assert_eq!(show(&decoding.branches), "1310>1301 1310>1302", "{cut}");
    }
}

#[test]
fn a_psb_is_found_after_bytes_that_look_like_its_start() {
    let trace = assemble("tip 8202, sync 1310 100, tip 1000");
    let mut decoding = Decoding::new(program());
    decoding.sample(&trace, Some(0x100));
    assert_eq!(show(&decoding.branches), "1310>1000");
    let mut bytewise = Decoding::new(program());
    for byte in &trace {
        bytewise.stream(&[*byte]);
    }
    assert_eq!(show(&bytewise.branches), "1310>1000");
}

#[test]
fn a_time_is_widened_across_a_wrap() {
    assert_eq!(widen_tsc(5, (3 << 56) - 5), (3 << 56) + 5);
    assert_eq!(widen_tsc((1 << 56) - 5, (3 << 56) + 5), (3 << 56) - 5);
}
