//! `--format perf` with trace.

use anyhow::Result;
use tests::host::command;
use tests::reference::perf;
use tests::rig::output;

use crate::{kernels, on_each};

const SCRIPT: &str = r#"
share_a_cpu
taskset 1 alpha & second=$!
profiler-agent snapshot --pid $alpha --duration 1500ms --trace on -o one.data
profiler-agent snapshot --pid $alpha --pid $second --duration 1s --trace on --aux-sample-size 60K -o two.data
"#;

#[test]
fn perf_decodes_our_trace_as_we_do_and_no_other_task_s_is_in_it() -> Result<()> {
    on_each(kernels(1), SCRIPT, |outcome| {
        for name in ["one.data", "two.data"] {
            let file = outcome.path(name);
            let ours = output(command("decode -f branches").arg(&file))?;
            let mut ours = ours
                .lines()
                .map(perf::parse_branch)
                .collect::<Result<Vec<_>>>()?;
            let mut perfs = perf::decode(&file)?;
            assert_eq!(perfs.errors, [""; 0], "{name}");
            if name == "two.data" {
                // perf interleaves two threads by the time of each branch, and we by sample.
                ours.sort_unstable();
                perfs.branches.sort_unstable();
            }
            assert!(
                ours.len() > 1000 && ours == perfs.branches,
                "{name}: {} and perf's {}",
                ours.len(),
                perfs.branches.len()
            );

            // Each queue is a thread's own, so all that is in the file is decoded.
            let top = output(command("decode").arg(&file))?;
            assert!(
                top.matches("alpha_leaf").count() == 2 && !top.contains("beta"),
                "{top}"
            );
        }
        Ok(())
    })
}
