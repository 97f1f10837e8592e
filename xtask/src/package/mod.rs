//! `cargo xtask package`: a .deb and a tarball for each architecture, with the same files.

mod notices;
mod tree;

use std::fs;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use sha2::{Digest, Sha256};

use crate::process::{output, run, workspace};
use crate::{arm64, setup, tasks};
use tree::Tree;

const NAME: &str = "profiler-agent";
const VERSION: &str = env!("CARGO_PKG_VERSION");
const CONFIG: &str = "etc/profiler-agent/config.toml";

/// What packs the files.
pub const TOOLS: &[setup::Package] = &[
    ("dpkg", "dpkg-deb"),
    ("binutils", "readelf"),
    ("gzip", "gzip"),
];

/// The flags of the task.
#[derive(clap::Args)]
pub struct Options {
    /// Pack this agent, and build none; repeat it for the other architecture
    #[arg(long, value_name = "FILE")]
    pub binary: Vec<PathBuf>,
    /// The cargo profile to build with
    #[arg(long, default_value = "release", conflicts_with = "binary")]
    pub profile: String,
    /// Where the packages go [default: target/dist]
    #[arg(long, short, value_name = "DIR")]
    pub output: Option<PathBuf>,
}

/// Builds the packages, and a list of their checksums.
pub fn build(options: Options) -> Result<()> {
    setup::install(TOOLS)?;
    let mut binaries = options.binary;
    if binaries.is_empty() {
        let profile = ["--locked", "--profile", &options.profile];
        binaries.push(tasks::build(
            &[&profile[..], &["--package", NAME]].concat(),
        )?);
        if cfg!(target_arch = "x86_64") {
            setup::install(arm64::TOOLS)?;
            binaries.push(arm64::build(&profile)?);
        }
    }
    let binaries = binaries.iter().map(|binary| {
        let found = architecture(binary).and_then(|arch| Ok((arch, binary.canonicalize()?)));
        found.with_context(|| format!("cannot pack {}", binary.display()))
    });
    let binaries = binaries.collect::<Result<Vec<_>>>()?;
    let own = architecture("/proc/self/exe".as_ref())?;
    let (_, native) = (binaries.iter().find(|(arch, _)| *arch == own))
        .with_context(|| format!("the manual is written by the agent: give one for {own} too"))?;
    let version = output(Command::new(native).arg("--version"))?;
    ensure!(
        version.trim() == format!("{NAME} {VERSION}"),
        "{} is not {NAME} {VERSION}",
        native.display()
    );

    let folder = (options.output).unwrap_or_else(|| workspace().join("target/dist"));
    fs::create_dir_all(&folder).with_context(|| format!("creating {}", folder.display()))?;
    let (scratch, mut sums) = (tempfile::tempdir()?, String::new());
    let notices = notices::of_dependencies()?;
    for (arch, binary) in &binaries {
        let stem = format!("{NAME}-{VERSION}-linux-{arch}");
        let tree = Tree(scratch.path().join(&stem));
        ensure!(!tree.0.exists(), "two of the binaries are for {arch}");
        tree.fill(binary, native, &notices)?;

        let (tarball, deb) = (
            format!("{stem}.tar.gz"),
            format!("{NAME}_{VERSION}_{arch}.deb"),
        );
        run(Command::new("tar")
            .args([
                "--create",
                "--gzip",
                "--sort=name",
                "--owner=0",
                "--group=0",
            ])
            .arg("--file")
            .arg(folder.join(&tarball))
            .arg("--directory")
            .arg(scratch.path())
            .arg(&stem))?;
        describe_for_dpkg(&tree, arch, binary)?;
        output(
            Command::new("dpkg-deb")
                .args(["--build", "--root-owner-group", "-Zgzip", "-z6"])
                .args([&tree.0, &folder.join(&deb)]),
        )?;
        for name in [deb, tarball] {
            let path = folder.join(&name);
            sums += &format!("{:x}  {name}\n", Sha256::digest(fs::read(&path)?));
            eprintln!("xtask: wrote {}", path.display());
        }
    }
    Ok(fs::write(folder.join("SHA256SUMS"), sums)?)
}

/// Debian's name for the architecture of a program.
fn architecture(binary: &Path) -> Result<&'static str> {
    let mut header = Vec::new();
    fs::File::open(binary)?.take(20).read_to_end(&mut header)?;
    match header[..] {
        [0x7f, b'E', b'L', b'F', .., 62, 0] => Ok("amd64"),
        [0x7f, b'E', b'L', b'F', .., 183, 0] => Ok("arm64"),
        _ => bail!("it is not a Linux program for x86-64 or arm64"),
    }
}

fn describe_for_dpkg(tree: &Tree, arch: &str, binary: &Path) -> Result<()> {
    let mut readelf = Command::new("readelf");
    let versions = output(readelf.args(["--version-info", "--wide"]).arg(binary))?;
    let needed = versions.lines().filter_map(|line| {
        let (_, rest) = line.split_once("Name: GLIBC_2.")?;
        rest.split(['.', ' ']).next()?.parse::<u32>().ok()
    });
    let glibc = needed.max().context("the agent does not use glibc")?;
    let usage = output(
        Command::new("du")
            .args(["-sk", "--apparent-size"])
            .arg(&tree.0),
    )?;
    let kibibytes = usage.split_whitespace().next().unwrap_or_default();
    let control = format!(
        "Package: {NAME}\n\
         Version: {VERSION}\n\
         Architecture: {arch}\n\
         Maintainer: The {NAME} project\n\
         Section: devel\n\
         Priority: optional\n\
         Installed-Size: {kibibytes}\n\
         Depends: libc6 (>= 2.{glibc}), libgcc-s1\n\
         Recommends: ca-certificates\n\
         Description: Linux profiler for fleets and for the terminal\n \
          It samples whole stacks of unmodified programs with eBPF, decodes hardware\n \
          trace, and gives Prometheus metrics, flame graphs and pprof files.\n"
    );
    let mut md5sum = Command::new("find");
    md5sum.args(["usr", "-type", "f", "-exec", "md5sum", "{}", "+"]);
    tree.write("DEBIAN/md5sums", output(md5sum.current_dir(&tree.0))?)?;
    tree.write("DEBIAN/control", control)?;
    tree.write("DEBIAN/conffiles", format!("/{CONFIG}\n"))?;
    for script in ["postinst", "prerm"] {
        let source = workspace().join("deploy/debian").join(script);
        tree.program(&format!("DEBIAN/{script}"), &source)?;
    }
    tree.set_modes()
}
