//! The state directory, which only its owner can enter: a lock, a token, a socket and stored profiles.

mod client;
mod token;
mod trust;

use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::io::{self, ErrorKind, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rustix::fs::Mode;

pub use client::{Client, Response};
pub use token::Token;
pub use trust::read_secret;

/// Where the state is without `--state-dir`.
pub const DEFAULT_PATH: &str = "/var/lib/profiler-agent";

const LOCK: &str = "lock";
const SOCKET: &str = "agent.sock";
const TOKEN: &str = "token";
const OWN_NAMES: [&str; 5] = [LOCK, SOCKET, TOKEN, "history", "captures"];

/// A state directory that this process holds against other agents.
pub struct StateDir {
    path: PathBuf,
    folder: File,
    _lock: File,
}

impl StateDir {
    /// Makes the directory if need be, checks that no other user can reach into it, and locks it.
    pub fn open(path: &Path) -> Result<Self> {
        Self::claim(path).with_context(|| format!("cannot use --state-dir {}", path.display()))
    }

    /// Its path, which has no symbolic link.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The token that is kept here. The first call makes it.
    pub fn token(&self) -> Result<Token> {
        let path = self.path.join(TOKEN);
        if !path.exists() {
            Token::create(&path).with_context(|| format!("cannot write {}", path.display()))?;
        }
        Token::read(&path)
    }

    /// Opens the socket that [`Client`] connects to.
    pub fn listen(&self) -> Result<UnixListener> {
        let socket = socket_in(&self.folder);
        // An agent that was killed leaves one.
        let _ = fs::remove_file(&socket);
        UnixListener::bind(&socket)
            .and_then(|listener| listener.set_nonblocking(true).map(|()| listener))
            .with_context(|| format!("cannot listen on {}", self.path.join(SOCKET).display()))
    }

    fn claim(path: &Path) -> Result<Self> {
        let path = std::path::absolute(path)?;
        trust::check_way_to(&path)?;
        let parents = path.parent().unwrap_or(&path);
        DirBuilder::new()
            .recursive(true)
            .mode(0o755)
            .create(parents)?;
        match DirBuilder::new().mode(0o700).create(&path) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error.into()),
            // Another user may have been quicker.
            _ => trust::check_way_to(&path)?,
        }
        let path = path.canonicalize()?;
        ensure!(path.is_dir(), "it is not a directory");
        let folder = File::open(&path)?;
        make_private(&folder, &path)?;
        Ok(Self {
            _lock: lock(&path.join(LOCK))?,
            path,
            folder,
        })
    }
}

impl Drop for StateDir {
    fn drop(&mut self) {
        let _ = fs::remove_file(socket_in(&self.folder));
    }
}

/// A socket's address holds 107 bytes, and the directory's path may be longer.
fn socket_in(folder: &impl AsRawFd) -> String {
    format!("/proc/self/fd/{}/{SOCKET}", folder.as_raw_fd())
}

/// Package managers and container runtimes make directories that all can enter. Those are closed, but
/// not one such as `/var/lib`, which others need.
fn make_private(folder: &File, path: &Path) -> Result<()> {
    let (metadata, user) = (folder.metadata()?, rustix::process::geteuid().as_raw());
    ensure!(
        metadata.uid() == user,
        "it belongs to user {}, and the agent runs as user {user}",
        metadata.uid()
    );
    let mode = Mode::from_raw_mode(metadata.mode());
    if !mode.intersects(Mode::RWXG | Mode::RWXO) {
        return Ok(());
    }
    let is_unused = || -> io::Result<bool> {
        // What is there cannot be trusted if others could have put it there.
        let is_guarded = !mode.intersects(Mode::WGRP | Mode::WOTH);
        fs::read_dir(path)?.try_fold(true, |so_far, entry| {
            let name = entry?.file_name();
            let is_ours = is_guarded && OWN_NAMES.iter().any(|&own| name == own);
            Ok(so_far && (is_ours || name == "lost+found"))
        })
    };
    if !mode.contains(Mode::SVTX) && is_unused()? {
        folder.set_permissions(Permissions::from_mode(0o700))?;
        // Another user may have put something there meanwhile.
        if is_unused()? {
            return Ok(());
        }
        folder.set_permissions(metadata.permissions())?;
    }
    bail!("other users can enter it, and it is in use; name a new directory, or chmod 700 this one")
}

fn lock(path: &Path) -> Result<File> {
    let mut file = File::options()
        .append(true)
        .create(true)
        .mode(0o600)
        .open(path)?;
    match file.try_lock() {
        Ok(()) => {}
        Err(TryLockError::WouldBlock) => bail!(
            "another agent (pid {}) is running there; stop it, or name another directory",
            fs::read_to_string(path)?.trim()
        ),
        Err(TryLockError::Error(error)) => return Err(error.into()),
    }
    // The ID only serves that message, so a full disk does not matter.
    let _ = file
        .set_len(0)
        .and_then(|()| writeln!(file, "{}", std::process::id()));
    Ok(file)
}
