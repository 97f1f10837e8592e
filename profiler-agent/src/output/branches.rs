//! `branches`: `FROM TO` in hex, a line for each taken branch.

use std::io::{self, Write};

/// Writes branches as they are decoded. After an error it writes no more.
pub struct BranchLines<W> {
    out: W,
    result: io::Result<()>,
}

impl<W: Write> BranchLines<W> {
    /// Writes to `out`, which should be buffered.
    pub fn new(out: W) -> Self {
        Self {
            out,
            result: Ok(()),
        }
    }

    /// Writes one branch. A trace has millions, and `write!` would take most of the time.
    pub fn write(&mut self, from: u64, to: u64) {
        let (mut line, mut start) = ([0; 34], 34);
        for (mut address, separator) in [(to, b'\n'), (from, b' ')] {
            start -= 1;
            line[start] = separator;
            for _ in 0..=address.max(1).ilog2() / 4 {
                start -= 1;
                line[start] = b"0123456789abcdef"[address as usize & 15];
                address >>= 4;
            }
        }
        if self.result.is_ok() {
            self.result = self.out.write_all(&line[start..]);
        }
    }

    /// Returns the first error.
    pub fn finish(self) -> io::Result<()> {
        self.result
    }
}
