//! Other events than the clock. The arm64 guest has a PMU, and a clock that the host's load cannot move.

use std::process::Command;

use anyhow::{Context, Result};
use tests::guest::{ARM64, Outcome, Root};
use tests::rig::{output, require_programs};

use crate::{on_kernel, scraped};

const SCRIPT: &str = r#"
count() {
    profiler-agent snapshot --event $1 --frequency 499 -o $1.pb.gz -- sh -c "events $2 > $1"
}
count cycles time
count r11 time
count page-faults faults

serve faults --event page-faults --frequency 499 --comm events
events faults
await scrape faults 'profiler_events_total{workload="events"}' "> 0.8 * $(cat page-faults)"
stop
"#;

#[test]
fn samples_are_weighed_by_their_periods() -> Result<()> {
    if !require_programs(&["go"]) {
        return Ok(());
    }
    let prepare = |root: &Root| root.program(ARM64.arch.workload("events", &["-O2"])?);
    on_kernel(ARM64, prepare, SCRIPT, |outcome| {
        // The emulated CPU has a cycle a nanosecond, and 0x11 is the architecture's code for them.
        for event in ["cycles", "r11", "page-faults"] {
            let total: f64 = outcome.text(event)?.trim().parse()?;
            let [many, few] = ["many", "few"].map(|name| Weight::under(outcome, event, name));
            let (many, few) = (many?, few?);
            println!("{event}: {total} in all, many {many:?}, few {few:?}");
            assert_near(many.events / (many.events + few.events), 0.75, event);
            assert_counted(many.events + few.events, total, event);
            if event == "page-faults" {
                assert!(
                    many.samples < 2.0 * few.samples,
                    "the periods were all alike"
                );
            }
        }

        let total: f64 = outcome.text("page-faults")?.trim().parse()?;
        let scrape = scraped(outcome, "faults")?;
        assert_counted(scrape.sum("events_total", "events"), total, &scrape.0);
        assert!(!scrape.mentions("profiler_cpu_seconds_total"), "{scrape}");
        Ok(())
    })
}

fn assert_near(found: f64, expected: f64, what: &str) {
    let error = found / expected - 1.0;
    assert!(error.abs() < 0.1, "{found} for {expected}: {what}");
}

/// In the emulator, the periods of `cycles` have summed to as little as 88% of the time run.
fn assert_counted(sum: f64, total: f64, what: &str) {
    assert!(
        (0.8..1.1).contains(&(sum / total)),
        "{sum} of {total}: {what}"
    );
}

#[derive(Debug)]
struct Weight {
    samples: f64,
    events: f64,
}

impl Weight {
    /// What Go's pprof finds in and under `function` in the profile of `event`.
    fn under(outcome: &Outcome, event: &str, function: &str) -> Result<Self> {
        let total = |index: u32| -> Result<f64> {
            let mut pprof = Command::new("go");
            pprof.args([
                "tool",
                "pprof",
                "-top",
                "-symbolize=none",
                "-nodefraction=0",
            ]);
            pprof.arg(format!("-sample_index={index}"));
            let table = output(pprof.arg(outcome.path(&format!("{event}.pb.gz"))))?;
            let mut rows = table
                .lines()
                .map(|row| row.split_whitespace().collect::<Vec<_>>());
            let row = rows.find(|row| row.last() == Some(&function));
            Ok(row.with_context(|| format!("no {function}:\n{table}"))?[3].parse()?)
        };
        Ok(Self {
            samples: total(0)?,
            events: total(1)?,
        })
    }
}
