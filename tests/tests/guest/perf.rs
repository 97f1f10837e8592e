//! Real perf takes the test PMU for hardware, and the agent decodes its files as perf does.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use tests::generator::Branch;
use tests::reference::{perf, same};
use tests::rig::{agent, output};

use crate::{kernels, on_each};

const SCRIPT: &str = r#"
share_a_cpu
timed='{intel_pt//u,cpu-clock/period=10000000/u}'
untimed='{intel_pt/tsc=0/u,cpu-clock/period=10000000/u}'
record -o thread-samples --aux-sample -e $timed --per-thread -p $alpha sleep 0.5
record -o untimed-samples --aux-sample -e $untimed --per-thread -p $alpha sleep 0.5
record -o process-samples --aux-sample -e $timed -p $alpha sleep 0.5
record -o machine-samples --aux-sample -e $timed -a sleep 0.4
record -o thread-trace -e intel_pt//u --per-thread -p $beta sleep 0.3
record -o process-trace -e intel_pt//u -p $beta sleep 0.3
"#;

/// The files that hold the trace of one task.
const UNSHARED: [&str; 5] = [
    "thread-samples",
    "untimed-samples",
    "thread-trace",
    "process-trace",
    "process-samples",
];

#[test]
fn files_that_perf_records_decode_to_the_same_branches() -> Result<()> {
    on_each(kernels(0), SCRIPT, |outcome| {
        for name in UNSHARED {
            let (ours, perfs) = decode(&outcome.path(name)).context(name)?;
            same(&ours, &perfs).context(name)?;
        }

        // perf also decodes what came before a sampled thread's switch-in, and we leave it out.
        let (ours, perfs) = decode(&outcome.path("machine-samples"))?;
        let mut rest = perfs.iter();
        let stray = ours.iter().position(|branch| !rest.any(|it| it == branch));
        assert_eq!(stray, None, "a branch that perf does not have");
        let (ours, perfs) = (ours.len(), perfs.len());
        assert!(perfs / 20 < ours && ours < perfs, "{ours} of {perfs}");
        Ok(())
    })
}

/// The agent's branches, and perf's.
fn decode(file: &Path) -> Result<(Vec<Branch>, Vec<Branch>)> {
    let perf::Decoded { branches, errors } = perf::decode(file)?;
    ensure!(errors.is_empty(), "perf: {errors:?}");
    ensure!(branches.len() > 5000, "perf: {} branches", branches.len());

    let mut decode = Command::new(agent());
    // The guest's copy of the workload has another inode, and the files have no build IDs.
    decode.args(["decode", "--symfs", "/", "--format", "branches"]);
    let ours = output(decode.arg(file))?;
    let ours: Result<_> = ours.lines().map(perf::parse_branch).collect();
    Ok((ours?, branches))
}
