//! Triggers with a CPU quota, with trace, and on older kernels.

use anyhow::{Result, ensure};
use serde_json::Value;
use tests::guest::Root;
use tests::host::workload;

use crate::{kernels, on_kernel};

const SCRIPT: &str = r#"
echo +cpu > /sys/fs/cgroup/cgroup.subtree_control
mkdir /sys/fs/cgroup/limited
echo '2000 100000' > /sys/fs/cgroup/limited/cpu.max
sh -c 'echo $$ > /sys/fs/cgroup/limited/cgroup.procs; exec server compute' & limited=$!
profiler-agent snapshot --unwind kernel --trace off --cgroup limited --off-cpu --probe-budget 1000 \
    --when 'server:handle_request > 30ms' --when 'syscall:fsync > 1s' --count 8 > quota.txt 2> quota.log
kill $limited

taskset 2 alpha & alpha=$!
profiler-agent snapshot --pid $alpha --trace on --probe-budget 1000 --format summary -o traced.json \
    --when 'alpha_round..alpha_round > 200us' --count 12 --duration 20s --aux-sample-size 4K --frequency 10 2> traced.log
"#;

#[test]
fn a_quota_is_blamed_and_a_capture_holds_trace() -> Result<()> {
    let server = workload("server", &["-O2", "-pthread", "-static"])?;
    for &kernel in kernels(0) {
        on_kernel(
            kernel,
            |root: &Root| root.program(&server),
            SCRIPT,
            |outcome| {
                let report = outcome.text("quota.txt")?;
                let first = report
                    .lines()
                    .skip_while(|line| !line.contains("WHERE"))
                    .nth(1);
                ensure!(
                    first.is_some_and(|row| row.contains("throttled  CPU quota, in")
                        && row.contains("handle_request")),
                    "{report}"
                );

                let summary: Value = serde_json::from_str(&outcome.text("traced.json")?)?;
                let calls = summary["slow_calls"].as_array().into_iter().flatten();
                let traced = calls.filter(|call| call["traced_ns"].as_u64() > Some(0));
                ensure!(
                    traced.count() > 0 && summary["instructions"].as_u64() > Some(0),
                    "{summary}"
                );
                Ok(())
            },
        )?;
    }
    Ok(())
}
