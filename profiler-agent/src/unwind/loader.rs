//! Writes rules and mappings into the tables, and evicts them when the tables are full.

use foldhash::HashMap;
use profiler_ebpf::unwind::tables::*;
use profiler_ebpf::unwind::{Arch, Kind, Rule};

use super::{Store, cfi, chunk, mappings};
use crate::image::{Image, Images};
use crate::process::{Mapping, Process, Trampolines};

/// Rows are evicted this many at a time, oldest first. The largest chunk fits in it.
const EVICTED_ROWS: u32 = ROW_COUNT / 4;

/// How many rules are remembered by address. Stacks share most of their return addresses, and a
/// search of the tables was a quarter of the time that a recording of copied stacks took.
const RECENT_RULES: usize = 1 << 12;

/// What rules belong to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Code {
    Image(u32),
    Trampolines(Trampolines),
}

pub struct Loader {
    store: Store,
    /// The number of each image in the tables. Numbers are not reused, so old chunks just age out.
    files: HashMap<Code, u32>,
    last_file: u32,
    rules: HashMap<Rule, u16>,
    /// The first free row, which is even.
    next_row: u32,
    evictions: u32,
    /// Rules that are in the tables, by image and offset.
    recent: HashMap<(Code, u64), Rule>,
}

impl Loader {
    pub fn new(store: Store) -> Self {
        Self {
            store,
            files: HashMap::default(),
            last_file: ANONYMOUS,
            rules: HashMap::default(),
            next_row: 0,
            evictions: 0,
            recent: HashMap::default(),
        }
    }

    /// The rule at `offset` of `image`, which is loaded with its neighbours if need be.
    pub fn rule(&mut self, arch: &Arch, image: &Image, offset: u64, images: &Images) -> Rule {
        self.rule_of(Code::Image(image.id), offset, |start| {
            let rows = chunk::rows(arch, image, start);
            if images.is_unchanged(image) {
                rows
            } else {
                vec![(0, Rule::of(Kind::UNKNOWN))]
            }
        })
    }

    /// The same for a mapping of `trampolines`.
    pub fn trampoline_rule(&mut self, arch: &Arch, trampolines: Trampolines, offset: u64) -> Rule {
        self.rule_of(Code::Trampolines(trampolines), offset, |start| {
            let rule = |at: u64| cfi::at_entry(arch, trampolines.pushed(start + at));
            let mut rows: Vec<_> = (0..CHUNK_BYTES).map(|at| (at as u16, rule(at))).collect();
            rows.dedup_by_key(|row| row.1);
            rows
        })
    }

    fn rule_of(
        &mut self,
        code: Code,
        offset: u64,
        rows: impl FnOnce(u64) -> Vec<(u16, Rule)>,
    ) -> Rule {
        if offset >= MAX_EXTENT {
            return Rule::of(Kind::UNKNOWN);
        }
        if let Some(&rule) = self.recent.get(&(code, offset)) {
            return rule;
        }
        let file = self.file(code);
        let rule = self.store.rule_in(file, offset).unwrap_or_else(|| {
            let start = offset - offset % CHUNK_BYTES;
            self.load_chunk(chunk_key(file, start), &rows(start));
            self.store
                .rule_in(file, offset)
                .unwrap_or(Rule::of(Kind::UNKNOWN))
        });
        if self.recent.len() == RECENT_RULES {
            self.recent.clear();
        }
        self.recent.insert((code, offset), rule);
        rule
    }

    pub fn forget(&mut self, image: u32) {
        self.files.remove(&Code::Image(image));
        self.recent.clear();
    }

