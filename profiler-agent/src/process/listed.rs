//! `/proc` is read some time after the sample that asks for it, so it may show code that came later.
//! Only the records of that time can tell, and they follow the sample.

use std::cell::RefCell;
use std::ops::Range;
use std::time::SystemTime;

/// When a process's mappings were read from `/proc`, and what has become of them.
#[derive(Debug)]
pub struct Listed {
    /// When the reading ended.
    pub read_at: SystemTime,
    /// The addresses at which a record replaced one of them, and its time.
    changes: RefCell<Vec<(Range<u64>, u64)>>,
}

impl Listed {
    pub(super) fn now() -> Self {
        Self {
            read_at: SystemTime::now(),
            changes: RefCell::default(),
        }
    }

    pub(super) fn replace(&self, range: Range<u64>, time: u64) {
        const MAX_CHANGES: usize = 256;
        let mut changes = self.changes.borrow_mut();
        match changes.len() {
            ..MAX_CHANGES => changes.push((range, time)),
            MAX_CHANGES => changes.push((0..u64::MAX, time)),
            _ => {}
        }
    }

    /// Whether the code at `address` was replaced by the perf clock's `time`.
    pub fn was_replaced(&self, address: u64, time: u64) -> bool {
        let changes = self.changes.borrow();
        changes
            .iter()
            .any(|(range, changed)| *changed <= time && range.contains(&address))
    }
}
