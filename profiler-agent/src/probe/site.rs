//! A place to probe, and what a hit there means.

use anyhow::{Result, ensure};

/// The most sites that a rule may have in one file.
pub const MAX_SITES: usize = 256;

/// An instruction at which a breakpoint is safe.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Site {
    /// Its file offset.
    pub offset: u64,
    /// What has happened when a thread gets there.
    pub role: Role,
    /// What a start and its end have in common.
    pub key: Key,
    /// The file offset of the counter that enables a USDT probe.
    pub semaphore: Option<u64>,
}

/// What has happened when a thread gets to a site.
///
/// A call ends only where the stack pointer and the return address match those at its entry. Other
/// calls pass these sites too: those of a function that it tail-calls, for one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Role {
    /// A call starts. The return address is on top of the stack, or in `x30`.
    Entry,
    /// A call ends. The stack pointer is the entry's.
    Return,
    /// A call goes on in code that is only known at run time. The stack pointer and the return
    /// address are the entry's, so it ends at [`super::after_call`] of that address.
    TailCall,
    /// A call has just ended. The stack pointer is the entry's, plus 8 on x86-64.
    AfterCall,
    /// A jump may lead back to an entry. If the next [`Role::Entry`] has this stack pointer, which is
    /// the entry's, it is still the same call.
    Reentry,
    /// The second point of a pair.
    End,
    /// The first point of a pair.
    Begin,
}

/// What a start and its end have in common.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Key {
    /// The thread.
    Thread,
    /// The goroutine, whose address is in `r14` or `x28`. Its stack can move during a call, so what
    /// matches is the stack pointer's distance from `g.stack.hi`, the goroutine's second word.
    Goroutine,
    /// A value, such as the ID of a request.
    Argument(Operand),
}

/// Where a value is: `base + displacement`, or in memory at that address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Operand {
    /// A word of the kernel's `struct pt_regs`. Without one, the value is a constant.
    pub base: Option<u8>,
    /// What is added to it.
    pub displacement: i32,
    /// Whether the sum is the value's address.
    pub is_indirect: bool,
    /// How many of its low bytes count: 1, 2, 4 or 8.
    pub bytes: u8,
}

/// What a file has for a rule.
#[derive(Clone, Debug, Default)]
pub struct Found {
    /// Sorted by offset. One offset may have two roles, which then apply in this order. The two
    /// points of a pair may be in different files.
    pub sites: Vec<Site>,
    /// The names that are closest to one that is not there, the closest first.
    pub near: Vec<String>,
    /// Where the [`Role::TailCall`] sites lead, in words.
    pub tail_calls: Vec<String>,
}

impl Found {
    /// Puts it in order, unless it has too many sites.
    pub(super) fn finish(mut self) -> Result<Self> {
        self.sites.sort_unstable();
        self.sites.dedup();
        self.tail_calls.sort_unstable();
        self.tail_calls.dedup();
        ensure!(
            self.sites.len() <= MAX_SITES,
            "it would take {} probes, and the limit is {MAX_SITES}",
            self.sites.len()
        );
        Ok(self)
    }
}
