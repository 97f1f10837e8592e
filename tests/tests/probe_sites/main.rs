//! Where triggers probe real files, checked against binutils.

mod debian;
mod listing;
mod names;
mod shapes;

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use profiler_agent::image::Image;
use profiler_agent::probe::{Found, sites_in};
use tests::host::compile;
use tests::rig::cache;

const LIBC: &str = "/usr/lib/x86_64-linux-gnu/libc.so.6";
const LIBSTDCXX: &str = "/usr/lib/x86_64-linux-gnu/libstdc++.so.6";

fn open(path: impl AsRef<Path>) -> Result<Image> {
    Ok(Image::of_file(File::open(&path)?, path.as_ref()))
}

fn find(image: &Image, subject: &str) -> Result<Found> {
    sites_in(&format!("{subject} > 1ms").parse()?, image)
}

/// Why `subject` is refused.
#[track_caller]
fn refusal(image: &Image, subject: &str) -> String {
    format!("{:#}", find(image, subject).expect_err(subject))
}

fn go_program(arch: &str, linker_flags: &str) -> Result<PathBuf> {
    let build_cache = cache("go")?;
    compile("calls.go", |source, program| {
        let mut go = Command::new("go");
        go.env("GOCACHE", &build_cache).env("GOARCH", arch);
        go.env("CGO_ENABLED", "0");
        go.args(["build", "-ldflags", linker_flags, "-o"]);
        go.arg(program).arg(source);
        go
    })
}

fn rust_program() -> Result<PathBuf> {
    compile("sorts.rs", |source, program| {
        let mut rustc = Command::new("rustc");
        rustc.args(["-O", "-Cstrip=debuginfo", "-o"]);
        rustc.arg(program).arg(source);
        rustc
    })
}
