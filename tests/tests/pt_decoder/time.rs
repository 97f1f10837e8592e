//! The time of each branch, and the runs between which the task can change.

use profiler_agent::trace::pt::{Queue, Run, Runs, Timing};
use profiler_agent::trace::{BlockGraph, Sink, Step};

use crate::flow::program;
use crate::handmade::assemble;

/// An MTC is 0x80 ticks of the TSC. With `cbr 8`, a cycle is 2.
const TIMING: Timing = Timing {
    mtc_period: 3,
    tsc_per_crystal: (0x20, 2),
    nominal_ratio: 0x10,
};

#[derive(Default)]
struct Times(u64, Vec<u64>);

impl Sink for Times {
    const WANTS_STEPS: bool = true;
    const WANTS_TIME: bool = true;

    fn step(&mut self, step: Step) {
        self.1.extend(step.transfer.is_branch().then_some(self.0));
    }

    fn time(&mut self, ticks: u64) {
        self.0 = ticks;
    }
}

/// The time of a branch after each of `packets`.
fn times(timing: Timing, packets: &[&str]) -> Vec<u64> {
    let trace = assemble(&format!(
        "sync 1310, {}, tip 1310",
        packets.join(", tip 1310, ")
    ));
    let (mut times, graph) = (Times::default(), &mut BlockGraph::default());
    Queue::new(timing).stream(&trace, graph, &mut program(), &mut times);
    times.1
}

#[test]
fn mtc_counts_from_the_tma_and_wraps() {
    let packets = ["tsc 1000", "mtc 9", "tma 7fa 5", "mtc 0", "mtc 3", "mtc 3"];
    let expected = [0x1000, 0x1000, 0x1000, 0x105b, 0x11db, 0x91db];
    assert_eq!(times(TIMING, &packets), expected);
    assert_eq!(times(Timing::default(), &packets), [0x1000; 6]);
}

#[test]
fn a_long_mtc_period_has_bits_that_the_tma_lacks() {
    let timing = Timing {
        mtc_period: 9,
        ..TIMING
    };
    let packets = ["tsc 1000, tma fff0 0, mtc 80", "mtc 81"];
    assert_eq!(times(timing, &packets), [0x1100, 0x3100]);
}

#[test]
fn cycles_are_as_long_as_the_last_cbr_says() {
    let packets = [
        "tsc 1000, cyc 5",
        "cbr 8, cyc 5",
        "cbr 20, cyc 6",
        "tsc 1008",
    ];
    assert_eq!(times(TIMING, &packets), [0x1000, 0x100a, 0x100d, 0x100d]);
}

#[test]
fn skl168_a_cyc_that_is_dropped_before_a_psb() {
    let packets = ["tsc 1000, cbr 8, cyc 5", "sync 1310 1100, cyc 1"];
    assert_eq!(times(TIMING, &packets), [0x100a, 0x1102]);
}

#[test]
fn a_run_has_the_closest_times_that_are_certain() {
    let runs = |packets| {
        let runs = Runs::new(TIMING).scan(&assemble(packets)).into_iter();
        let times = |run: Run| Some((run.address?, run.earliest?, run.latest));
        Vec::from_iter(runs.filter_map(times))
    };
    let user = "psb, tsc 1, psbend, pge 1000, pgd, pge 2000, tsc 5, pgd, tsc 7, pge 3000";
    let expected = [
        (0x1000, 1, Some(5)),
        (0x2000, 5, Some(5)),
        (0x3000, 7, None),
    ];
    assert_eq!(runs(user), expected);
    let cycles = "psb, tsc 1, cbr 8, psbend, cyc 2, pge 1000, ovf, cyc 1, fup 2000";
    assert_eq!(runs(cycles), [(0x1000, 5, Some(5)), (0x2000, 7, None)]);
}
