//! Python's frames, against the stacks that the interpreter itself reports.

mod first;
mod known;
mod names;
mod outputs;

use std::path::PathBuf;

use anyhow::Result;
use tests::host::require_sampling;
use tests::rig::{require, require_programs};
use xtask::python::MINORS;

const DEBIAN: &str = "/usr/bin/python3";

fn debian() -> Option<PathBuf> {
    (require_sampling() && require_programs(&[DEBIAN])).then(|| DEBIAN.into())
}

/// conda-forge's build of `3.minor`.
fn conda(minor: u32) -> Option<PathBuf> {
    let python = xtask::python::interpreter(minor);
    let what = format!("Python 3.{minor}, which `cargo xtask test` installs with micromamba");
    (require_sampling() && require(python.exists(), &what)).then_some(python)
}

fn oldest() -> Option<PathBuf> {
    conda(*MINORS.start())
}

fn newest() -> Option<PathBuf> {
    conda(*MINORS.end())
}

#[test]
fn known_stacks_of_the_oldest() -> Result<()> {
    oldest().map_or(Ok(()), |python| known::check_all(&python))
}

#[test]
fn known_stacks_of_debians() -> Result<()> {
    debian().map_or(Ok(()), |python| known::check_all(&python))
}

#[test]
fn known_stacks_of_the_newest() -> Result<()> {
    newest().map_or(Ok(()), |python| known::check_all(&python))
}

/// `PYTHONS` is a list like `PATH`.
#[test]
#[ignore = "it needs interpreters that CI does not install"]
fn known_stacks_of_others() -> Result<()> {
    let pythons = std::env::var("PYTHONS")?;
    std::env::split_paths(&pythons).try_for_each(|python| known::check_all(&python))
}
