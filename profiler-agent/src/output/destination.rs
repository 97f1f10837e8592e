//! Standard output, or a file that is replaced only by a whole result.

use std::fs::{self, File, Permissions};
use std::io::{self, BufWriter, IsTerminal, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use tempfile::TempPath;

/// Where a result goes. It is opened before the work starts, so that a bad path costs no capture.
pub struct Destination {
    out: BufWriter<File>,
    /// The file being written, and the name that it gets when it is whole.
    rename: Option<(TempPath, PathBuf)>,
}

impl Destination {
    /// Opens `path`, or standard output. A file that `is_private` can be read only by its owner.
    pub fn open(path: Option<&Path>, is_private: bool) -> Result<Self> {
        let (file, rename) = match path {
            None => (io::stdout().as_fd().try_clone_to_owned()?.into(), None),
            Some(path) => Self::create(path, is_private)
                .with_context(|| format!("cannot write {}", path.display()))?,
        };
        Ok(Self {
            out: BufWriter::with_capacity(128 << 10, file),
            rename,
        })
    }

    /// Whether a person reads it as it is written.
    pub fn is_terminal(&self) -> bool {
        self.out.get_ref().is_terminal()
    }

    /// The stream to write to.
    pub fn writer(&mut self) -> &mut impl Write {
        &mut self.out
    }

    /// Makes the result visible.
    pub fn commit(mut self) -> Result<()> {
        self.out.flush()?;
        self.rename
            .map_or(Ok(()), |(temporary, path)| Ok(temporary.persist(path)?))
    }

    fn create(path: &Path, is_private: bool) -> Result<(File, Option<(TempPath, PathBuf)>)> {
        let existing = fs::metadata(path).ok();
        if existing.as_ref().is_some_and(|file| !file.is_file())
            || path.starts_with("/dev") && path.is_symlink()
        {
            return Ok((File::options().append(true).open(path)?, None));
        }
        let path = if existing.is_some() {
            path.canonicalize()?
        } else {
            std::path::absolute(path)?
        };
        let folder = path.parent().context("it is not a file")?;
        let temporary = tempfile::Builder::new()
            .prefix(".profiler-agent-")
            .permissions(Permissions::from_mode(if is_private {
                0o600
            } else {
                0o666
            }))
            .tempfile_in(folder);
        // The message would name the temporary file, which the user never asked for.
        let (file, temporary) = temporary
            .map_err(|error| anyhow!(error.kind()).context(folder.display().to_string()))?
            .into_parts();
        if let Some(existing) = existing {
            // Only root can give a file away, and only under sudo does it need to.
            let _ = std::os::unix::fs::fchown(&file, Some(existing.uid()), Some(existing.gid()));
            if !is_private {
                file.set_permissions(existing.permissions())?;
            }
        }
        Ok((file, Some((temporary, path))))
    }
}
