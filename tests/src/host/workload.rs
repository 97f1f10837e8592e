//! Builds the programs of `tests/workloads`.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use sha2::{Digest, Sha256};

use crate::rig::{cache, output, workspace};

/// Compiles `tests/workloads/NAME.c` with `flags`, unless that was done, into a file called `name`.
pub fn workload(name: &str, flags: &[&str]) -> Result<PathBuf> {
    compile(&format!("{name}.c"), |source, program| {
        let mut gcc = Command::new("gcc");
        gcc.arg(source).args(flags).arg("-o").arg(program);
        gcc
    })
}

/// The same for `NAME.go`.
pub fn go_workload(name: &str, flags: &[&str]) -> Result<PathBuf> {
    let build_cache = cache("go")?;
    compile(&format!("{name}.go"), |source, program| {
        let mut go = Command::new("go");
        go.env("GOCACHE", &build_cache)
            .args(["build", "-o"])
            .arg(program)
            .args(flags)
            .arg(source);
        go
    })
}

/// Runs the command that `compiler` makes for a source and a program, unless that was done. The
/// program is named after `file`, which is in `tests/workloads`.
pub fn compile(file: &str, compiler: impl Fn(&Path, &Path) -> Command) -> Result<PathBuf> {
    let source = workspace().join("tests/workloads").join(file);
    let key = Sha256::digest(format!(
        "{}{:?}",
        fs::read_to_string(&source)?,
        compiler(&source, "".as_ref())
    ));
    let folder = cache(&format!("{file}/{key:.16x}"))?;
    let lock = File::create(folder.join("lock"))?;
    lock.lock()?;
    let program = folder.join(file).with_extension("");
    if !program.exists() {
        output(&mut compiler(&source, &program))?;
    }
    Ok(program)
}
