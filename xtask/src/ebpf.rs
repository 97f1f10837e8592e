//! Building the eBPF objects that the agent embeds, and telling when they are stale.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use sha2::{Digest, Sha256};

use crate::process::{cargo, cargo_home, executables, run, workspace};
use crate::setup;

/// The bytecode is portable, but the layout of the registers in a program's context is not.
pub const ARCHITECTURES: &[&str] = &["x86_64", "aarch64"];

const CARGO_FLAGS: &[&str] = &[
    "--package=profiler-ebpf",
    "--bins",
    "--features=programs",
    "--profile=ebpf",
    "--target=bpfel-unknown-none",
    "-Zbuild-std=core",
];

/// The linker derives BTF from DWARF.
const RUSTC_FLAGS: &[&str] = &["-Cdebuginfo=2", "-Clink-arg=--btf"];

/// The folder of the committed objects.
pub fn objects() -> PathBuf {
    workspace().join("profiler-ebpf/objects")
}

/// The file that holds the [`digest`] that the committed objects were built from.
pub fn digest_file() -> PathBuf {
    objects().join("sources.sha256")
}

/// Builds every program for every architecture, and replaces the committed objects.
pub fn rebuild() -> Result<()> {
    // Taken first, so that an edit during the build leaves the objects stale.
    let digest = digest(workspace())?;
    let built = Toolchain::install()?.build()?;
    if objects().exists() {
        fs::remove_dir_all(objects())?;
    }
    fs::create_dir(objects())?;
    for object in files(built.path())? {
        let committed = objects().join(object.strip_prefix(built.path())?);
        fs::write(&committed, fs::read(&object)?)?;
        eprintln!("xtask: wrote {}", committed.display());
    }
    Ok(fs::write(digest_file(), digest + "\n")?)
}

/// Builds and lints every program, and leaves the committed objects alone.
pub fn check() -> Result<()> {
    let toolchain = Toolchain::install()?;
    toolchain.build()?;
    for architecture in ARCHITECTURES {
        let mut clippy = toolchain.cargo("clippy", architecture)?;
        run(clippy.args(["--", "-Dwarnings"]))?;
    }
    Ok(())
}

/// A digest of the sources and flags that decide the objects in the checkout at `root`.
///
/// The objects themselves cannot be compared: builds in different folders differ in their bytes.
pub fn digest(root: &Path) -> Result<String> {
    let mut hash = Sha256::new();
    let mut add = |bytes: &[u8]| {
        hash.update((bytes.len() as u64).to_le_bytes());
        hash.update(bytes);
    };
    for flag in [ARCHITECTURES, CARGO_FLAGS, RUSTC_FLAGS].concat() {
        add(flag.as_bytes());
    }
    let manifest = fs::read_to_string(root.join("Cargo.toml"))?;
    for table in manifest.split("\n[") {
        if table.starts_with("profile.ebpf") || table.starts_with("profile.release") {
            add(table.trim().as_bytes());
        }
    }
    let mut sources = files(&root.join("profiler-ebpf/src"))?;
    sources.retain(|source| source.extension().is_some_and(|ending| ending == "rs"));
    sources.push(root.join("profiler-ebpf/Cargo.toml"));
    for source in sources {
        add(source.strip_prefix(root)?.as_os_str().as_encoded_bytes());
        add(&fs::read(&source)?);
    }
    Ok(format!("{:x}", hash.finalize()))
}

/// Every file under `folder`, sorted.
pub fn files(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    for entry in fs::read_dir(folder).with_context(|| format!("reading {}", folder.display()))? {
        let path = entry?.path();
        if path.is_dir() {
            found.extend(files(&path)?);
        } else {
            found.push(path);
        }
    }
    found.sort();
    Ok(found)
}

struct Toolchain {
    rust_src: PathBuf,
    sysroot: PathBuf,
}

impl Toolchain {
    fn install() -> Result<Self> {
        setup::bpf_linker()?;
        Ok(Self {
            rust_src: setup::rust_src()?,
            sysroot: setup::sysroot()?,
        })
    }

    /// Builds into a temporary folder.
    fn build(&self) -> Result<tempfile::TempDir> {
        let folder = tempfile::tempdir()?;
        let libraries = self.sysroot.join("lib");
        let host = setup::rustc_fact("host")?;
        let objcopy = libraries.join(format!("rustlib/{host}/bin/rust-objcopy"));
        for architecture in ARCHITECTURES {
            for program in executables(&mut self.cargo("build", architecture)?)? {
                let name = program.file_name().unwrap_or_default().display();
                run(Command::new(&objcopy)
                    // It finds the toolchain's LLVM by itself only when run through rustup.
                    .env("LD_LIBRARY_PATH", &libraries)
                    .arg("--strip-debug")
                    .arg(&program)
                    .arg(folder.path().join(format!("{name}-{architecture}.o"))))?;
            }
        }
        Ok(folder)
    }

    fn cargo(&self, subcommand: &str, architecture: &str) -> Result<Command> {
        let mut flags: Vec<String> = RUSTC_FLAGS.iter().map(|&flag| flag.into()).collect();
        flags.push(format!("--cfg=bpf_target_arch=\"{architecture}\""));

        // BTF names source files, and a committed object must not tell where it was built.
        // The last matching prefix wins.
        let mut prefixes = vec![
            (workspace().to_owned(), ""),
            (self.rust_src.clone(), "rust"),
        ];
        let registries = fs::read_dir(cargo_home()?.join("registry/src"));
        for registry in registries.into_iter().flatten() {
            prefixes.push((registry?.path(), "crates"));
        }
        for (from, to) in prefixes {
            flags.push(format!("--remap-path-prefix={}={to}", from.display()));
        }

        let mut command = cargo(&[subcommand]);
        command
            .args(CARGO_FLAGS)
            // A folder each, or one architecture's flags would evict the other's `core`.
            .arg(format!("--target-dir=target/bpf-{architecture}"))
            .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"));
        // No `core` is shipped for BPF.
        setup::allow_build_std(&mut command, &self.rust_src);
        Ok(command)
    }
}
