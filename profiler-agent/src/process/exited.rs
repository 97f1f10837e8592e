//! The threads that exited last.

use std::collections::VecDeque;

use crate::record::TaskId;

/// Exits are numbered, because an ID alone may be another thread's by the time that it is forgotten.
#[derive(Debug)]
pub struct Exited {
    /// How many are kept.
    pub limit: usize,
    tasks: VecDeque<(TaskId, u64)>,
    count: u64,
}

impl Exited {
    pub fn new(limit: usize) -> Self {
        Self {
            limit,
            tasks: VecDeque::new(),
            count: 0,
        }
    }

    /// Returns the number of this exit.
    pub fn push(&mut self, task: TaskId) -> u64 {
        self.count += 1;
        self.tasks.push_back((task, self.count));
        self.count
    }

    /// The oldest, if there are too many.
    pub fn pop_excess(&mut self) -> Option<(TaskId, u64)> {
        (self.tasks.len() > self.limit).then(|| self.tasks.pop_front())?
    }
}
