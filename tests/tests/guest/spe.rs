//! `--event spe` on a real kernel. The test PMU samples every task, and names none.

use anyhow::{Context, Result};
use serde_json::Value;
use tests::folded::Folded;
use tests::guest::{KERNELS, Outcome, Root};

use crate::{on_kernel, scraped};

const SCRIPT: &str = r#"
fails none profiler-agent snapshot --event spe
insmod /spe_pmu.ko
fails short profiler-agent snapshot --event spe/period=512/
share_a_cpu

# A slow clock, so that a busy host seldom makes a tick go missing.
spe="-F 19 --event spe/period=4096/"
sampled() {
    local file=$1 wanted=$2; shift 2
    taskset 1 profiler-agent snapshot -o "$file" --duration 1s "$@" 2> "$file.agent"
    grep -q "$wanted" "$file"
}
await sampled alpha.folded alpha_leaf $spe --pid $alpha
await sampled slow.json beta_leaf -F 19 --event arm_spe/load_filter=1,min_latency=5/u --comm beta
# No tick comes while this command runs, so only its switches vouch for it.
await sampled brief.folded alpha_leaf --event spe -F 1 -- sh -c 'alpha & sleep 0.2; kill $!'

serve run $spe --pid $alpha --max-series 150
fails busy profiler-agent snapshot --event spe
# After this the buffer wraps, and only the agent can start the event again.
echo 1 > /sys/module/spe_pmu/parameters/flood
await scrape full 'profiler_spe_left_out_total{cause="buffer_full"}' '>= 1'
so_far=$(awk '/^profiler_spe_operations_total/ { sum += $NF } END { print sum }' full.prom)
await scrape run profiler_spe_operations_total ">= $so_far + 200 * 4096"
kill $alpha $beta
stop
profiler-agent doctor > doctor
"#;

fn add_module(root: &Root) -> Result<()> {
    // Kbuild leaves all modules in one folder.
    let test_pmu = root.path().join("test_pmu.ko").canonicalize()?;
    root.copy(&test_pmu.with_file_name("spe_pmu.ko"), "/spe_pmu.ko")
}

#[test]
fn operations_reach_the_chosen_process_alone() -> Result<()> {
    on_kernel(KERNELS[1], add_module, SCRIPT, |outcome| {
        for (name, cause) in [
            ("none", "--event spe: this machine has no Arm SPE"),
            ("short", "the least on this CPU is 1024"),
            ("busy", "SPE is busy"),
        ] {
            let error = outcome.text(name)?;
            assert!(error.contains(cause), "{error}");
            assert_eq!(error.lines().count(), 1, "{error}");
        }
        let doctor = outcome.text("doctor")?;
        let found = "--event spe opens on arm_spe_0 (CPUs 0), arm_spe_1 (CPUs 1)";
        assert!(doctor.contains(found), "{doctor}");
        check_snapshots(outcome)?;
        check_metrics(outcome)
    })
}

/// Both programs have the same code at the same addresses, so an operation that is credited to the
/// wrong one shows as a function of the other.
fn check_snapshots(outcome: &Outcome) -> Result<()> {
    let folded = Folded(outcome.text("alpha.folded")?);
    assert!(folded.comms().into_iter().eq(["alpha"]), "{folded}");
    assert_eq!(folded.with("beta"), 0, "{folded}");
    let brief = Folded(outcome.text("brief.folded")?);
    assert_eq!(brief.with("beta") + brief.with("profiler"), 0, "{brief}");

    let text = outcome.text("slow.json")?;
    assert!(
        !text.contains("alpha") && !text.contains("kernel"),
        "{text}"
    );
    let summary: Value = serde_json::from_str(&text)?;
    let count = |name: &str| summary["spe"][name].as_u64().context("no count");
    let samples = summary["samples"].as_u64().context("no samples")?;
    for name in ["accesses", "l1d_misses", "llc_misses", "tlb_misses"] {
        assert_eq!(count(name)?, samples, "{text}");
    }
    assert_eq!(
        (count("latency_cycles")?, count("branches")?),
        (300 * samples, 0)
    );
    Ok(())
}

fn check_metrics(outcome: &Outcome) -> Result<()> {
    let scrape = scraped(outcome, "run")?;
    assert!(!scrape.mentions("beta"), "{scrape}");
    assert!(scrape.to_string().lines().count() <= 151, "{scrape}");
    let sum = |name: &str| scrape.sum(&format!("spe_{name}_total"), "");
    let [accesses, misses, branches, wrong] =
        ["accesses", "llc_misses", "branches", "mispredictions"].map(sum);
    assert!(misses > 0.0 && wrong > 0.0, "{scrape}");
    assert_eq!(
        sum("latency_cycles"),
        300.0 * misses + 4.0 * (accesses - misses) + 20.0 * wrong + (branches - wrong),
        "{scrape}"
    );
    assert_eq!(
        accesses + branches,
        scrape.sum("events_total", ""),
        "{scrape}"
    );
    let left_out = scrape.values("spe_left_out_total", "cause");
    assert!(left_out.contains("out_of_scope"), "{scrape}");
    assert!(
        !left_out.iter().any(|cause| cause.starts_with("bad")),
        "{scrape}"
    );
    let functions = scrape.values("spe_latency_cycles_total", "function");
    assert!(
        functions.iter().any(|name| name.starts_with("alpha_")),
        "{scrape}"
    );
    Ok(())
}
