//! Debian's packages, unpacked and never installed: that would put a kernel on the host.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use tempfile::TempDir;

use super::Arch;
use crate::rig::output;

const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

/// Package lists to download from.
pub(super) struct Apt {
    /// The folder of lists that are not the host's, which stay as they are.
    own_state: Option<TempDir>,
}

impl Apt {
    /// The host's lists.
    pub const HOST: Self = Self { own_state: None };

    /// Fetches the lists of other `suites`, or of another architecture, from the host's mirrors.
    pub fn with_suites(arch: Arch, suites: &[&str]) -> Result<Self> {
        let folder = tempfile::tempdir()?;
        let (state, arch) = (folder.path().display(), arch.debian());
        let mut sources = String::new();
        for suite in suites {
            let mirror = mirror(suite)?;
            sources +=
                &format!("deb [target=Packages signed-by={KEYRING}] {mirror} {suite} main\n");
        }
        // The host's hooks would act on the host's state.
        let settings = format!(
            r#"Dir::State "{state}"; Dir::State::status "/dev/null"; Dir::Cache "{state}";
            Dir::Etc::SourceList "{state}/sources.list"; Dir::Etc::SourceParts "-";
            Dir::Cache::pkgcache "pkgcache.bin"; Acquire::GzipIndexes "false";
            #clear APT::Update;
            #clear APT::Architectures;
            APT::Architecture "{arch}"; APT::Architectures {{ "{arch}"; }};
            "#
        );
        fs::write(folder.path().join("sources.list"), sources)?;
        fs::write(folder.path().join("apt.conf"), settings)?;
        fs::create_dir_all(folder.path().join("lists/partial"))?;
        let apt = Self {
            own_state: Some(folder),
        };
        output(apt.command("apt-get").args(["update", "--error-on=any"]))?;
        Ok(apt)
    }

    /// The packages that `package` depends on.
    pub fn dependencies(&self, package: &str) -> Result<Vec<String>> {
        let listing = output(self.command("apt-cache").args(["depends", package]))?;
        let names = listing
            .lines()
            .filter_map(|line| line.trim().strip_prefix("Depends: "));
        Ok(names.map(String::from).collect())
    }

    /// Downloads `packages`, and unpacks them under `root`.
    pub fn unpack(&self, packages: &[String], root: &Path) -> Result<()> {
        let archives = tempfile::tempdir()?;
        let mut apt = self.command("apt-get");
        output(apt.arg("download").args(packages).current_dir(&archives))
            .context("downloading a guest kernel (`apt-get update` may help)")?;
        for archive in fs::read_dir(&archives)? {
            let mut unpack = Command::new("dpkg-deb");
            output(unpack.arg("--extract").arg(archive?.path()).arg(root))?;
        }
        Ok(())
    }

    fn command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.env("LC_ALL", "C");
        if let Some(state) = &self.own_state {
            command.arg("-c").arg(state.path().join("apt.conf"));
        }
        command
    }
}

/// The host's mirror of the archive that has `suite`. Security updates have an archive of their own.
pub(super) fn mirror(suite: &str) -> Result<String> {
    let label = if suite.ends_with("-security") {
        "Label: Debian-Security"
    } else {
        "Label: Debian"
    };
    let mut query = Apt::HOST.command("apt-get");
    let mirrors = output(query.args(["indextargets", "--format=$(REPO_URI)", label]))?;
    let first = mirrors.lines().next().map(String::from);
    first.with_context(|| format!("apt has no source with `{label}`"))
}
