//! `branches`: `FROM TO` in hex, a line for each taken branch.

use std::io::{self, Write};

use crate::profile::BranchListener;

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

    /// Returns the first error.
    pub fn finish(self) -> io::Result<()> {
        self.result
    }
}

impl<W: Write> BranchListener for BranchLines<W> {
    /// A trace has millions of branches, and `write!` would take most of the time.
    fn branch(&mut self, from: u64, to: u64) {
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
            lines.branch(from, to);
            expected += &format!("{from:x} {to:x}\n");
        }
        lines.finish().unwrap();
        assert_eq!(String::from_utf8(out).unwrap(), expected);
    }
}
