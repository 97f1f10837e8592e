//! The agent's only `unsafe` code: system calls and shared memory that no library wraps, behind
//! owned handles.

#![allow(unsafe_code, reason = "this is the boundary to the kernel")]

mod handle;
mod hold;
mod loader;
mod perf_event;
mod ring;
mod shared;
mod thread;
mod uprobe;

pub use handle::{inode_generation, open_cgroup};
pub use hold::spawn_held;
pub use loader::ebpf_loader;
pub use perf_event::PerfEvent;
pub use ring::Ring;
pub use shared::SharedMemory;
pub use thread::robust_list;
pub use uprobe::Uprobe;

/// Turns the C convention, -1 and `errno`, into a `Result`.
fn checked(result: libc::c_int) -> std::io::Result<libc::c_int> {
    if result < 0 {
        Err(std::io::Error::last_os_error())
    } else {
        Ok(result)
    }
}
