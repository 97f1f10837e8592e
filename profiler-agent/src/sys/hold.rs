//! Starts a command that waits before its exec.

use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};

/// Starts `command`, whose exec comes after `prepare` has been called with its process ID.
pub fn spawn_held(command: &mut Command, prepare: impl FnOnce(u32) + Send) -> io::Result<Child> {
    let (mut ours, theirs) = UnixStream::pair()?;
    let (parent_end, child_end) = (ours.as_raw_fd(), theirs.as_raw_fd());
    let wait = move || {
        let mut pid = std::process::id().to_ne_bytes();
        // SAFETY: the descriptors are the child's own copies, and `pid` has these sizes.
        unsafe {
            libc::close(parent_end);
            libc::write(child_end, pid.as_ptr().cast(), 4);
            libc::read(child_end, pid.as_mut_ptr().cast(), 1);
        }
        Ok(())
    };
    // SAFETY: `wait` makes only system calls that are safe after a fork.
    unsafe { command.pre_exec(wait) };
    std::thread::scope(|scope| {
        scope.spawn(move || {
            let mut pid = [0; 4];
            if ours.read_exact(&mut pid).is_ok() {
                prepare(u32::from_ne_bytes(pid));
                let _ = ours.write(&[0]);
            }
        });
        let child = command.spawn();
        drop(theirs);
        child
    })
}
