//! Live trace as calls: in a timeline, and in the histogram of a watched function.

use anyhow::Result;
use tests::guest::KERNELS;

use crate::{on_kernel, scraped};

const SCRIPT: &str = r#"
alpha & alpha=$!
serve watched --pid $alpha --trace on --watch alpha_step --watch alpha_main --max-series 200
await scrape watched 'profiler_watched_function_duration_seconds_count' '>= 500'
stop
profiler-agent snapshot --pid $alpha --trace on --duration 1s -o alpha.pftrace
"#;

#[test]
fn live_trace_has_calls_with_durations() -> Result<()> {
    on_kernel(
        KERNELS[1],
        |_| Ok(()),
        SCRIPT,
        |outcome| {
            let scrape = scraped(outcome, "watched")?;
            let sum = |name, function| scrape.sum(&format!("watched_function_{name}"), function);
            let series = scrape.0.lines().filter(|line| !line.starts_with('#'));
            assert!(series.count() <= 200, "{scrape}");

            // Each call that began in the trace is either whole or cut at its end.
            let count = |function: &str| {
                let series = format!(
                    "profiler_watched_function_duration_seconds_count{{function=\"{function}\"}} "
                );
                let mut lines = scrape.0.lines();
                lines.find_map(|line| line.strip_prefix(&series)?.parse::<f64>().ok())
            };
            let unfinished = sum("cut_calls_total", r#"cause="end",function="alpha_step""#);
            let begun = count("alpha_step").unwrap_or(0.0) + unfinished;
            let called = scrape.sum("trace_calls_total", "alpha_step");
            assert!((begun / called - 1.0).abs() < 0.05, "{scrape}");

            // It never returns.
            assert_eq!(count("alpha_main"), Some(0.0), "{scrape}");
            let (inside, traced) = (
                sum("cut_seconds_total", "alpha_main"),
                scrape.sum("trace_seconds_total", ""),
            );
            assert!(0.0 < inside && inside <= traced * 1.001, "{scrape}");

            let timeline = std::fs::read(outcome.path("alpha.pftrace"))?;
            for text in ["alpha traced calls", "alpha_leaf", "cut_at_end"] {
                assert!(
                    memchr::memmem::find(&timeline, text.as_bytes()).is_some(),
                    "{text}"
                );
            }
            Ok(())
        },
    )
}
