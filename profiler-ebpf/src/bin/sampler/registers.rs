//! The registers with which the current thread left user space.

use core::ffi::c_void;

use aya_ebpf::helpers::{
    bpf_get_current_task, bpf_get_current_task_btf, bpf_probe_read_kernel, bpf_task_pt_regs,
};
use profiler_ebpf::unwind::{Arch, REGISTERS};

use crate::maps::settings;

cfg_select! {
    bpf_target_arch = "x86_64" => {
        pub const ARCH: Arch = Arch::X86_64;
        pub const PT_REGS_WORDS: usize = 21;
        /// `r14`.
        pub const GOROUTINE: u8 = 1;
        /// `orig_ax`.
        const SYSCALL: u8 = 15;
        /// The word with the code segment.
        const MODE: u8 = 17;

        /// By `__USER32_CS`.
        fn is_32_bit_mode(mode: u64) -> bool {
            mode as u16 == 0x23
        }
    }
    bpf_target_arch = "aarch64" => {
        pub const ARCH: Arch = Arch::AARCH64;
        pub const PT_REGS_WORDS: usize = 34;
        /// `x28`.
        pub const GOROUTINE: u8 = 28;
        /// `syscallno`.
        const SYSCALL: u8 = 35;
        /// `pstate`.
        const MODE: u8 = 33;

        /// By `PSR_MODE32_BIT`.
        fn is_32_bit_mode(mode: u64) -> bool {
            mode & 0x10 != 0
        }
    }
}

/// arm64's `x30`.
pub const LINK: u8 = 30;

#[inline(always)]
pub fn is_32_bit(registers: &[u64; REGISTERS]) -> bool {
    is_32_bit_mode(registers[MODE as usize])
}

/// A member of a kernel structure, whose offset the agent has from BTF.
#[inline(always)]
pub fn member<T: Default>(object: u64, offset: u32) -> T {
    let address = object.wrapping_add(offset.into());
    // SAFETY: the helper checks the address.
    unsafe { bpf_probe_read_kernel(address as *const T) }.unwrap_or_default()
}

/// The kernel steps through a copy of a probed instruction. This is where `pc` would be without that.
#[inline(always)]
pub fn in_place(pc: u64) -> u64 {
    let Some([state, copy, original, _]) = settings().map(|settings| settings.stepping) else {
        return pc;
    };
    if state == 0 {
        return pc;
    }
    // SAFETY: the helper has no preconditions.
    let state = member(unsafe { bpf_get_current_task() }, state);
    match pc.wrapping_sub(member(state, copy)) {
        stepped @ ..16 => member::<u64>(state, original).wrapping_add(stepped),
        _ => pc,
    }
}

/// The address of the current thread's `struct pt_regs`.
#[derive(Clone, Copy)]
pub struct Registers(pub *const c_void);

impl Registers {
    #[inline(always)]
    pub fn current() -> Self {
        // SAFETY: the helpers have no preconditions.
        let registers = unsafe { bpf_task_pt_regs(bpf_get_current_task_btf()) };
        Self(registers as *const c_void)
    }

    #[inline(always)]
    pub fn get(self, word: u8) -> u64 {
        let word = self.0.cast::<u64>().wrapping_add(word.into());
        // SAFETY: the helper checks the address.
        unsafe { bpf_probe_read_kernel(word) }.unwrap_or(0)
    }

    /// The number of the system call that the thread is in, or a negative one. Those of 32-bit
    /// programs are numbered otherwise, and count as none.
    #[inline(always)]
    pub fn syscall(self) -> i32 {
        if self.get(ARCH.sp) == 0 || is_32_bit_mode(self.get(MODE)) {
            -1
        } else {
            self.get(SYSCALL) as i32
        }
    }
}
