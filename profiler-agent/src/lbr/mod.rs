//! Last branch records: what their entries say, and call stacks made of them.
//!
//! `docs/lbr.md` has the rules and the reasons for them.

mod combine;
mod entry;
mod stitch;
mod threads;

use profiler_ebpf::unwind::{Arch, Kind};

pub use entry::{Branch, Prediction, taken_branches};

use crate::image::Images;
use crate::process::Process;
use crate::record::{Record, Sample};
use crate::unwind::{End, Unwinder, Unwound};
use stitch::{Call, Window};
use threads::Threads;

/// How a sample's call-stack entries relate to the thread's earlier ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stitch {
    /// They reach the root by themselves.
    NotNeeded,
    /// They were put on top of what earlier samples had shown.
    Made,
    /// They fit that in several ways, or the fit could be chance.
    Ambiguous,
    /// They do not fit it.
    NoMatch,
    /// The thread has had no sample since its start, an exec, a wipe or a loss.
    NoHistory,
}

impl Stitch {
    /// Every outcome with its label, in the order of their numbers.
    pub const ALL: [(Self, &str); 5] = [
        (Self::NotNeeded, "not_needed"),
        (Self::Made, "stitched"),
        (Self::Ambiguous, "ambiguous"),
        (Self::NoMatch, "no_match"),
        (Self::NoHistory, "no_history"),
    ];
}

/// What the files of a sampled process say about its addresses.
pub struct Code<'a, 'b> {
    /// The process.
    pub process: &'a Process,
    /// The thread through which its files are found.
    pub tid: u32,
    /// The files.
    pub images: &'b mut Images,
    /// Their unwind rules.
    pub unwinder: &'b mut Unwinder,
}

impl Code<'_, '_> {
    /// The address at which the function around `address` starts, or else `address` itself.
    fn function(&mut self, address: u64) -> u64 {
        let mapping = self.process.space.find(address);
        let start = mapping.and_then(|mapping| {
            let (image, offset) = (
                mapping.image(self.tid, self.images),
                mapping.offset_of(address),
            );
            Some(address.wrapping_sub(offset.wrapping_sub(image.function(offset).start?)))
        });
        start.unwrap_or(address)
    }

    /// Only Intel's processors have a call-stack mode.
    fn rule(&mut self, address: u64) -> Kind {
        let mapping = self.process.space.find(address);
        mapping.map_or(Kind::UNKNOWN, |mapping| {
            self.unwinder
                .rule(&Arch::X86_64, address, mapping, self.tid, self.images)
                .kind
        })
    }
}

/// Makes call stacks from the call-stack entries of one stream.
#[derive(Default)]
pub struct CallStacks {
    threads: Threads,
    /// The most entries that the hardware has been seen to hold.
    depth: usize,
    /// Whether the hardware has been seen to say where its newest entry is. Architectural LBR gives 0.
    has_index: bool,
}

impl CallStacks {
    /// Takes note of whatever ends a thread's history.
    pub fn observe(&mut self, record: &Record<'_>) {
        self.threads.observe(record);
    }

    /// Improves `user`, the unwound stack of `sample`, if the sample has a call stack.
    pub fn improve<'a>(
        &mut self,
        sample: &Sample<'_>,
        user: &mut Unwound<'a>,
        code: &mut Code<'a, '_>,
    ) -> Option<Stitch> {
        // A kernel thread has no user half, whatever is left in the hardware.
        if !entry::is_call_stack(sample) || code.process.space.is_empty() {
            return None;
        }
        let (window, is_whole) = self.window(sample, user, code)?;
        let history = self.threads.history(sample, code.process);
        let outcome = history.advance(&window, is_whole);
        combine::combine(user, sample.user_stack.end.is_some(), history, code);
        Some(outcome)
    }

    /// The sample's entries, and whether they reach the root. It gives `user` a leaf if it has none.
    fn window<'a>(
        &mut self,
        sample: &Sample<'_>,
        user: &mut Unwound<'a>,
        code: &mut Code<'a, '_>,
    ) -> Option<(Window, bool)> {
        let space = &code.process.space;
        // PEBS gives -1.
        let index = sample.branch_stack.hardware_index;
        let index = index.and_then(|index| usize::from(u8::try_from(index).ok()?).into());
        self.has_index |= index > Some(0);
        let seen = sample.branch_stack.entries.len();
        self.depth = self.depth.max(seen).max(index.map_or(0, |at| at + 1));

        let mut entries = entry::entries(sample).peekable();
        if user.frames.is_empty() {
            if sample.user_stack.end.is_some() {
                return None;
            }
            // perf records no user address for a sample in the kernel. The last callee stands in.
            user.end = End::Depth;
            let callee = entries.peek()?.to;
            user.frames.push((callee, space.find(callee)));
        }
        let (mut calls, mut is_whole) = (Vec::with_capacity(seen), false);
        // Entries from before an exec can lie under the root.
        for Branch { from, to, .. } in entries.take_while(|call| space.find(call.from).is_some()) {
            let caller = code.function(from);
            calls.push(Call { from, to, caller });
            is_whole = code.rule(from) == Kind::ROOT;
            if is_whole {
                break;
            }
        }
        calls.reverse();
        let leaf = user.frames[0].0;
        is_whole |= calls.is_empty() && code.rule(leaf) == Kind::ROOT;
        let window = Window {
            calls,
            leaf: code.function(leaf),
            index: index.filter(|_| self.has_index),
            // Every depth that has an index is a power of two. Too small a guess only admits more fits.
            capacity: self.depth.next_power_of_two(),
        };
        Some((window, is_whole))
    }
}
