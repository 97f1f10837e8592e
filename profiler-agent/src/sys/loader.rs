//! aya's loader, without its reading of the kernel's BTF.

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, sock_filter, sock_fprog};

/// A new loader parses all of the kernel's BTF, unless it cannot open it. Our objects need none, and
/// it would be a quarter of the start-up time and half of the memory.
pub fn ebpf_loader<'a>() -> aya::EbpfLoader<'a> {
    without_files(aya::EbpfLoader::new)
}

/// Calls `work` on a thread that finds no file. On a kernel without seccomp, it finds them.
fn without_files<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    let rule = |code: u32, k: u32, jf: u8| sock_filter {
        code: code as u16,
        jt: 0,
        jf,
        k,
    };
    let fileless = || {
        let mut rules = [
            rule(BPF_LD | BPF_W | BPF_ABS, 0, 0),
            rule(BPF_JMP | BPF_JEQ | BPF_K, libc::SYS_openat as u32, 1),
            rule(
                BPF_RET | BPF_K,
                libc::SECCOMP_RET_ERRNO | libc::ENOENT as u32,
                0,
            ),
            rule(BPF_RET | BPF_K, libc::SECCOMP_RET_ALLOW, 0),
        ];
        let program = sock_fprog {
            len: rules.len() as u16,
            filter: rules.as_mut_ptr(),
        };
        let _ = rustix::thread::set_no_new_privs(true);
        // SAFETY: the kernel copies the program. It and the flag above apply to this thread alone.
        unsafe {
            libc::prctl(
                libc::PR_SET_SECCOMP,
                libc::SECCOMP_MODE_FILTER,
                &raw const program,
            )
        };
        work()
    };
    std::thread::scope(|scope| scope.spawn(fileless).join())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_the_work_finds_no_file() {
        let open = || std::fs::File::open("/dev/null").is_ok();
        assert_eq!((super::without_files(open), open()), (false, true));
    }
}
