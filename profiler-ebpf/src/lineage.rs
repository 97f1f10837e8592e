//! How a task comes to be in a scope that names another task.
//!
//! The programs read no kernel structure, so a new task is known only by its `task_struct` address.
//! Tasks that were already running are known by thread ID, as [`Seed`]s, until they exit.

use bytemuck::{Pod, Zeroable};

/// The most tasks, started after the agent, that can have a lineage at once.
pub const MAX_TASKS: u32 = 1 << 15;

/// A thread that the agent found running.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Seed {
    /// The slot in [`Filter::namespaces`](crate::filter::Filter), or 0 for a global ID.
    pub namespace: u32,
    /// The thread's ID there.
    pub tid: u32,
}

/// A set of flags.
#[repr(transparent)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Pod, Zeroable)]
pub struct Lineage(pub u32);

impl Lineage {
    /// An unrelated task.
    pub const NONE: Self = Self(0);
    /// A process that `--pid` names, or one of its threads or descendants.
    pub const DESCENDANT: Self = Self(1);
    /// A thread of a process that `--comm` names, whatever the thread calls itself.
    pub const NAMED: Self = Self(2);
    /// The agent's thread that starts `-- COMMAND`.
    pub const LAUNCHER: Self = Self(4);
    /// The launcher's child, while it still runs the agent's code.
    pub const LAUNCHING: Self = Self(8);

    /// Whether `flag` is set.
    #[inline(always)]
    pub fn has(self, flag: Self) -> bool {
        self.0 & flag.0 != 0
    }

    /// The lineage of a thread or process that this task creates.
    #[inline(always)]
    pub fn of_child(self, is_thread: bool) -> Self {
        let kept = if is_thread {
            Self::DESCENDANT.0 | Self::NAMED.0
        } else {
            Self::DESCENDANT.0
        };
        let launching = !is_thread && self.has(Self::LAUNCHER);
        Self(self.0 & kept | if launching { Self::LAUNCHING.0 } else { 0 })
    }

    /// The lineage of this task after an exec, which also renames its process.
    #[inline(always)]
    pub fn after_exec(self) -> Self {
        if self.has(Self::DESCENDANT) || self.has(Self::LAUNCHING) {
            Self::DESCENDANT
        } else {
            Self::NONE
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_command_joins_the_scope_at_its_exec() {
        let child = Lineage::LAUNCHER.of_child(false);
        assert!(!child.has(Lineage::DESCENDANT));
        assert_eq!(
            child.after_exec().of_child(false).after_exec(),
            Lineage::DESCENDANT
        );
        assert_eq!(Lineage::LAUNCHER.of_child(true), Lineage::NONE);
    }

    #[test]
    fn a_name_covers_threads_but_not_other_programs() {
        assert_eq!(Lineage::NAMED.of_child(true), Lineage::NAMED);
        assert_eq!(Lineage::NAMED.of_child(false), Lineage::NONE);
        assert_eq!(Lineage::NAMED.after_exec(), Lineage::NONE);
    }
}
