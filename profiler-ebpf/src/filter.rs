//! Which samples are kept.

use bytemuck::{Pod, Zeroable};

use crate::cpu::Word;
use crate::lineage::Lineage;
use crate::verdict::Verdict;

/// The most repeats of one scope flag other than `--pid`, and the most pid namespaces.
pub const MAX_ALTERNATIVES: usize = 16;

/// A task's name: up to 15 bytes, then zeros.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Comm(pub [u64; 2]);

/// A pid namespace, as `bpf_get_ns_current_pid_tgid` names it.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct PidNamespace {
    /// The device of its `nsfs` file, in the kernel's encoding.
    pub device: u64,
    /// The inode of that file.
    pub inode: u64,
}

/// The scope. A count of zero leaves that property free.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Filter {
    /// Not zero if only tasks with [`Lineage::DESCENDANT`] are kept.
    pub by_pid: u32,
    /// The used slots of the cgroup array.
    pub cgroup_count: u32,
    /// The used part of `comms`.
    pub comm_count: u32,
    /// The used part of `uids`.
    pub uid_count: u32,
    /// The used part of `namespaces`. It is zero where the agent sees global IDs.
    pub namespace_count: u32,
    /// Not zero if the sampling event is to write its own record after each annotation, as it must
    /// for a branch stack.
    pub passes_samples: u32,
    /// Not zero if only cgroups with [`Verdict::Keep`] are kept.
    pub by_label: u64,
    /// Real user IDs.
    pub uids: [u32; MAX_ALTERNATIVES],
    /// Names of threads or processes.
    pub comms: [Comm; MAX_ALTERNATIVES],
    /// The namespaces that [seeds](crate::lineage::Seed) refer to.
    pub namespaces: [PidNamespace; MAX_ALTERNATIVES],
}

/// The interrupted task. The filter asks only for what the scope needs.
pub trait Task {
    /// Whether this is the idle task.
    fn is_idle(&self) -> bool;
    /// What it inherited.
    fn lineage(&self) -> Lineage;
    /// Whether it is in the cgroup of `slot` or below it.
    fn is_under_cgroup(&self, slot: usize) -> bool;
    /// The thread's name.
    fn comm(&self) -> Comm;
    /// Its real user ID.
    fn uid(&self) -> u32;
    /// What the labels of its cgroup decide. If the agent has yet to say, this asks it.
    fn verdict(&self) -> Verdict;
}

impl Filter {
    /// Returns the counter of the first reason to reject `task`.
    #[inline(always)]
    pub fn rejection(&self, task: &impl Task) -> Option<Word> {
        if task.is_idle() {
            return Some(Word::Idle);
        }
        if self.by_pid != 0 && !task.lineage().has(Lineage::DESCENDANT) {
            return Some(Word::OtherPid);
        }
        if self.uid_count != 0 {
            let uid = task.uid();
            if !any(self.uid_count, |slot| self.uids[slot] == uid) {
                return Some(Word::OtherUid);
            }
        }
        if self.cgroup_count != 0 && !any(self.cgroup_count, |slot| task.is_under_cgroup(slot)) {
            return Some(Word::OtherCgroup);
        }
        if self.comm_count != 0 && !self.names(task.comm()) && !task.lineage().has(Lineage::NAMED) {
            return Some(Word::OtherComm);
        }
        // Last, so that the agent is asked for no cgroup outside the rest of the scope.
        if self.by_label == 0 {
            return None;
        }
        match task.verdict() {
            Verdict::Keep => None,
            Verdict::OtherLabel => Some(Word::OtherLabel),
            Verdict::Excluded => Some(Word::Excluded),
            Verdict::Unidentified => Some(Word::Unidentified),
        }
    }

    /// Whether `comm` is one of the scope's names.
    #[inline(always)]
    pub fn names(&self, Comm([low, high]): Comm) -> bool {
        any(self.comm_count, |slot| {
            self.comms[slot].0[0] == low && self.comms[slot].0[1] == high
        })
    }
}

/// The first `count` slots, for a loop whose bound the verifier can see.
#[inline(always)]
pub fn slots(count: u32) -> impl Iterator<Item = usize> {
    // If LLVM sees that `count` is fixed, it ends the loop on equality with it, and the verifier
    // of Linux 6.1 follows that for ever.
    (0..MAX_ALTERNATIVES).take_while(move |&slot| slot < core::hint::black_box(count) as usize)
}

#[inline(always)]
fn any(count: u32, matches: impl FnMut(usize) -> bool) -> bool {
    slots(count).any(matches)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Clone, Copy)]
    struct Fake {
        idle: bool,
        lineage: Lineage,
        cgroup: usize,
        comm: u64,
        uid: u32,
        verdict: Verdict,
    }

    impl Task for Fake {
        fn is_idle(&self) -> bool {
            self.idle
        }
        fn lineage(&self) -> Lineage {
            self.lineage
        }
        fn is_under_cgroup(&self, slot: usize) -> bool {
            slot == self.cgroup
        }
        fn comm(&self) -> Comm {
            Comm([self.comm, 0])
        }
        fn uid(&self) -> u32 {
            self.uid
        }
        fn verdict(&self) -> Verdict {
            self.verdict
        }
    }

    const TASK: Fake = Fake {
        idle: false,
        lineage: Lineage::DESCENDANT,
        cgroup: 1,
        comm: 8,
        uid: 1000,
        verdict: Verdict::Unidentified,
    };

    #[test]
    fn no_scope_keeps_all_but_idle() {
        let filter = Filter::zeroed();
        assert_eq!(
            filter.rejection(&Fake {
                lineage: Lineage::NONE,
                ..TASK
            }),
            None
        );
        assert_eq!(
            filter.rejection(&Fake { idle: true, ..TASK }),
            Some(Word::Idle)
        );
    }

    #[test]
    fn under_labels_only_a_verdict_lets_a_task_in() {
        let filter = Filter {
            by_label: 1,
            ..Filter::zeroed()
        };
        for (verdict, expected) in [
            (Verdict::Keep, None),
            (Verdict::OtherLabel, Some(Word::OtherLabel)),
            (Verdict::Excluded, Some(Word::Excluded)),
            (Verdict::Unidentified, Some(Word::Unidentified)),
        ] {
            assert_eq!(filter.rejection(&Fake { verdict, ..TASK }), expected);
        }
    }

    #[test]
    fn repeats_are_alternatives_and_different_flags_must_all_match() {
        let mut filter = Filter {
            by_pid: 1,
            cgroup_count: 2,
            comm_count: 2,
            uid_count: 2,
            ..Filter::zeroed()
        };
        filter.uids[..2].copy_from_slice(&[33, 1000]);
        filter.comms[..2].copy_from_slice(&[Comm([7, 0]), Comm([8, 0])]);
        let named = Lineage(Lineage::DESCENDANT.0 | Lineage::NAMED.0);
        for (task, expected) in [
            (TASK, None),
            (
                Fake {
                    cgroup: 0,
                    comm: 7,
                    uid: 33,
                    ..TASK
                },
                None,
            ),
            (
                Fake {
                    comm: 9,
                    lineage: named,
                    ..TASK
                },
                None,
            ),
            (
                Fake {
                    lineage: Lineage::NAMED,
                    ..TASK
                },
                Some(Word::OtherPid),
            ),
            (Fake { cgroup: 2, ..TASK }, Some(Word::OtherCgroup)),
            (Fake { comm: 0, ..TASK }, Some(Word::OtherComm)),
            (Fake { uid: 0, ..TASK }, Some(Word::OtherUid)),
        ] {
            assert_eq!(filter.rejection(&task), expected);
        }
    }
}
