//! What unwinding needs to know of an architecture.

/// Registers are numbered by their word in the kernel's `struct pt_regs`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Arch {
    /// The program counter.
    pub pc: u8,
    /// The stack pointer.
    pub sp: u8,
    /// The frame pointer.
    pub fp: u8,
    /// The one other callee-saved register that is followed through frames. glibc's lazy binding
    /// finds its frame through `rbx`.
    pub extra: u8,
    /// Whether a call pushes its return address, so that a frame record is at the top of its frame.
    pub call_pushes: bool,
    /// Where a signal frame keeps the interrupted registers, as offsets from the stack pointer of
    /// its return trampoline. The first is the program counter.
    pub signal_frame: [(u8, u16); 5],
}

impl Arch {
    /// x86-64. A signal frame is a `struct ucontext`.
    pub const X86_64: Self = Self {
        pc: 16,
        sp: 19,
        fp: 4,
        extra: 5,
        call_pushes: true,
        signal_frame: [(16, 168), (19, 160), (4, 120), (5, 128), (14, 104)],
    };

    /// arm64. A signal frame is a `struct rt_sigframe`, whose `x0` is at 312.
    pub const AARCH64: Self = Self {
        pc: 32,
        sp: 31,
        fp: 29,
        extra: 19,
        call_pushes: false,
        signal_frame: [(32, 568), (31, 560), (29, 544), (19, 464), (30, 552)],
    };
}
