//! Stacks that are known exactly.

use anyhow::{Context, Result};
use tests::host::{command, folded, require_sampling, snapshot, workload};
use tests::rig::output;
use tests::stacks::CASES;

fn check(flags: &[&str], agent_flags: &str) -> Result<()> {
    if require_sampling() {
        let program = workload(
            "stacks",
            &[&["-O2", "-fomit-frame-pointer", "-pthread"], flags].concat(),
        )?;
        for case in CASES {
            let mut snapshot = snapshot(&format!("{agent_flags} --"));
            let profile = folded(
                snapshot
                    .arg(&program)
                    .args([case.mode, "120"])
                    .env("LD_BIND_NOT", "1"),
            )?;
            case.check(&profile)
                .with_context(|| format!("{flags:?} {agent_flags}"))?;
        }
    }
    Ok(())
}

#[test]
fn in_the_kernel() -> Result<()> {
    check(&[], "--unwind kernel")
}

#[test]
fn in_the_agent() -> Result<()> {
    // The kernel's copy of a stack ends at the first page that is not there.
    check(&["-fstack-clash-protection"], "--unwind agent")
}

#[test]
fn without_a_search_table() -> Result<()> {
    check(&["-static"], "")
}

#[test]
fn from_a_compressed_debug_frame_section() -> Result<()> {
    check(&["-fno-asynchronous-unwind-tables", "-g", "-gz"], "")
}

#[test]
fn through_the_plt_of_llvm_s_linker() -> Result<()> {
    let sysroot = output(std::process::Command::new("rustc").arg("--print=target-libdir"))?;
    check(
        &[
            "-fuse-ld=lld",
            &format!("-B{}/../bin/gcc-ld", sysroot.trim()),
        ],
        "",
    )
}

/// These come while the agent is still setting itself up.
#[test]
fn a_command_s_first_samples_have_their_return_addresses() -> Result<()> {
    if require_sampling() {
        let program = workload("stacks", &["-O2", "-fomit-frame-pointer", "-pthread"])?;
        for _ in 0..5 {
            let mut snapshot = command("snapshot --format summary --trace off --frequency 4999 --");
            let summary = output(snapshot.arg(&program).args(["in_kernel", "10"]))?;
            let summary: serde_json::Value = serde_json::from_str(&summary)?;
            assert!(summary["samples"].as_u64() > Some(0), "{summary}");
            assert_eq!(summary["truncated_by_cause"]["no_mapping"], 0, "{summary}");
        }
    }
    Ok(())
}
