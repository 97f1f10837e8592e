//! What `/proc` says of a process, and its records do not.

use std::io::ErrorKind;
use std::sync::{Arc, Once};
use std::time::{Duration, SystemTime};

use rustix::time::{ClockId, clock_gettime};

use crate::record::{Sample, TaskId};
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

/// Who a running process is, as its own files would show.
#[derive(Clone, Copy, Debug)]
pub struct Account {
    /// Its ID in its own pid namespace.
    pub own_pid: u32,
    /// The user that owns the files that it creates.
    pub uid: u32,
    /// When it began, or up to a clock tick earlier.
    pub started: SystemTime,
}

impl Account {
    /// That of the process `pid`, unless it is gone.
    pub fn read(pid: u32) -> Option<Self> {
        let text = |name| {
            let bytes = std::fs::read(format!("/proc/{pid}/{name}")).ok()?;
            Some(String::from_utf8_lossy(&bytes).into_owned())
        };
        let (status, stat) = (text("status")?, text("stat")?);
        let last_of = |key| {
            let numbers = status.lines().find_map(|line| line.strip_prefix(key))?;
            numbers.split_whitespace().next_back()?.parse().ok()
        };
        // The name in parentheses may hold anything. The start is the twentieth field after it.
        let ticks = stat.rsplit_once(')')?.1.split_whitespace().nth(19)?;
        let millis = ticks.parse::<u64>().ok()? * 1000 / rustix::param::clock_ticks_per_second();
        Some(Self {
            own_pid: last_of("NStgid:").unwrap_or(pid),
            uid: last_of("Uid:")?,
            started: by_wall_clock(ClockId::Boottime, Duration::from_millis(millis))?,
        })
    }
}

/// When a live sample was taken, by the clock that files are stamped with.
pub fn wall_time(sample: &Sample<'_>) -> Option<SystemTime> {
    by_wall_clock(
        ClockId::Monotonic,
        Duration::from_nanos(sample.monotonic_ns?),
    )
}

/// If this thread is preempted between the two clocks, the result errs on the early side.
fn by_wall_clock(clock: ClockId, time: Duration) -> Option<SystemTime> {
    let now = SystemTime::now();
    let elapsed = Duration::try_from(clock_gettime(clock)).ok()?;
    now.checked_sub(elapsed.saturating_sub(time))
}
