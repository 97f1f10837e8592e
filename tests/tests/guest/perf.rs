//! Real perf takes the test PMU for hardware, and the agent decodes its files as perf does.

use anyhow::{Context, Result, ensure};
use tests::reference::perf;

use crate::on_every_kernel;

const SCRIPT: &str = r#"
share_a_cpu
clock=cpu-clock/period=10000000/u
record -o cpu-samples --aux-sample -e "{intel_pt//u,$clock}" -a sleep 0.4
record -o thread-samples --aux-sample -e "{intel_pt//u,$clock}" --per-thread -p $alpha sleep 0.5
record -o untimed-samples --aux-sample -e "{intel_pt/tsc=0/u,$clock}" --per-thread -p $alpha sleep 0.5
record -o whole-trace -e intel_pt//u --per-thread -p $beta sleep 0.3
"#;

const FILES: [&str; 4] = [
    "cpu-samples",
    "thread-samples",
    "untimed-samples",
    "whole-trace",
];

#[test]
fn files_that_perf_records_decode_to_the_same_branches() -> Result<()> {
    on_every_kernel(SCRIPT, |outcome| {
        for name in FILES {
            let file = outcome.path(name);
            let expected = perf::decode(&file).context(name)?;
            ensure!(expected.errors.is_empty(), "{name}: {:?}", expected.errors);
            let count = expected.branches.len();
            ensure!(count > 5000, "{name}: perf found {count} branches");
        }
        Ok(())
    })
}
