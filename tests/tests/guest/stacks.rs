//! The stacks that are known exactly, on every kernel and architecture.

use anyhow::{Context, Result, ensure};
use tests::folded::Folded;
use tests::guest::{ARM64, KERNELS, Kernel, OLDEST, Outcome, Root};
use tests::rig::require_programs;
use tests::stacks::CASES;

use crate::{kernels, on_each, on_kernel};

/// One run of the agent takes all modes, each under its own name: an emulated verifier is slow.
const SCRIPT: &str = r#"
[ "$paths" != auto ] || profiler-agent doctor > doctor
for mode in $modes; do ln -s stacks /bin/$mode; done
for path in $paths; do
    profiler-agent snapshot --unwind $path --trace off --frequency 199 --format folded -o $path -- \
        sh -ec "for mode in $modes; do [ \$mode = binding ] && slow=1 || slow=; LD_BIND_NOT=\$slow \$mode \$mode 250; done"
done
"#;

/// The kernel's copy of a stack ends at the first page that is not there, so every page is probed.
const FLAGS: [&str; 4] = [
    "-O2",
    "-pthread",
    "-fstack-clash-protection",
    "--param=stack-clash-protection-guard-size=12",
];

/// Checks every case but `skipped` with each of the `--unwind` values in `paths`. `auto` is for a
/// kernel that cannot unwind.
fn check(kernel: Kernel, flag: &str, paths: &str, skipped: &str) -> Result<()> {
    let cases = || CASES.iter().filter(|case| case.mode != skipped);
    let modes = cases().map(|case| case.mode).collect::<Vec<_>>().join(" ");
    let script = format!("modes='{modes}' paths='{paths}'{SCRIPT}");
    let flags = [&FLAGS[..], &[flag]].concat();
    let prepare = |root: &Root| root.program(kernel.arch.workload("stacks", &flags)?);
    on_kernel(kernel, prepare, &script, |outcome| {
        if paths == "auto" {
            let findings = outcome.text("doctor")?;
            assert!(findings.contains("too old to unwind in eBPF"), "{findings}");
        }
        let mut faults = String::new();
        for path in paths.split(' ') {
            for case in cases() {
                if let Err(fault) = case.check(&stacks_of(outcome, path, case.mode)?) {
                    faults += &format!("{flag} --unwind {path}: {fault}\n");
                }
            }
        }
        ensure!(faults.is_empty(), "{faults}");
        Ok(())
    })
}

fn stacks_of(outcome: &Outcome, file: &str, comm: &str) -> Result<Folded> {
    let (text, start) = (outcome.text(file)?, format!("{comm};"));
    let lines = text.split_inclusive('\n');
    Ok(Folded(
        lines.filter(|line| line.starts_with(&start)).collect(),
    ))
}

const OMIT: &str = "-fomit-frame-pointer";

#[test]
fn in_the_kernel_on_x86_64() -> Result<()> {
    let check = |kernel| check(kernel, OMIT, "kernel", "");
    KERNELS.into_iter().try_for_each(check)
}

#[test]
fn the_oldest_kernel_leaves_them_to_the_agent_and_doctor_says_why() -> Result<()> {
    check(OLDEST, OMIT, "auto", "")
}

#[test]
fn with_pointer_authentication_on_arm64() -> Result<()> {
    let flag = "-mbranch-protection=standard";
    check(ARM64, flag, "kernel agent", "")
}

/// A frame record can be anywhere in its frame, so JIT code leads back only to callers that have one.
#[test]
fn without_frame_pointers_on_arm64() -> Result<()> {
    check(ARM64, OMIT, "kernel", "jit")
}

#[test]
fn a_copied_stack_and_a_trace_snapshot_share_a_record() -> Result<()> {
    let script = r#"
        taskset 2 alpha &
        snapshot="profiler-agent snapshot --pid $! --duration 1s --unwind agent --trace on"
        $snapshot --format folded -o folded
        $snapshot --format summary -o default
        $snapshot --format summary -o largest --aux-sample-size 61440
    "#;
    on_each(kernels(1), script, |outcome| {
        let folded = Folded(outcome.text("folded")?);
        let whole =
            |stack: &str| stack.starts_with("alpha;_start;") && stack.contains(";main;alpha_main");
        assert!(folded.count(whole) > 0, "{folded}");
        assert_eq!(folded.count(|stack| !whole(stack)), 0, "{folded}");
        for name in ["default", "largest"] {
            let summary: serde_json::Value = serde_json::from_str(&outcome.text(name)?)?;
            for key in ["aux_samples", "instructions", "branches"] {
                assert!(summary[key].as_u64() > Some(0), "{key}: {summary}");
            }
            assert_eq!(summary["unwound_by_agent"], summary["samples"], "{summary}");
            assert_eq!(summary["trace_errors"], 0, "{summary}");
            let causes = summary["truncated_by_cause"]
                .as_object()
                .context("no causes")?;
            assert!(causes.values().all(|count| count == 0), "{summary}");
        }
        Ok(())
    })
}

#[test]
fn of_a_stripped_go_program_on_arm64() -> Result<()> {
    if !require_programs(&["go"]) {
        return Ok(());
    }
    let script = r#"
        # An emulated agent takes seconds over its first sample, and has no room for stacks meanwhile.
        ln -s busy /bin/warm-up
        for path in kernel agent; do
            profiler-agent snapshot --unwind $path --frequency 199 --format folded -o $path -- \
                sh -c 'timeout 1 warm-up; sleep 2; busy'
        done
    "#;
    let prepare = |root: &Root| root.program(ARM64.arch.go_workload("busy", &["-ldflags=-s -w"])?);
    on_kernel(ARM64, prepare, script, |outcome| {
        for path in ["kernel", "agent"] {
            let folded = stacks_of(outcome, path, "busy")?;
            let (all, cut) = (folded.with(""), folded.with("[truncated]"));
            println!("{path}: {cut} of {all} samples are truncated");
            // Go asks the time on the thread's system stack, and only that stack is copied.
            let one_in = if path == "agent" { 5 } else { 20 };
            assert!(cut * one_in < all, "{path}: {folded}");
            // It has no frame, so frame pointers would skip its caller.
            let leaf = folded.with(";main.tiny");
            assert!(leaf > 0, "{path}: {folded}");
            let wrong = folded.count(|stack| {
                !stack.contains("[truncated]")
                    && stack.contains(";main.tiny")
                    && !stack.contains(";main.main.func1;main.work;main.tiny")
            });
            assert_eq!(wrong, 0, "{path}: {folded}");
        }
        Ok(())
    })
}