    /// Gives eBPF the mappings that `process` has at `time`: those that are `needed`, then any others
    /// that have been sampled.
    pub fn load_process<'a>(
        &mut self,
        key: u64,
        time: u64,
        process: &'a Process,
        needed: impl Iterator<Item = &'a Mapping>,
    ) {
        let mut words = [[NO_START; MAPPINGS as usize], [0; MAPPINGS as usize]];
        let entries = mappings::select(&process.space, needed);
        for (index, entry) in entries.iter().enumerate() {
            let file = entry.code.map_or(ANONYMOUS, |code| self.file(code));
            (words[0][index], words[1][index]) = (
                entry.start,
                mapping_word(entry.end - entry.start, file, entry.offset),
            );
        }

        let slot = self.slot(key);
        let (index, words) = (process_index(slot), words.as_flattened());
        let changed = entries
            .iter()
            .map(|entry| entry.since)
            .fold(process.known_since, u64::max);
        let is_loaded = self.store.get(PROCESS_KEYS + slot) == key
            && self.store.get(index) >= changed
            && (index + 1..)
                .zip(words)
                .all(|(index, &word)| self.store.get(index) == word);
        if self.store.get(PROCESS_KEYS + slot) != key {
            self.store.set(PAGES_NEEDED + slot, 0);
        }
        if !is_loaded {
            self.store.announce(PROCESS_KEYS + slot, 0);
            (index + 1..)
                .zip(words)
                .for_each(|(index, &word)| self.store.set(index, word));
            self.store.set(index, time);
            self.store.set(PROCESS_KEYS + slot, key);
        }
    }

    /// Asks eBPF to hand over at least `pages` of the stacks of a process that is loaded.
    pub fn need_pages(&mut self, key: u64, pages: u64) {
        if let Some(index) = self.store.process(key).map(|slot| PAGES_NEEDED + slot) {
            self.store.set(index, self.store.get(index).max(pages));
        }
    }

    /// The slot that the process has, or else one that nothing needs, or else the oldest.
    fn slot(&self, key: u64) -> u32 {
        let worth = |&slot: &u32| {
            let held = self.store.get(PROCESS_KEYS + slot);
            (
                held != key,
                self.store.process_key((held >> 32) as u32) == Some(held),
                self.store.get(process_index(slot)),
            )
        };
        (process_set(key)..process_set(key) + WAYS)
            .min_by_key(worth)
            .unwrap_or(0)
    }

    fn file(&mut self, code: Code) -> u32 {
        // With room to spare, so that the numbers of one process are all from one series.
        if self.last_file >= FILE_COUNT - 2 * MAPPINGS {
            (PROCESS_KEYS..process_index(0)).for_each(|index| self.store.set(index, 0));
            self.evict(0..ROW_COUNT);
            (self.files, self.last_file) = (HashMap::default(), ANONYMOUS);
        }
        *self.files.entry(code).or_insert_with(|| {
            self.last_file += 1;
            self.last_file
        })
    }

    fn load_chunk(&mut self, key: u64, rows: &[(u16, Rule)]) {
        // This chunk may take the place of another, which must then be loaded again.
        self.recent.clear();
        let new_rules = rows
            .iter()
            .filter(|(_, rule)| !self.rules.contains_key(rule))
            .count();
        if self.rules.len() + new_rules > RULE_COUNT as usize {
            self.evict(0..ROW_COUNT);
            self.rules.clear();
        }
        let mut words = vec![rows.len() as u32];
        words.extend(
            rows.iter()
                .map(|&(offset, rule)| u32::from(offset) << 16 | u32::from(self.rule_index(rule))),
        );
        words.resize(words.len().next_multiple_of(2), 0);

        let first = self.allocate(words.len() as u32);
        for (index, &[low, high]) in (ROWS + first / 2..).zip(words.as_chunks().0) {
            self.store
                .set(index, u64::from(high) << 32 | u64::from(low));
        }
        let set = chunk_set(key);
        let way = (0..WAYS)
            .find(|way| self.store.get(set + way) == 0)
            .unwrap_or_else(|| {
                self.evictions = self.evictions.wrapping_add(1);
                self.evictions % WAYS
            });
        self.store.set(set + way, key | u64::from(first));
    }

    /// The last index is kept for the rows of a chunk that has more distinct rules than the tables hold.
    fn rule_index(&mut self, rule: Rule) -> u16 {
        let rule = if self.rules.len() < RULE_COUNT as usize - 1 || self.rules.contains_key(&rule) {
            rule
        } else {
            Rule::of(Kind::UNKNOWN)
        };
        let next = self.rules.len() as u16;
        *self.rules.entry(rule).or_insert_with(|| {
            let words: [u64; 3] = bytemuck::cast(rule);
            (RULES + 3 * u32::from(next)..)
                .zip(words)
                .for_each(|(index, word)| self.store.set(index, word));
            next
        })
    }

    /// Returns the first of `count` free rows, within one unit of eviction.
    fn allocate(&mut self, count: u32) -> u32 {
        let boundary = self.next_row.next_multiple_of(EVICTED_ROWS);
        if self.next_row + count > boundary {
            self.next_row = boundary % ROW_COUNT;
            self.evict(self.next_row..self.next_row + EVICTED_ROWS);
        }
        self.next_row += count;
        self.next_row - count
    }

    fn evict(&mut self, rows: std::ops::Range<u32>) {
        self.recent.clear();
        for index in CHUNKS..CHUNKS + CHUNK_COUNT {
            let word = self.store.get(index);
            if word != 0 && rows.contains(&((word & FIRST_ROW_MASK) as u32)) {
                self.store.set(index, 0);
            }
        }
        self.store.announce(EPOCH, self.store.get(EPOCH) + 1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Far more rows and rules than fit go through the tables. What is found must be what was put.
    #[test]
    fn a_lookup_gives_the_loaded_rule_or_none() {
        let mut random = fastrand::Rng::with_seed(6);
        let (mut loader, mut chunks) = (Loader::new(Store::new(None).unwrap()), Vec::new());
        for index in 0..600 {
            let gap = if index % 100 == 0 {
                2
            } else {
                random.usize(2..60)
            };
            let offsets = (0..CHUNK_BYTES as u16).step_by(gap - 1);
            let rule = |cfa_offset| Rule {
                cfa_offset,
                ..Rule::of(Kind::OFFSET)
            };
            let rows: Vec<_> = offsets
                .map(|offset| (offset, rule(index * 20 + random.i32(..300).rem_euclid(300))))
                .collect();
            let (file, start) = (random.u32(1..5), index as u64 * CHUNK_BYTES);
            loader.load_chunk(chunk_key(file, start), &rows);
            chunks.push((file, start, rows));
            for probe in 0..20 {
                let (file, start, rows) = &chunks[if probe == 0 {
                    chunks.len() - 1
                } else {
                    random.usize(..chunks.len())
                }];
                let offset = random.u16(..CHUNK_BYTES as u16);
                let expected = rows[rows.partition_point(|row| row.0 <= offset) - 1].1;
                let found = loader.store.rule_in(*file, start + u64::from(offset));
                assert!(
                    found == Some(expected) || found.is_none() && probe != 0,
                    "chunk {index}: {found:?}"
                );
            }
        }
        assert!(loader.store.get(EPOCH) > 4, "something was evicted");
    }
}
