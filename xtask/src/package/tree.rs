//! The files of a package, in a folder that stands for `/`.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use super::{CONFIG, NAME};
use crate::process::{output, run, workspace};

const DOCS: &str = "usr/share/doc/profiler-agent";
const COMPLETIONS: [(&str, &str); 3] = [
    ("bash", "bash-completion/completions/profiler-agent"),
    ("zsh", "zsh/vendor-completions/_profiler-agent"),
    ("fish", "fish/vendor_completions.d/profiler-agent.fish"),
];

pub struct Tree(pub PathBuf);

impl Tree {
    /// `native` is an agent that runs on this machine.
    pub fn fill(&self, binary: &Path, native: &Path, notices: &str) -> Result<()> {
        self.program(&format!("usr/bin/{NAME}"), binary)?;
        self.copy(CONFIG, "deploy/config.toml")?;
        let unit = format!("{NAME}.service");
        self.copy(
            &format!("usr/lib/systemd/system/{unit}"),
            &format!("deploy/{unit}"),
        )?;
        let mut documents = [
            "README.md",
            "CHANGELOG.md",
            "LICENSE-APACHE",
            "LICENSE-MIT",
            "deploy/alerts.yml",
            "deploy/grafana-dashboard.json",
        ]
        .map(String::from)
        .to_vec();
        for page in fs::read_dir(workspace().join("docs"))? {
            let page = page?;
            if page.file_type()?.is_file() {
                documents.push(format!("docs/{}", page.file_name().display()));
            }
        }
        for name in documents {
            self.copy(&format!("{DOCS}/{name}"), &name)?;
        }
        self.write(&format!("{DOCS}/copyright"), notices)?;

        for (shell, place) in COMPLETIONS {
            let script = output(Command::new(native).args(["completions", shell]))?;
            self.write(&format!("usr/share/{place}"), script)?;
        }
        let pages = self.0.join("usr/share/man/man1");
        fs::create_dir_all(&pages)?;
        run(Command::new(native).arg("manual").arg(&pages))?;
        run(Command::new("gzip").arg("-9nr").arg(&pages))?;
        self.set_modes()
    }

    pub fn write(&self, to: &str, contents: impl AsRef<[u8]>) -> Result<()> {
        let place = self.0.join(to);
        fs::create_dir_all(place.parent().unwrap_or(&self.0))?;
        Ok(fs::write(place, contents)?)
    }

    pub fn program(&self, to: &str, from: &Path) -> Result<()> {
        self.copy(to, from)?;
        let mode = Permissions::from_mode(0o755);
        Ok(fs::set_permissions(self.0.join(to), mode)?)
    }

    /// Undoes the umask.
    pub fn set_modes(&self) -> Result<()> {
        run(Command::new("chmod")
            .args(["-R", "u=rwX,go=rX"])
            .arg(&self.0))
    }

    fn copy(&self, to: &str, from: &(impl AsRef<Path> + ?Sized)) -> Result<()> {
        let from = workspace().join(from);
        let contents = fs::read(&from).with_context(|| format!("reading {}", from.display()))?;
        self.write(to, contents)
    }
}
