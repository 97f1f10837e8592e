//! Chooses the mappings of a process that eBPF gets.

use profiler_ebpf::unwind::tables::{MAPPINGS, MAX_EXTENT, NO_START};

use super::loader::Code;
use crate::process::{AddressSpace, Mapping};

/// Pieces of JIT code that are closer than this count as one. A library that is loaded between them
/// later makes the entry stale, which is noticed.
const JIT_GAP: u64 = 4 << 20;

#[derive(Clone, Copy, Debug)]
pub struct Entry {
    pub start: u64,
    pub end: u64,
    pub offset: u64,
    /// `None` for memory that has no rules.
    pub code: Option<Code>,
    pub since: u64,
}

/// At most [`MAPPINGS`] entries, sorted: those that are `needed`, then others that have been sampled.
pub fn select<'a>(
    space: &'a AddressSpace,
    needed: impl Iterator<Item = &'a Mapping>,
) -> Vec<Entry> {
    let (mut entries, mut follows_jit) = (Vec::<Entry>::new(), false);
    for mapping in space.iter() {
        let &Mapping {
            start,
            end,
            offset,
            since,
            ..
        } = mapping;
        let image = mapping
            .settled_image()
            .map(|image| (Code::Image(image.id), offset));
        let trampolines = mapping
            .trampolines()
            .map(|found| (Code::Trampolines(found), 0));
        let is_jit = !mapping.has_file() && trampolines.is_none();
        match entries.last_mut() {
            Some(last) if is_jit && follows_jit && start - last.end < JIT_GAP => {
                (last.end, last.since) = (end, last.since.max(since))
            }
            _ if is_jit => entries.push(Entry {
                start,
                end,
                offset: 0,
                code: None,
                since,
            }),
            _ => entries.extend(trampolines.or(image).map(|(code, offset)| Entry {
                start,
                end,
                offset,
                code: Some(code),
                since,
            })),
        }
        follows_jit = is_jit;
    }
    // `/proc` lists the vsyscall page, whose address is too high for the tables' search.
    entries.retain(|entry| {
        entry.end <= NO_START && entry.offset.saturating_add(entry.end - entry.start) < MAX_EXTENT
    });
    if entries.len() > MAPPINGS as usize {
        let needed: Vec<_> = needed.map(|mapping| mapping.start).collect();
        entries.sort_by_cached_key(|entry| {
            (
                !needed
                    .iter()
                    .any(|start| (entry.start..entry.end).contains(start)),
                entry.code.is_none(),
            )
        });
        entries.truncate(MAPPINGS as usize);
        entries.sort_unstable_by_key(|entry| entry.start);
    }
    entries
}
