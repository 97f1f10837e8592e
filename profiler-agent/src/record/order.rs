//! Puts the records of several rings in time order.

/// Holds records until no older one can still arrive.
///
/// A round reads every ring once. A record that a round missed was written after that round began,
/// so after the round that follows, all records up to the newest of the earlier one are present.
#[derive(Debug, Default)]
pub struct Orderer {
    bytes: Vec<u8>,
    held: Vec<Held>,
    held_bytes: usize,
    /// Takes the place of `bytes` when that is mostly released, so that neither is allocated again.
    spare: Vec<u8>,
    newest: u64,
    newest_of_last_round: u64,
}

#[derive(Clone, Copy, Debug)]
struct Held {
    time: u64,
    start: usize,
    len: usize,
}

impl Orderer {
    /// Copies a record in. Records with equal times keep their order.
    pub fn push(&mut self, time: u64, record: &[u8]) {
        self.held.push(Held {
            time,
            start: self.bytes.len(),
            len: record.len(),
        });
        self.bytes.extend_from_slice(record);
        self.held_bytes += record.len();
        self.newest = self.newest.max(time);
    }

    /// The size of the records that are held.
    pub fn held_bytes(&self) -> usize {
        self.held_bytes
    }

    /// The latest time so far.
    pub fn newest(&self) -> u64 {
        self.newest
    }

    /// Ends a round, and releases the records that are now known to be in order.
    pub fn end_round(&mut self, mut release: impl FnMut(&[u8])) {
        let limit = self.next_round();
        self.release_until(limit, |_, record| release(record));
    }

    /// Releases every record.
    pub fn finish(&mut self, mut release: impl FnMut(&[u8])) {
        self.release_until(u64::MAX, |_, record| release(record));
    }

    /// Ends a round, and returns the time up to which all records are now present.
    pub fn next_round(&mut self) -> u64 {
        std::mem::replace(&mut self.newest_of_last_round, self.newest)
    }

    /// Releases the records up to the time `limit`, each with its time.
    pub fn release_until(&mut self, limit: u64, mut release: impl FnMut(u64, &[u8])) {
        self.held.sort_by_key(|held| held.time);
        let ready = self.held.partition_point(|held| held.time <= limit);
        for held in self.held.drain(..ready) {
            self.held_bytes -= held.len;
            release(held.time, &self.bytes[held.start..][..held.len]);
        }
        if self.held_bytes == 0 {
            self.bytes.clear();
        }
        if self.bytes.len() <= 3 * self.held_bytes {
            return;
        }
        self.spare.clear();
        for held in &mut self.held {
            let start = std::mem::replace(&mut held.start, self.spare.len());
            self.spare
                .extend_from_slice(&self.bytes[start..][..held.len]);
        }
        std::mem::swap(&mut self.bytes, &mut self.spare);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Writers go on between the reads of a round, as they do in the kernel.
    #[test]
    fn rings_read_in_rounds_come_out_in_order() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut rings = vec![Vec::new(); random.usize(1..6)];
            let (mut orderer, mut now, mut released) = (Orderer::default(), 0u64, Vec::new());
            let mut release =
                |record: &[u8]| released.push(u64::from_le_bytes(record.try_into().unwrap()));
            for round in (0..20).rev() {
                for ring in 0..rings.len() {
                    for _ in 0..random.usize(0..8) * usize::from(round > 0) {
                        now += 1;
                        let writer = random.usize(..rings.len());
                        rings[writer].push(now);
                    }
                    rings[ring]
                        .drain(..)
                        .for_each(|time| orderer.push(time, &time.to_le_bytes()));
                }
                orderer.end_round(&mut release);
            }
            orderer.finish(&mut release);
            assert_eq!(released, (1..=now).collect::<Vec<_>>());
            assert_eq!(orderer.held_bytes(), 0);
        }
    }
}
