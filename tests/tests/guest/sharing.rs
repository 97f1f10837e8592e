//! The trace PMU has one user at a time, and may not be there at all.

use anyhow::Result;
use tests::guest::Outcome;

use crate::{kernels, on_each, scraped};

const BETWEEN_WINDOWS: &str = r#"
alpha & alpha=$!
serve windows --pid $alpha --trace-window 2s --trace-period 1h
await scrape opened profiler_trace_snapshots_total '> 0'
await scrape closed profiler_tracing '== 0'
record -o between -e intel_pt//u -a sleep 0.2
await scrape before profiler_samples_kept_total '> 0'
kept=$(awk '$1 == "profiler_samples_kept_total" { print $2 }' before.prom)
await scrape after profiler_samples_kept_total ">= $kept + 50"
stop

serve on --pid $alpha --trace on
fails locked-out record -o never -e intel_pt//u -a true
kill -KILL $agent
wait $agent || true
# Whether a sample falls between the closing of two mappings is chance, so the rate is high.
for attempt in 1 2 3; do
    serve killed$attempt --pid $alpha --trace on --frequency 2000
    kill -KILL $agent
    wait $agent || true
done
record -o after-kill -e intel_pt//u -a true
"#;

#[test]
fn between_windows_sampling_goes_on_and_perf_can_trace() -> Result<()> {
    on_each(kernels(0), BETWEEN_WINDOWS, |outcome| {
        let before = scraped(outcome, "before")?;
        let after = scraped(outcome, "after")?;
        let growth = |name| after.sum(name, "") - before.sum(name, "");
        assert!(
            before.sum("trace_calls_total", "alpha_leaf") > 0.0,
            "{before}"
        );
        assert!(growth("cpu_seconds_total") > 0.0, "{before}\n{after}");
        assert_eq!(growth("trace_snapshots_total"), 0.0, "{before}\n{after}");

        let perf = tests::reference::perf::branches(&outcome.path("between"))?;
        assert!(!perf.is_empty(), "perf traced nothing between the windows");
        Ok(())
    })
}

const UNAVAILABLE: &str = r#"
alpha & alpha=$!
record -o /dev/null -e intel_pt//u -a sh -c 'touch held; until [ -e release ]; do sleep 0.3; done' &
perf=$!
await test -e held
fails busy-on profiler-agent run --listen 127.0.0.1:0 --pid $alpha --trace on
serve busy --pid $alpha --trace-window 100ms --trace-period 200ms
await scrape busy profiler_samples_kept_total '>= 80'
touch release
wait $perf
# More snapshots than one window holds.
await scrape freed profiler_trace_snapshots_total '>= 50'
stop

await rmmod test_pmu
fails absent-on profiler-agent snapshot --pid $alpha --trace on
serve absent --pid $alpha --trace-window 100ms --trace-period 200ms
await scrape absent profiler_samples_kept_total '>= 50'
stop
"#;

#[test]
fn without_the_pmu_auto_samples_on_and_on_fails() -> Result<()> {
    on_each(kernels(1), UNAVAILABLE, |outcome| {
        check_unavailable(outcome, "busy", "busy")?;
        check_unavailable(outcome, "absent", "no Intel PT")?;
        let freed = scraped(outcome, "freed")?;
        assert!(
            freed.sum("trace_calls_total", "alpha_leaf") > 0.0,
            "{freed}"
        );
        assert_eq!(freed.sum("trace_errors_total", ""), 0.0, "{freed}");
        Ok(())
    })
}

fn check_unavailable(outcome: &Outcome, case: &str, cause: &str) -> Result<()> {
    let error = outcome.text(&format!("{case}-on"))?;
    assert!(
        error.lines().count() == 1 && error.contains(cause),
        "{error}"
    );

    let log = outcome.text(&format!("{case}.agent"))?;
    assert_eq!(log.matches(cause).count(), 1, "{log}");
    let scrape = scraped(outcome, case)?;
    assert!(scrape.sum("cpu_seconds_total", "alpha") > 0.0, "{scrape}");
    assert_eq!(scrape.sum("trace_snapshots_total", ""), 0.0, "{scrape}");
    assert_eq!(scrape.sum("tracing", ""), 0.0, "{scrape}");
    Ok(())
}
