//! A 32-bit process.

#![cfg(target_arch = "x86_64")]

use std::process::Command;

use anyhow::Result;
use tests::host::{Running, folded, snapshot, workload};
use tests::rig::require;

use crate::doctor::assert_lacks;
use crate::with_twins;

const FLAGS: &str =
    "-m32 -O1 -static -nostdlib -fno-pie -fno-omit-frame-pointer -fno-stack-protector";

#[test]
fn it_is_named_with_its_own_vdso() -> Result<()> {
    with_twins(|folder| {
        let program = workload("narrow", &FLAGS.split(' ').collect::<Vec<_>>())?;
        let runs = Running::start(Command::new(&program).arg("forever"));
        if !require(runs.is_ok(), "a kernel that runs i386 programs") {
            return Ok(());
        }
        assert_lacks(&runs?, "native code", &["64-bit"])?;

        // The 64-bit vDSO is sampled before and after.
        let script = r#"./a 50000; "$0"; ./b 50000"#;
        let mut snapshot = snapshot("-- sh -ec");
        let profile = folded(snapshot.arg(script).arg(program).current_dir(folder))?;
        let known = "narrow;[truncated];_start;narrow_main;narrow_inner";
        assert!(profile.with(known) > 0, "{profile}");
        assert!(profile.with(";__kernel_vsyscall") > 0, "{profile}");
        let has_wrong_vdso = |stack: &str| {
            let is_narrow = stack.starts_with("narrow;");
            stack.contains(if is_narrow {
                "[vdso]"
            } else {
                "__kernel_vsyscall"
            })
        };
        assert_eq!(profile.count(has_wrong_vdso), 0, "{profile}");
        Ok(())
    })
}
