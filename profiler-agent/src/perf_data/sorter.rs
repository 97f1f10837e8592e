//! Time order in bounded memory, however far apart a file's records are.
//!
//! Records wait in memory until their round is over. What does not fit goes to a temporary file in
//! sorted runs, which are merged back in.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use crate::record::Orderer;

/// What is held of a file that marks no rounds, and may have to be sorted as a whole.
const MEMORY_WITHOUT_ROUNDS: usize = 4 << 20;
/// What is held otherwise: two rounds of perf's default rings on 256 CPUs.
const MEMORY_WITH_ROUNDS: usize = 256 << 20;
/// A run is read in pieces of this size, or of one record.
const PIECE_BYTES: usize = 32 << 10;
/// In a run, a record follows its time and its length.
const PREFIX_BYTES: usize = 16;

#[derive(Default)]
pub struct Sorter {
    orderer: Orderer,
    has_rounds: bool,
    spill: Option<Spill>,
}

impl Sorter {
    pub fn push(&mut self, time: u64, record: &[u8]) -> io::Result<()> {
        self.orderer.push(time, record);
        let memory = if self.has_rounds {
            MEMORY_WITH_ROUNDS
        } else {
            MEMORY_WITHOUT_ROUNDS
        };
        if self.orderer.held_bytes() <= memory {
            return Ok(());
        }
        let spill = match &mut self.spill {
            Some(spill) => spill,
            none => none.insert(Spill {
                file: tempfile::tempfile()?,
                len: 0,
                runs: Vec::new(),
                next: BinaryHeap::new(),
            }),
        };
        spill.add_run(&mut self.orderer)
    }

    /// The latest time so far.
    pub fn newest(&self) -> u64 {
        self.orderer.newest()
    }

    /// Says that records will be released as they come, so that few need to be held.
    pub fn expect_rounds(&mut self) {
        self.has_rounds = true;
    }

    /// Ends a round, and returns the time up to which all records are now present.
    pub fn next_round(&mut self) -> u64 {
        self.expect_rounds();
        self.orderer.next_round()
    }

    /// Releases the records up to the time `limit`. Those with equal times keep their order.
    pub fn release_until(&mut self, limit: u64, mut release: impl FnMut(&[u8])) -> io::Result<()> {
        let Some(spill) = &mut self.spill else {
            self.orderer
                .release_until(limit, |_, record| release(record));
            return Ok(());
        };
        let mut outcome = Ok(());
        self.orderer.release_until(limit, |time, record| {
            if outcome.is_ok() {
                outcome = spill.release_until(time, &mut release);
            }
            release(record);
        });
        outcome?;
        spill.release_until(limit, &mut release)?;
        self.spill.take_if(|spill| spill.next.is_empty());
        Ok(())
    }
}

struct Spill {
    file: File,
    len: u64,
    runs: Vec<Run>,
    /// The time of each run's next record, and the run.
    next: BinaryHeap<Reverse<(u64, usize)>>,
}

impl Spill {
    fn add_run(&mut self, orderer: &mut Orderer) -> io::Result<()> {
        let mut out = BufWriter::with_capacity(8 * PIECE_BYTES, &self.file);
        let (start, mut first, mut outcome) = (self.len, None, Ok(()));
        orderer.release_until(u64::MAX, |time, record| {
            first.get_or_insert(time);
            self.len += (PREFIX_BYTES + record.len()) as u64;
            let prefix = [time, record.len() as u64].map(u64::to_le_bytes);
            if outcome.is_ok() {
                outcome = out
                    .write_all(prefix.as_flattened())
                    .and_then(|()| out.write_all(record));
            }
        });
        outcome.and_then(|()| out.flush())?;
        self.next
            .extend(first.map(|time| Reverse((time, self.runs.len()))));
        self.runs.push(Run {
            in_file: start..self.len,
            ..Run::default()
        });
        Ok(())
    }

    fn release_until(&mut self, limit: u64, release: &mut impl FnMut(&[u8])) -> io::Result<()> {
        while let Some(&Reverse((time, index))) = self.next.peek()
            && time <= limit
        {
            self.next.pop();
            let run = &mut self.runs[index];
            let size = PREFIX_BYTES + run.prefix(&self.file)?[1] as usize;
            release(&run.peek(&self.file, size)?[PREFIX_BYTES..]);
            run.used += size;
            if run.in_file.is_empty() && run.used == run.piece.len() {
                *run = Run::default();
            } else {
                self.next.push(Reverse((run.prefix(&self.file)?[0], index)));
            }
        }
        Ok(())
    }
}

/// It takes memory only from its first record's turn to its last's.
#[derive(Default)]
struct Run {
    in_file: Range<u64>,
    piece: Vec<u8>,
    used: usize,
}

impl Run {
    fn prefix(&mut self, file: &File) -> io::Result<[u64; 2]> {
        let words = self.peek(file, PREFIX_BYTES)?.as_chunks().0;
        Ok([words[0], words[1]].map(u64::from_le_bytes))
    }

    fn peek(&mut self, file: &File, len: usize) -> io::Result<&[u8]> {
        if self.piece.len() - self.used < len {
            self.piece.drain(..std::mem::take(&mut self.used));
            let kept = self.piece.len();
            let more =
                ((len.max(PIECE_BYTES) - kept) as u64).min(self.in_file.end - self.in_file.start);
            self.piece.resize(kept + more as usize, 0);
            file.read_exact_at(&mut self.piece[kept..], self.in_file.start)?;
            self.in_file.start += more;
        }
        Ok(&self.piece[self.used..][..len])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_order_is_sorted_stably_in_bounded_memory() {
        let (mut random, mut sorter) = (fastrand::Rng::with_seed(1), Sorter::default());
        let (mut pushed, mut released) = (Vec::new(), Vec::new());
        for number in 0..3000u64 {
            let (time, words) = (random.u64(..500), 1 << random.u32(..14));
            let record = number.to_le_bytes().repeat(words);
            sorter.push(time, &record).unwrap();
            pushed.push((time, record));
            assert!(sorter.orderer.held_bytes() <= MEMORY_WITHOUT_ROUNDS);
        }
        assert!(sorter.spill.as_ref().unwrap().runs.len() > 3);
        pushed.sort_by_key(|(time, _)| *time);
        for limit in [0, 250, u64::MAX] {
            sorter
                .release_until(limit, |record| released.push(record.to_vec()))
                .unwrap();
            assert_eq!(
                released.len(),
                pushed.partition_point(|(time, _)| *time <= limit)
            );
        }
        assert!(pushed.iter().map(|(_, record)| record).eq(&released));
        assert!(sorter.spill.is_none());
    }
}
