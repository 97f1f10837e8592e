//! Which entry of a file describes each address. The names stay in the file.

use std::collections::BTreeMap;
use std::hash::BuildHasher;

/// Where a name is in its file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Name {
    pub position: u32,
    pub len: u16,
    /// Of its bytes, because the file may be rewritten before they are read again.
    checksum: u16,
}

impl Name {
    /// Longer names are cut.
    pub const MAX_LEN: usize = 1024;

    pub fn new(position: u64, bytes: &[u8]) -> Self {
        let bytes = &bytes[..bytes.len().min(Self::MAX_LEN)];
        Self {
            position: position as u32,
            len: bytes.len() as u16,
            checksum: foldhash::quality::FixedState::default().hash_one(bytes) as u16,
        }
    }
}

#[derive(Clone, Copy, Debug)]
struct Function {
    size: u32,
    name: Name,
}

#[derive(Debug, Default)]
pub struct Table {
    /// By their start. None overlap.
    functions: BTreeMap<u64, Function>,
    /// The end of each range that has held different functions, by its start. It is kept only for a
    /// file that is read after all its samples, which could be of any of them.
    reused: Option<BTreeMap<u64, u64>>,
}

impl Table {
    /// About 10 MiB.
    pub const MAX_LEN: usize = 1 << 18;

    /// Leaves addresses unnamed that have had more than one function.
    pub fn refuse_reused(&mut self) {
        self.reused.get_or_insert_default();
    }

    pub fn clear(&mut self) {
        self.functions.clear();
        self.reused.iter_mut().for_each(BTreeMap::clear);
    }

    pub fn len(&self) -> usize {
        self.functions.len()
    }

    /// The name of the function that holds `address`, and the offset in it.
    pub fn find(&self, address: u64) -> Option<(Name, u64)> {
        let reused = self
            .reused
            .as_ref()
            .and_then(|reused| reused.range(..=address).next_back());
        if reused.is_some_and(|(_, &end)| address < end) {
            return None;
        }
        let (start, function) = self.functions.range(..=address).next_back()?;
        (address - start < function.size.into()).then_some((function.name, address - start))
    }

    /// Adds a function. Any that it overlaps has been freed, so all of that one goes.
    pub fn insert(&mut self, start: u64, size: u64, name: Name) {
        let (Ok(size @ 1..), Some(end)) = (u32::try_from(size), start.checked_add(size)) else {
            return;
        };
        while let Some((&old, function)) = self.functions.range(..end).next_back()
            && old + u64::from(function.size) > start
        {
            if (function.name.len, function.name.checksum) != (name.len, name.checksum) {
                self.note_reuse(old, old + u64::from(function.size));
            }
            self.functions.remove(&old);
        }
        if self.len() >= Self::MAX_LEN {
            self.halve();
        }
        self.functions.insert(start, Function { size, name });
    }

    fn note_reuse(&mut self, mut start: u64, mut end: u64) {
        let Some(reused) = &mut self.reused else {
            return;
        };
        while let Some((&first, &last)) = reused
            .range(..=end)
            .next_back()
            .filter(|(_, last)| **last >= start)
        {
            reused.remove(&first);
            (start, end) = (start.min(first), end.max(last));
        }
        reused.insert(start, end);
    }

    /// Follows a function that a collector moved.
    pub fn shift(&mut self, from: u64, to: u64) {
        if let Some(function) = self.functions.remove(&from) {
            self.insert(to, function.size.into(), function.name);
        }
    }

    /// Drops the older half.
    pub fn halve(&mut self) {
        static ONCE: std::sync::Once = std::sync::Once::new();
        ONCE.call_once(|| {
            log::warn!("there are too many JIT functions, so the oldest lose their names")
        });
        let mut positions: Vec<_> = self
            .functions
            .values()
            .map(|kept| kept.name.position)
            .collect();
        if let Some(middle) = positions.len().checked_sub(1).map(|last| last / 2) {
            let median = *positions.select_nth_unstable(middle).1;
            self.functions
                .retain(|_, function| function.name.position > median);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn later_entries_win() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (mut table, mut model) = (Table::default(), [None; 80]);
            for position in 0..30 {
                let (start, size) = (random.u64(..60), random.u64(..20));
                let name = Name::new(position, b"");
                table.insert(start, size, name);
                for address in start..start + size {
                    if let Some((old, _)) = model[address as usize] {
                        model = model.map(|held| held.filter(|&(name, _)| name != old));
                    }
                    model[address as usize] = Some((name, address - start));
                }
                assert!((0..80).map(|address| table.find(address)).eq(model));
            }
        }
    }

    #[test]
    fn a_full_table_keeps_the_newest() {
        let (mut table, last) = (Table::default(), Table::MAX_LEN as u64 + 5);
        (0..=last).for_each(|start| table.insert(start, 1, Name::new(start, b"")));
        assert!(table.len() <= Table::MAX_LEN);
        assert!(table.find(0).is_none() && table.find(last * 2 / 3).is_some());
    }

    #[test]
    fn in_a_recording_an_address_with_two_names_has_none() {
        let mut table = Table::default();
        table.refuse_reused();
        for (start, size, name) in [
            (0, 20, "a"),
            (10, 20, "b"),
            (0, 5, "c"),
            (40, 5, "d"),
            (40, 5, "d"),
        ] {
            table.insert(start, size, Name::new(start, name.as_bytes()));
        }
        let found =
            [2, 15, 25, 41].map(|address| table.find(address).map(|(name, _)| name.position));
        assert_eq!(found, [None, None, Some(10), Some(40)]);
    }
}
