//! A breakpoint that runs an eBPF program. aya's cannot raise a USDT probe's semaphore.

use std::ffi::CString;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use perf_event_open_sys::bindings::{PERF_FLAG_FD_CLOEXEC, perf_event_attr};
use perf_event_open_sys::perf_event_open;

use super::checked;

const BPF_LINK_CREATE: libc::c_int = 28;
const BPF_PERF_EVENT: u32 = 41;

/// `bpf_attr::link_create`.
#[repr(C)]
struct LinkCreate {
    program: i32,
    target: i32,
    attach_type: u32,
    flags: u32,
    cookie: u64,
}

/// A probe in one process. Dropping it restores the instruction.
#[derive(Debug)]
pub struct Uprobe(#[expect(dead_code, reason = "it holds the event")] OwnedFd);

impl Uprobe {
    /// Probes the instruction at `offset` of `file` in the process of a thread, until that ends.
    /// `semaphore` is the offset of a counter, or 0.
    pub fn attach(
        tid: u32,
        (file, offset, semaphore): (&File, u64, u32),
        program: BorrowedFd<'_>,
        cookie: u64,
    ) -> io::Result<Self> {
        let kind = std::fs::read_to_string("/sys/bus/event_source/devices/uprobe/type")
            .map_err(|_| io::Error::other("this kernel has no uprobes (CONFIG_UPROBE_EVENTS)"))?;
        let path = CString::new(format!("/proc/self/fd/{}", file.as_raw_fd()))?;
        let mut attr = perf_event_attr {
            type_: kind.trim().parse().map_err(io::Error::other)?,
            size: size_of::<perf_event_attr>() as u32,
            config: u64::from(semaphore) << 32,
            ..perf_event_attr::default()
        };
        (attr.config1, attr.config2) = (path.as_ptr().expose_provenance() as u64, offset);
        let flags = PERF_FLAG_FD_CLOEXEC.into();
        // SAFETY: the path that `attr` points to outlives the call, and the event is not inherited.
        let event = checked(unsafe { perf_event_open(&mut attr, tid as i32, -1, -1, flags) })?;
        // SAFETY: the descriptor is new, so nothing else owns it.
        let event = unsafe { OwnedFd::from_raw_fd(event) };
        let link = LinkCreate {
            program: program.as_raw_fd(),
            target: event.as_raw_fd(),
            attach_type: BPF_PERF_EVENT,
            flags: 0,
            cookie,
        };
        let size = size_of::<LinkCreate>();
        // SAFETY: the kernel reads `size` bytes, which hold no pointer.
        let link = unsafe { libc::syscall(libc::SYS_bpf, BPF_LINK_CREATE, &raw const link, size) };
        // SAFETY: as for the event.
        Ok(Self(unsafe { OwnedFd::from_raw_fd(checked(link as i32)?) }))
    }
}
