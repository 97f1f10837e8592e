//! `perf_event_open` and its ioctls.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use perf_event_open_sys::bindings::{PERF_FLAG_FD_CLOEXEC, perf_event_attr};
use perf_event_open_sys::{ioctls, perf_event_open};

use super::checked;

/// An event that covers one CPU or one thread. Dropping it and its mappings removes it.
#[derive(Debug)]
pub struct PerfEvent(OwnedFd);

impl PerfEvent {
    /// Opens the event on `cpu`, in the group of `leader` if there is one.
    pub fn open(attr: perf_event_attr, cpu: u32, leader: Option<&Self>) -> io::Result<Self> {
        Self::open_on(attr, -1, cpu as i32, leader)
    }

    /// Opens the event on the calling thread, wherever it runs.
    pub fn open_on_this_thread(attr: perf_event_attr) -> io::Result<Self> {
        Self::open_on(attr, 0, -1, None)
    }

    fn open_on(
        mut attr: perf_event_attr,
        tid: i32,
        cpu: i32,
        leader: Option<&Self>,
    ) -> io::Result<Self> {
        attr.size = size_of::<perf_event_attr>() as u32;
        let group = leader.map_or(-1, Self::raw);
        // SAFETY: `attr.size` is the size of `attr`, and none of our events holds a pointer in it.
        let fd =
            unsafe { perf_event_open(&mut attr, tid, cpu, group, PERF_FLAG_FD_CLOEXEC.into()) };
        // SAFETY: the descriptor is new, so nothing else owns it.
        Ok(Self(unsafe { OwnedFd::from_raw_fd(checked(fd)?) }))
    }

    /// Starts the event, and with it the members of its group.
    pub fn enable(&self) -> io::Result<()> {
        // SAFETY: the argument is a plain number.
        checked(unsafe { ioctls::ENABLE(self.raw(), 0) }).map(drop)
    }

    /// Stops the event.
    pub fn disable(&self) -> io::Result<()> {
        // SAFETY: the argument is a plain number.
        checked(unsafe { ioctls::DISABLE(self.raw(), 0) }).map(drop)
    }

    /// The value of `PERF_SAMPLE_IDENTIFIER` in this event's records.
    pub fn id(&self) -> io::Result<u64> {
        let mut id = 0;
        // SAFETY: the kernel writes one `u64`.
        checked(unsafe { ioctls::ID(self.raw(), &mut id) })?;
        Ok(id)
    }

    /// Sends this event's records to the ring of `owner`.
    pub fn set_output(&self, owner: &Self) -> io::Result<()> {
        // SAFETY: the argument is a descriptor, which the kernel checks.
        checked(unsafe { ioctls::SET_OUTPUT(self.raw(), owner.raw()) }).map(drop)
    }

    /// Runs `program` at each overflow.
    pub fn set_bpf(&self, program: BorrowedFd<'_>) -> io::Result<()> {
        // SAFETY: the argument is a descriptor, which the kernel checks.
        checked(unsafe { ioctls::SET_BPF(self.raw(), program.as_raw_fd() as u32) }).map(drop)
    }

    /// How much the event has counted. Its `read_format` must be 0.
    pub fn count(&self) -> io::Result<u64> {
        let mut count = [0; 8];
        rustix::io::read(self, &mut count)?;
        Ok(u64::from_ne_bytes(count))
    }

    fn raw(&self) -> libc::c_int {
        self.0.as_raw_fd()
    }
}

impl AsFd for PerfEvent {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
