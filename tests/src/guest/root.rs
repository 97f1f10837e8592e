//! A guest's file system: a folder of links to the host's files, packed as an initramfs.

use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use super::Arch;
use crate::rig::output;

/// `ldd` cannot list a foreign program's libraries. These are all that the agent and workloads use.
const ARM64_LIBRARIES: [&str; 4] = [
    "ld-linux-aarch64.so.1",
    "libc.so.6",
    "libgcc_s.so.1",
    "libm.so.6",
];

/// The files that a guest boots with.
pub struct Root {
    pub(super) folder: PathBuf,
    pub(super) arch: Arch,
}

impl Root {
    /// The folder on the host, which is what `--symfs` needs for a file recorded in the guest.
    pub fn path(&self) -> &Path {
        &self.folder
    }

    /// Puts `contents` at the absolute path `to`, executable.
    pub fn write(&self, to: &str, contents: impl AsRef<[u8]>) -> Result<()> {
        let place = self.vacate(to)?;
        fs::write(&place, contents)?;
        Ok(fs::set_permissions(place, Permissions::from_mode(0o755))?)
    }

    /// Puts the host's file `from` at the absolute path `to`.
    pub fn copy(&self, from: &Path, to: &str) -> Result<()> {
        let from = fs::canonicalize(from).with_context(|| format!("finding {}", from.display()))?;
        Ok(symlink(from, self.vacate(to)?)?)
    }

    /// Puts a program for the guest's architecture, a path or a name on `PATH`, in `/bin`, with its libraries.
    pub fn program(&self, program: impl AsRef<Path>) -> Result<()> {
        let program = program.as_ref();
        let path = std::env::var_os("PATH").unwrap_or_default();
        let found = std::env::split_paths(&path)
            .map(|folder| folder.join(program))
            .find(|candidate| candidate.is_file())
            .with_context(|| format!("{} is not installed", program.display()))?;
        let name = program.file_name().unwrap_or_default().display();
        self.copy(&found, &format!("/bin/{name}"))?;

        if self.arch == Arch::Arm64 {
            return ARM64_LIBRARIES.iter().try_for_each(|name| {
                let library = Path::new("/usr/aarch64-linux-gnu/lib").join(name);
                self.copy(&library, &format!("/lib/{name}"))
            });
        }
        // For a static program ldd fails, and lists nothing.
        let listing = Command::new("ldd").arg(found).output()?.stdout;
        String::from_utf8_lossy(&listing)
            .split_whitespace()
            .filter(|word| word.starts_with('/'))
            .try_for_each(|library| self.copy(Path::new(library), library))
    }

    /// Writes the initramfs, uncompressed: an emulated CPU copies far faster than it inflates.
    pub(super) fn pack(&self, archive: &Path) -> Result<()> {
        let names = output(Command::new("find").arg(".").current_dir(&self.folder))?;
        let mut cpio = Command::new("cpio")
            .args(["--create", "--format=newc", "--dereference"])
            .args(["--owner=0:0", "--quiet", "--io-size=65536"])
            .current_dir(&self.folder)
            .stdin(Stdio::piped())
            .stdout(File::create(archive)?)
            .spawn()
            .context("starting cpio")?;
        let input = cpio.stdin.as_mut().context("cpio has no input")?;
        input.write_all(names.as_bytes())?;
        let status = cpio.wait()?;
        ensure!(status.success(), "cpio: {status}");
        Ok(())
    }

    /// The host's path for `to`, cleared, so that a write never goes through a link to a host file.
    fn vacate(&self, to: &str) -> Result<PathBuf> {
        let place = self.folder.join(to.trim_start_matches('/'));
        fs::create_dir_all(place.parent().unwrap_or(&self.folder))?;
        if place.is_symlink() {
            fs::remove_file(&place)?;
        }
        Ok(place)
    }
}
