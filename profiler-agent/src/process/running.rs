//! What `/proc` says of a process that was running before its records began.

use std::io::ErrorKind;
use std::sync::{Arc, Once};

use crate::record::TaskId;
use crate::text::printable;

pub struct Running {
    pub name: Arc<str>,
    /// The content of its maps file.
    pub maps: Vec<u8>,
}

impl Running {
    /// Returns `None` unless the thread is still there and still called `comm`. An exec renames it
    /// before it maps the new program, so that program is never taken for the one that was sampled.
    pub fn read(task: TaskId, comm: &[u8]) -> Option<Self> {
        let name = |id: u32| {
            let mut name = std::fs::read(format!("/proc/{id}/comm")).ok()?;
            name.pop().map(|_newline| name)
        };
        // By thread, because the files of a main thread that has exited are empty.
        let maps = match std::fs::read(format!("/proc/{}/maps", task.tid)) {
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                static ONCE: Once = Once::new();
                ONCE.call_once(|| {
                    log::warn!("some functions stay unnamed: reading the mappings of other users' processes needs CAP_SYS_PTRACE");
                });
                Vec::new()
            }
            maps => maps.ok().filter(|maps| !maps.is_empty())?,
        };
        let process_name = printable(&name(task.pid)?);
        (name(task.tid)? == comm).then_some(Self {
            name: process_name,
            maps,
        })
    }
}
