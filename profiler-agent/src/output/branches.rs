//! `branches`: `FROM TO PID TID TIME`, a line for each taken branch.

use std::io::{self, Write};

use crate::profile::BranchListener;
use crate::record::TaskId;

/// Writes branches as they are decoded. After an error it writes no more.
pub struct BranchLines<W> {
    out: W,
    result: io::Result<()>,
    /// The end of the last line, and what it was made from. Many lines in a row have the same.
    ending: (String, Option<(TaskId, u64)>),
}

impl<W: Write> BranchLines<W> {
    /// Writes to `out`, which should be buffered.
    pub fn new(out: W) -> Self {
        Self {
            out,
            result: Ok(()),
            ending: Default::default(),
        }
    }

    /// Returns the first error.
    pub fn finish(self) -> io::Result<()> {
        self.result
    }
}

impl<W: Write> BranchListener for BranchLines<W> {
    /// A trace has millions of branches, and `write!` would take most of the time.
    fn branch(&mut self, from: u64, to: u64, task: TaskId, time: u64) {
        let (ending, source) = &mut self.ending;
        if source.replace((task, time)) != Some((task, time)) {
            // An unknown task is -1, as in perf.
            *ending = format!("{} {} {time}\n", task.pid as i32, task.tid as i32);
        }
        let (mut line, mut start) = ([0; 34], 34);
        for mut address in [to, from] {
            start -= 1;
            line[start] = b' ';
            for _ in 0..=address.max(1).ilog2() / 4 {
                start -= 1;
                line[start] = b"0123456789abcdef"[address as usize & 15];
                address >>= 4;
            }
        }
        if self.result.is_ok() {
            let parts = [&line[start..], ending.as_bytes()];
            self.result = parts.iter().try_for_each(|part| self.out.write_all(part));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn branches_are_plain_hex() {
        let (mut random, mut out, mut expected) =
            (fastrand::Rng::with_seed(4), Vec::new(), String::new());
        let mut lines = BranchLines::new(&mut out);
        for _ in 0..1000 {
            let [from, to] = [(); 2].map(|()| random.u64(..).unbounded_shr(random.u32(..=64)));
            let (tid, time) = (random.i32(-1..1), random.u64(..2));
            let task = TaskId {
                pid: 7,
                tid: tid as u32,
            };
            lines.branch(from, to, task, time);
            expected += &format!("{from:x} {to:x} 7 {tid} {time}\n");
        }
        lines.finish().unwrap();
        assert_eq!(String::from_utf8(out).unwrap(), expected);
    }
}
