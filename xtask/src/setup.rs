//! Installing what the tasks need, and saying so first.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, ensure};

use crate::process::{as_root, cargo, output, run, workspace};

const BPF_LINKER: &str = "bpf-linker@0.13.0";

/// A Debian package, and a program on `PATH` or an absolute path that shows it to be there.
pub type Package<'a> = (&'a str, &'a str);

/// Whether `program` is on `PATH`, or exists if it is an absolute path.
pub fn exists(program: &str) -> bool {
    let path = std::env::var_os("PATH").unwrap_or_default();
    std::env::split_paths(&path).any(|folder| folder.join(program).exists())
}

/// `PATH` with `folder` in front.
fn path_with(folder: PathBuf) -> Result<OsString> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let folders = std::iter::once(folder).chain(std::env::split_paths(&path));
    Ok(std::env::join_paths(folders)?)
}

/// Installs those of `packages` that are missing.
pub fn install(packages: &[Package]) -> Result<()> {
    let missing = packages.iter().filter(|(_, sign)| !exists(sign));
    let missing: Vec<&str> = missing.map(|&(name, _)| name).collect();
    if missing.is_empty() {
        return Ok(());
    }
    prepare_apt("installing", &missing.join(" "))?;
    run(as_root("env")
        .args(["DEBIAN_FRONTEND=noninteractive", "apt-get", "install"])
        .args(["-qy", "--no-install-recommends", "-oDpkg::Use-Pty=0"])
        .args(missing))
}

/// Unpacks a server's package under `target/` if it is missing, and returns a `PATH` that has it.
///
/// Installing the package would start its service, now and at every boot.
pub fn unpack((name, program): Package) -> Result<OsString> {
    let root = workspace().join("target/unpacked");
    let programs = root.join("usr/bin");
    if !exists(program) && !programs.join(program).exists() {
        prepare_apt("unpacking into target/", name)?;
        let folder = tempfile::tempdir()?;
        let mut download = Command::new("apt-get");
        run(download
            .args(["download", "-qq", name])
            .current_dir(&folder))?;
        for archive in std::fs::read_dir(&folder)? {
            let mut extract = Command::new("dpkg-deb");
            run(extract.arg("--extract").arg(archive?.path()).arg(&root))?;
        }
    }
    path_with(programs)
}

/// The Python that [`pip`] installs for.
pub const PYTHON: &str = "/usr/bin/python3";

/// Installs `packages`, each as `NAME==VERSION`, from PyPI into `folder` if they are missing.
pub fn pip(folder: &Path, packages: &[&str]) -> Result<()> {
    let is_there = |package: &&str| {
        let record = package.replace('-', "_").replace("==", "-") + ".dist-info";
        folder.join(record).exists()
    };
    if packages.iter().all(is_there) {
        return Ok(());
    }
    install(&[("python3-pip", "/usr/bin/pip3")])?;
    eprintln!("xtask: installing with pip: {}", packages.join(" "));
    run(Command::new(PYTHON)
        .args(["-m", "pip", "install", "--quiet", "--upgrade"])
        .args(["--only-binary=:all:", "--no-compile", "--target"])
        .arg(folder)
        .args(packages))
}

/// Announces what is about to be done to the packages `names`, and refreshes apt's lists.
fn prepare_apt(action: &str, names: &str) -> Result<()> {
    static UPDATED: AtomicBool = AtomicBool::new(false);
    ensure!(
        exists("apt-get"),
        "install what Debian calls {names}, then try again"
    );
    eprintln!("xtask: {action} with apt-get: {names}");
    if !UPDATED.swap(true, Ordering::Relaxed) {
        // One unreachable third-party source fails the update, and need not fail the rest.
        let mut update = as_root("apt-get");
        update.args(["update", "-qq", "-oAcquire::Retries=0"]);
        update.status().context("cannot run apt-get as root")?;
    }
    Ok(())
}

/// What `rustc -vV` gives for `key`.
pub fn rustc_fact(key: &str) -> Result<String> {
    let facts = output(Command::new("rustc").arg("-vV"))?;
    let value = facts
        .lines()
        .find_map(|line| line.strip_prefix(key)?.strip_prefix(": "));
    Ok(value
        .with_context(|| format!("`rustc -vV` gives no {key}"))?
        .to_owned())
}

/// The folder of the Rust toolchain.
pub fn sysroot() -> Result<PathBuf> {
    let folder = output(Command::new("rustc").arg("--print=sysroot"))?;
    Ok(folder.trim_end().into())
}

/// Installs `bpf-linker` if it is missing, against the LLVM whose bitcode rustc writes.
pub fn bpf_linker() -> Result<()> {
    if exists("bpf-linker") {
        return Ok(());
    }
    let version = rustc_fact("LLVM version")?;
    let major = version.split('.').next().unwrap_or_default();
    let prefix = format!("/usr/lib/llvm-{major}");
    install(&[
        (
            &format!("llvm-{major}-dev"),
            &format!("{prefix}/include/llvm-c"),
        ),
        (
            &format!("libpolly-{major}-dev"),
            &format!("{prefix}/lib/libPolly.a"),
        ),
    ])?;
    eprintln!("xtask: installing with cargo: {BPF_LINKER}");
    // LLVM does its work, so it needs no optimizing.
    run(cargo(&["install", "--locked", "--debug", BPF_LINKER])
        .arg("--no-default-features")
        .arg(format!("--features=llvm-{major}"))
        .env("LLVM_PREFIX", &prefix)
        .env("PATH", path_with(Path::new(&prefix).join("bin"))?))
}

/// The sources of Rust's standard library, installed if they are missing.
pub fn rust_src() -> Result<PathBuf> {
    const LIBRARY: &str = "lib/rustlib/src/rust/library";
    let release = rustc_fact("release")?;
    let prefix = workspace().join(format!("target/rust-src-{release}"));
    let places = [sysroot()?.join(LIBRARY), prefix.join(LIBRARY)];
    let find = || places.iter().find(|place| place.is_dir()).cloned();

    if find().is_none() && exists("rustup") {
        eprintln!("xtask: installing with rustup: rust-src");
        let mut rustup = Command::new("rustup");
        let added = rustup.args(["component", "add", "rust-src"]).output()?;
        if !added.status.success() {
            eprintln!("xtask: `rustup component add rust-src`: {}", added.status);
        }
    }
    if find().is_none() && exists("micromamba") {
        eprintln!("xtask: installing with micromamba: rust-src {release}");
        run(micromamba(&prefix).args(["--no-deps", &format!("rust-src={release}")]))?;
    }
    find()
        .context("building for eBPF or arm64 needs Rust's sources: `rustup component add rust-src`")
}

/// A command that installs packages of conda-forge, which are yet to be named, in `prefix`.
pub fn micromamba(prefix: &Path) -> Command {
    let mut command = Command::new("micromamba");
    command
        .args(["create", "--yes", "--quiet", "--override-channels"])
        .args(["--channel", "conda-forge", "--prefix"])
        .arg(prefix);
    command
}

/// Lets a `cargo` command use `-Zbuild-std`, which is unstable, with the sources in `rust_src`.
pub fn allow_build_std(cargo: &mut Command, rust_src: &Path) {
    cargo
        .env("RUSTC_BOOTSTRAP", "1")
        // Cargo's only way to be given sources outside the toolchain's folder.
        .env("__CARGO_TESTS_ONLY_SRC_ROOT", rust_src);
}
