//! Files by handle.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use super::checked;

/// `struct file_handle` with the payload that kernfs uses.
#[repr(C)]
struct KernfsHandle {
    bytes: u32,
    kind: i32,
    id: u64,
}

const FILEID_KERNFS: i32 = 0xfe;

/// Opens the folder of the cgroup that eBPF knows as `id`, through any folder of a cgroup2 `mount`.
pub fn open_cgroup(mount: BorrowedFd<'_>, id: u64) -> io::Result<OwnedFd> {
    let mut handle = KernfsHandle {
        bytes: 8,
        kind: FILEID_KERNFS,
        id,
    };
    let flags = libc::O_PATH | libc::O_CLOEXEC;
    // SAFETY: the handle has the kernel's layout and outlives the call.
    let fd = unsafe {
        libc::syscall(
            libc::SYS_open_by_handle_at,
            mount.as_raw_fd(),
            &raw mut handle,
            flags,
        )
    };
    // SAFETY: the descriptor is new, so nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(checked(fd as libc::c_int)?) })
}

/// What tells `file` from others that have had its inode, where the file system says.
pub fn inode_generation(file: BorrowedFd<'_>) -> io::Result<u32> {
    // The request's number is that of a `long`, and file systems write an `int`.
    let mut generation: libc::c_long = 0;
    // SAFETY: the kernel writes at most that variable.
    checked(unsafe {
        libc::ioctl(
            file.as_raw_fd(),
            libc::FS_IOC_GETVERSION,
            &raw mut generation,
        )
    })?;
    Ok(generation as u32)
}
