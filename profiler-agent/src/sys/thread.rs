//! What the kernel knows of another thread, and `/proc` does not show.

use std::io;

/// The address of the thread's list of robust futexes, or 0 if it has registered none.
pub fn robust_list(tid: u32) -> io::Result<u64> {
    let (mut head, mut len) = (0usize, 0usize);
    let tid = libc::c_long::from(tid);
    // SAFETY: the kernel writes one word through each pointer.
    let result =
        unsafe { libc::syscall(libc::SYS_get_robust_list, tid, &raw mut head, &raw mut len) };
    super::checked(result as libc::c_int).map(|_| head as u64)
}
