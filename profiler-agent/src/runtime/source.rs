//! Reads a source file that a profiled process names.

use std::ffi::OsStr;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, SystemTime};

use crate::image::{Image, Images};
use crate::process::{Account, Process, wall_time};
use crate::record::Sample;

const MAX_BYTES: u64 = 1 << 20;
/// A process may have begun this much later than it seems.
const CLOCK_TICK: Duration = Duration::from_millis(10);

/// The start of the file, if the process of `sample` could read that itself and it has not been
/// edited since the process began. `interpreter` is one of the process's files.
pub fn read(
    path: &[u8],
    (sample, process): (&Sample<'_>, &Process),
    interpreter: &Image,
    images: &mut Images,
) -> Option<Vec<u8>> {
    let path = Some(Path::new(OsStr::from_bytes(path))).filter(|path| path.is_absolute())?;
    let root = images.root_of(sample.task.tid);
    let file = root.as_ref().unwrap_or(interpreter.root()).open(path)?;
    let (metadata, account) = (file.metadata().ok()?, Account::read(sample.task.pid));
    let is_owner = account.is_some_and(|account| [0, metadata.uid()].contains(&account.uid));
    let began = seen_to_begin(sample, process).or(account.map(|account| account.started))?;
    if metadata.modified().ok()? > began + CLOCK_TICK || !is_owner && metadata.mode() & 0o004 == 0 {
        return None;
    }
    // The kernel's own files, which reading may drain, have no length.
    let len = metadata.len().min(MAX_BYTES);
    let mut bytes = Vec::with_capacity(len as usize);
    file.take(len).read_to_end(&mut bytes).ok()?;
    Some(bytes)
}

/// Unlike `/proc`, the records also tell of an exec.
fn seen_to_begin(sample: &Sample<'_>, process: &Process) -> Option<SystemTime> {
    let age = Duration::from_nanos(sample.time.checked_sub(process.started)?);
    wall_time(sample)?
        .checked_sub(age)
        .filter(|_| process.started != 0)
}
