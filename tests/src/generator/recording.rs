//! Makes logs, and keeps them on disk for as long as what they were made from is unchanged.
//!
//! A stored log is a line of JSON, then the path as little-endian `u32` block indexes.

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::x86::Code;
use super::{Log, Mapping, qemu};
use crate::rig;

/// Part of every key, so that a change to the recorder discards its recordings.
const SOURCES: [&str; 5] = [
    include_str!("a64.rs"),
    include_str!("log.rs"),
    include_str!("qemu.rs"),
    include_str!("recording.rs"),
    include_str!("x86.rs"),
];

impl Log {
    /// Runs `command` with no input and an almost empty environment, and logs it until it exits or
    /// to the end of the block that reaches `limit` instructions. It must be an x86 or a static A64 ELF program
    /// that stays one thread and takes signals only in system calls. A program that is not position-independent has
    /// its real addresses.
    ///
    /// The result is reused until the recorder, QEMU, a file named in `command` or a mapped file changes.
    pub fn record(command: &[&str], limit: Option<u64>) -> Result<Log> {
        let (program, arguments) = command.split_first().context("the command is empty")?;
        let (program, limit) = (find(program)?, limit.unwrap_or(u64::MAX));
        ensure!(limit > 0, "the instruction limit is 0");
        let inputs = [find(qemu::QEMU)?, program.clone()].into_iter();
        let inputs = inputs.chain(arguments.iter().map(PathBuf::from));
        let versions: Vec<_> = inputs.map(|path| version(&path)).collect();
        let key = Sha256::digest(json!([SOURCES, command, limit, versions]).to_string());
        let folder = rig::cache("instruction-logs")?;
        let stored = folder.join(format!("{key:x}"));
        if let Some(log) = load(&stored) {
            return Ok(log);
        }
        let log = qemu::record(&program, arguments, limit, true)
            .with_context(|| format!("logging `{}`", command.join(" ")))?;
        // Renamed into place, since tests record side by side.
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        store(&log, &mut file)?;
        file.persist(stored)?;
        Ok(log)
    }

    /// [`Self::record`] of a command that may fail. The log is not kept.
    pub fn record_to_any_end(command: &[&str]) -> Result<Log> {
        let (program, arguments) = command.split_first().context("the command is empty")?;
        qemu::record(&find(program)?, arguments, u64::MAX, false)
    }
}

/// Resolves a program's name as a shell would.
pub(super) fn find(program: &str) -> Result<PathBuf> {
    let folders = std::env::var_os("PATH").unwrap_or_default();
    let found = match program.contains('/') {
        true => Some(PathBuf::from(program)).filter(|path| path.is_file()),
        false => std::env::split_paths(&folders)
            .map(|folder| folder.join(program))
            .find(|path| path.is_file()),
    };
    found.with_context(|| format!("there is no program `{program}`"))
}

/// Changes whenever the file does: unlike the modification time, the change time cannot be set.
fn version(path: &Path) -> Value {
    use std::os::unix::fs::MetadataExt;
    let file = path.metadata().ok().filter(|file| file.is_file());
    json!(file.map(|file| (file.ino(), file.size(), file.ctime(), file.ctime_nsec())))
}

fn store(log: &Log, file: &mut impl Write) -> Result<()> {
    let mapping = |m: &Mapping| json!([m.path, m.start, m.length, m.offset, version(&m.path)]);
    let mappings: Vec<_> = log.mappings.iter().map(mapping).collect();
    let blocks: Vec<_> = log
        .blocks
        .iter()
        .map(|block| (block.start(), block.end))
        .collect();
    let mut bytes = format!("{}\n", json!([mappings, blocks, log.next])).into_bytes();
    bytes.extend(log.path.iter().flat_map(|index| index.to_le_bytes()));
    Ok(file.write_all(&bytes)?)
}

fn load(stored: &Path) -> Option<Log> {
    type Header = (Vec<(PathBuf, u64, u64, u64, Value)>, Vec<(u64, u64)>, u64);
    let bytes = std::fs::read(stored).ok()?;
    let (header, path) = bytes.split_at(memchr::memchr(b'\n', &bytes)? + 1);
    let (mappings, blocks, next): Header = serde_json::from_slice(header).ok()?;
    let mut code = Code::default();
    for (path, start, length, offset, recorded) in mappings {
        if version(&path) != recorded {
            return None;
        }
        code.map(Mapping {
            path,
            start,
            length,
            offset,
        })
        .ok()?;
    }
    let blocks = blocks
        .into_iter()
        .map(|(start, end)| Some(code.block(start..end).ok()?.0));
    Some(Log {
        blocks: blocks.collect::<Option<_>>()?,
        path: path
            .as_chunks()
            .0
            .iter()
            .copied()
            .map(u32::from_le_bytes)
            .collect(),
        bitness: code.bitness,
        mappings: code.mappings,
        next,
    })
}
