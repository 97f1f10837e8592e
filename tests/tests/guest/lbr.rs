//! `--lbr` on a real kernel: the branch stacks of `cycles`, joined to the eBPF annotations.

use anyhow::Result;
use tests::folded::Folded;
use tests::guest::{Outcome, Root};
use tests::host::workload;

use crate::{kernels, on_each_with, scraped};

const SCRIPT: &str = r#"
fails none profiler-agent snapshot --lbr any --duration 1s
overflow=$(grep -m 1 ' perf_event_overflow$' /proc/kallsyms | cut -d ' ' -f 1)
insmod /cycles_pmu.ko overflow="0x$overflow" call_stacks=0
fails no-mode profiler-agent snapshot --lbr call-stack --duration 1s
echo 1 > /sys/module/cycles_pmu/parameters/call_stacks

# stacks NAME FLAGS: takes snapshots until one has a stack that matches $wanted.
stacks() {
    local name=$1; shift
    taskset 1 profiler-agent snapshot --pid $chosen -F 499 --duration 1s -o "$name.folded" "$@" 2> "$name.agent"
    grep -q "$wanted" "$name.folded"
}

echo -1 > /proc/sys/kernel/sched_rt_runtime_us
taskset 2 /bin/chosen greedy & chosen=$!
wanted='level_99;spin '
await stacks plain --event cycles
wanted='^chosen;_start;.*level_99;spin '
await stacks stitched --lbr call-stack
wanted='^chosen;_start;.*;spin '
await stacks copied --lbr call-stack --unwind agent
kill $chosen

taskset 2 /bin/chosen skip & chosen=$!
wanted='^chosen;_start;.anon.;callback;'
await stacks skipped --event cycles
wanted='^chosen;_start;run;.anon.;callback;.*level_[5-9].;spin '
await stacks repaired --lbr call-stack
kill $chosen

taskset 2 /bin/chosen nap & chosen=$!
wanted='level_[5-9].;spin '
await stacks wiped --lbr call-stack
kill $chosen

taskset 2 /bin/chosen & chosen=$!
taskset 2 /bin/outsider &
profiler-agent snapshot --pid $chosen --lbr any --duration 1s -o any.top
serve any --pid $chosen --lbr any
await scrape any profiler_lbr_mispredicted_total '>= 20'
await scrape any 'profiler_samples_filtered_total{cause="pid"}' '>= 20'
stop
serve calls --pid $chosen --lbr call-stack
await scrape calls profiler_lbr_stacks_total '>= 20'
stop
"#;

fn add_files(root: &Root) -> Result<()> {
    // At different addresses, so that the branches of one are nowhere in the other.
    for (name, place) in [("chosen", "0x400000"), ("outsider", "0x800000")] {
        let place = format!("-Wl,-Ttext-segment={place}");
        let flags = [
            "-O2",
            "-static",
            "-nostdlib",
            "-fno-stack-protector",
            "-fno-omit-frame-pointer",
            &place,
        ];
        root.copy(&workload("descent", &flags)?, &format!("/bin/{name}"))?;
    }
    // Kbuild leaves both modules in one folder.
    let test_pmu = root.path().join("test_pmu.ko").canonicalize()?;
    root.copy(&test_pmu.with_file_name("cycles_pmu.ko"), "/cycles_pmu.ko")
}

#[test]
fn branch_stacks_reach_the_chosen_process_alone() -> Result<()> {
    on_each_with(kernels(1), add_files, SCRIPT, |outcome| {
        for (name, cause) in [
            ("none", "--lbr any: this CPU has no branch records"),
            (
                "no-mode",
                "--lbr call-stack: this CPU has no call-stack mode",
            ),
        ] {
            let error = outcome.text(name)?;
            assert!(error.contains(cause), "{error}");
            assert_eq!(error.lines().count(), 1, "{error}");
        }
        check_stacks(outcome)?;
        check_branches(outcome)
    })
}

/// The deepest level that a whole stack of `NAME.folded` has. Every stack in `spin` must be true.
fn deepest_whole(outcome: &Outcome, name: &str) -> Result<Option<usize>> {
    let folded = Folded(outcome.text(&format!("{name}.folded"))?);
    let mut deepest = None;
    for (stack, _) in folded.stacks() {
        let Some(callers) = stack.strip_suffix(";spin") else {
            continue;
        };
        let Some((_, level)) = callers.rsplit_once("level_") else {
            assert_eq!(stack, "chosen;[truncated];spin");
            continue;
        };
        let level: usize = level.parse()?;
        let levels: String = (0..=level).map(|at| format!(";level_{at:02}")).collect();
        let truth = format!(";_start;run;[anon];callback{levels}");
        match callers.strip_prefix("chosen;[truncated]") {
            Some(part) => assert!(truth.ends_with(part), "{name}: {stack}"),
            None => {
                assert_eq!(callers, format!("chosen{truth}"), "{name}");
                deepest = deepest.max(Some(level));
            }
        }
    }
    Ok(deepest)
}

fn check_stacks(outcome: &Outcome) -> Result<()> {
    // Unwinding alone ends in the generated code.
    assert_eq!(deepest_whole(outcome, "plain")?, None);
    assert_eq!(deepest_whole(outcome, "stitched")?, Some(99));
    assert!(deepest_whole(outcome, "copied")?.is_some());
    // The workload never wipes its entries, but the kernel would have. Only 32 calls are left.
    assert!(deepest_whole(outcome, "wiped")? < Some(32));

    let scrape = scraped(outcome, "calls")?;
    assert!(!scrape.mentions("outsider"), "{scrape}");
    assert!(scrape.sum("events_total", "chosen") > 0.0, "{scrape}");
    Ok(())
}

fn check_branches(outcome: &Outcome) -> Result<()> {
    let top = outcome.text("any.top")?;
    assert!(top.contains("samples of cycles"), "{top}");
    assert!(!top.contains("outsider"), "{top}");
    let edges: Vec<_> = top.lines().filter(|line| line.contains(") -> ")).collect();
    assert!(!edges.is_empty(), "{top}");
    for edge in edges {
        let rate = if edge.contains("-> spin ") {
            "100.00%"
        } else {
            "0.00%"
        };
        assert_eq!(edge.split_whitespace().nth(2), Some(rate), "{top}");
    }

    let scrape = scraped(outcome, "any")?;
    assert!(!scrape.mentions("outsider"), "{scrape}");
    let [all, right, wrong, edges] = ["branches", "predicted", "mispredicted", "edges"]
        .map(|name| scrape.sum(&format!("lbr_{name}_total"), ""));
    assert_eq!((right + wrong, edges), (all, all), "{scrape}");
    // The outsider's branches would be in no mapping. So are a few at each exec of the workload.
    assert!(
        scrape.sum("lbr_branches_total", "[unknown]") * 20.0 < all,
        "{scrape}"
    );
    // A sample has at most one call to `spin`.
    assert!(wrong <= scrape.sum("samples_kept_total", ""), "{scrape}");
    assert!(
        scrape.sum("lbr_edges_total", "target=\"level_") > 0.0,
        "{scrape}"
    );
    Ok(())
}
