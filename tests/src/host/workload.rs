//! Builds the programs of `tests/workloads`.

use std::fs::{self, File};
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;
use sha2::{Digest, Sha256};

use crate::rig::{cache, output, workspace};

/// Compiles `tests/workloads/NAME.c` with `flags`, unless that was done, into a file called `name`.
pub fn workload(name: &str, flags: &[&str]) -> Result<PathBuf> {
    let source = workspace().join(format!("tests/workloads/{name}.c"));
    let key = Sha256::digest(fs::read_to_string(&source)? + &flags.concat());
    let folder = cache(&format!("{name}/{key:.16x}"))?;
    let lock = File::create(folder.join("lock"))?;
    lock.lock()?;
    let program = folder.join(name);
    if !program.exists() {
        output(
            Command::new("gcc")
                .arg(source)
                .args(flags)
                .arg("-o")
                .arg(&program),
        )?;
    }
    Ok(program)
}
