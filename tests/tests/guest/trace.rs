//! AUX samples, from the eBPF filter to metrics and profiles.

use anyhow::Result;
use tests::guest::{KERNELS, Outcome};
use tests::scrape::Scrape;

use crate::{on_each, scraped};

const SCRIPT: &str = r#"
share_a_cpu
serve chosen --pid $alpha --trace on
await scrape chosen profiler_trace_snapshots_total '>= 60'
await scrape chosen profiler_trace_calls_total '> 0'
stop

sleep 600 &
serve rejected --pid $! --trace on
await scrape rejected 'profiler_samples_filtered_total{cause="pid"}' '>= 50'
stop

profiler-agent snapshot --pid $beta --duration 1s -o beta.top --format top
profiler-agent snapshot --pid $beta --duration 1s -o beta.json --format summary --aux-sample-size 61440
"#;

#[test]
fn only_the_chosen_process_has_trace_credited() -> Result<()> {
    on_each(&KERNELS, SCRIPT, |outcome| {
        check_chosen(&scraped(outcome, "chosen")?);
        check_rejected(&scraped(outcome, "rejected")?);
        check_snapshots(outcome)
    })
}

fn check_chosen(scrape: &Scrape) {
    let called = scrape.values("trace_calls_total", "function");
    let expected = ["alpha_leaf", "alpha_round", "alpha_step"];
    assert!(called.into_iter().eq(expected), "{scrape}");
    let ran = scrape.values("trace_instructions_total", "function");
    let expected = ["alpha_leaf", "alpha_main", "alpha_round", "alpha_step"];
    assert!(ran.into_iter().eq(expected), "{scrape}");

    // The workload's own ratios, but for the calls that the edges of a snapshot cut.
    let calls = |function| scrape.sum("trace_calls_total", function);
    for (callee, caller, ratio) in [
        ("alpha_leaf", "alpha_step", 2.0),
        ("alpha_step", "alpha_round", 3.0),
    ] {
        let error = calls(callee) / calls(caller) / ratio - 1.0;
        assert!(error.abs() < 0.05, "{callee} per {caller}: {scrape}");
    }

    // Snapshots did hold the other task's trace, and none of it was credited.
    assert!(
        scrape.sum("trace_skipped_bytes_total", "before_switch_in") > 0.0,
        "{scrape}"
    );
    assert!(!scrape.mentions("beta"), "{scrape}");
    assert_eq!(scrape.sum("trace_errors_total", ""), 0.0, "{scrape}");

    let traced = scrape.sum("trace_seconds_total", "alpha");
    let on_cpu = scrape.sum("cpu_seconds_total", "alpha");
    assert!(0.0 < traced && traced < 1.5 * on_cpu, "{scrape}");
    assert_eq!(scrape.sum("tracing", ""), 1.0, "{scrape}");
}

fn check_rejected(scrape: &Scrape) {
    assert_eq!(scrape.sum("tracing", ""), 1.0, "{scrape}");
    assert_eq!(scrape.sum("trace_snapshots_total", ""), 0.0, "{scrape}");
    assert_eq!(scrape.sum("samples_kept_total", ""), 0.0, "{scrape}");
    assert!(
        !scrape.mentions("alpha") && !scrape.mentions("beta"),
        "{scrape}"
    );
}

fn check_snapshots(outcome: &Outcome) -> Result<()> {
    let top = outcome.text("beta.top")?;
    // Once in the table of samples, and once in that of the trace.
    assert_eq!(top.matches("beta_leaf").count(), 2, "{top}");
    assert!(!top.contains("alpha"), "{top}");

    let summary: serde_json::Value = serde_json::from_str(&outcome.text("beta.json")?)?;
    for key in ["aux_samples", "trace_bytes", "instructions", "branches"] {
        assert!(summary[key].as_u64() > Some(0), "{key}: {summary}");
    }
    assert_eq!(summary["trace_errors"], 0, "{summary}");
    Ok(())
}
