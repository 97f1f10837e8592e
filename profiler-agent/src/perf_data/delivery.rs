//! Parses the kernel's records, in time order, and joins those that mean something only together.

use std::collections::BTreeMap;

use foldhash::HashMap;
use perf_event_open_sys::bindings as abi;

use super::description::Description;
use super::features::KERNEL;
use crate::record::{Address, BranchStack, Header, Malformed, Mmap, Record, Sample, split};

/// Samples wait for their user frames until they take this much memory.
const MAX_WAITING_BYTES: usize = 16 << 20;

#[derive(Default)]
pub struct Delivery {
    /// Whether each counter that a sample reads yields a sample of its own.
    pub splits_groups: bool,
    /// How many damaged records were skipped, and what was wrong with the first.
    pub skipped: Option<(u64, Malformed)>,
    /// By thread: the cookie of its stay in the kernel, and the samples of that stay.
    waiting: BTreeMap<u32, (u64, Vec<u8>)>,
    waiting_bytes: usize,
    /// The last value of each counter, by thread (or 0) and ID.
    counters: HashMap<u32, HashMap<u64, u64>>,
    /// The losses that rings reported as they went, and those that perf summed up at the end.
    lost_by_rings: u64,
    lost_by_totals: u64,
}

impl Delivery {
    pub fn skip(&mut self, error: Malformed) {
        self.skipped.get_or_insert((0, error)).0 += 1;
    }

    /// Takes the next record.
    pub fn add(
        &mut self,
        record: &[u8],
        about: &Description,
        consume: &mut impl FnMut(Record<'_>),
    ) {
        if let Err(error) = self.try_add(record, about, consume) {
            self.skip(error);
        }
    }

    /// Gives up on whatever is still awaited.
    pub fn finish(&mut self, about: &Description, consume: &mut impl FnMut(Record<'_>)) {
        self.release_all(about, consume);
        // A ring reports a loss with its next record, which may never have come.
        if let unreported @ 1.. = self.lost_by_totals.saturating_sub(self.lost_by_rings) {
            consume(Record::Lost(unreported));
        }
    }

    fn try_add(
        &mut self,
        record: &[u8],
        about: &Description,
        consume: &mut impl FnMut(Record<'_>),
    ) -> Result<(), Malformed> {
        /// `PERF_RECORD_MISC_LOST_SAMPLES_BPF`: the samples that `perf record --filter` rejected.
        const FILTERED: u32 = 1 << 15;
        let (header, events) = (Header::parse(record)?, &about.events);
        if header.kind == abi::PERF_RECORD_CALLCHAIN_DEFERRED {
            let (tid, cookie, frames) = events.deferred_frames(record)?;
            self.release(tid, Some((cookie, frames)), about, consume);
            return Ok(());
        }
        let Some(parsed) = events.parse(record)? else {
            return Ok(());
        };
        match parsed {
            Record::Sample(sample) if about.defers_frames || about.reads_counters => {
                return self.sample(sample, record, about, consume);
            }
            // With `perf record --buildid-mmap`, nothing else names the builds of the kernel's code.
            Record::Mmap(Mmap {
                pid: None,
                path,
                build_id: id @ [_, ..],
                ..
            }) => {
                let path = if path.starts_with(KERNEL) {
                    KERNEL
                } else {
                    path
                };
                consume(Record::BuildId { path, id });
            }
            Record::Exit(task) => {
                self.release(task.tid, None, about, consume);
                self.counters.remove(&task.tid);
            }
            Record::Comm {
                task, exec: true, ..
            } => self.release(task.tid, None, about, consume),
            Record::Lost(count) if header.kind == abi::PERF_RECORD_LOST => {
                self.lost_by_rings = self.lost_by_rings.saturating_add(count);
            }
            Record::Lost(_) if header.misc & FILTERED != 0 => return Ok(()),
            // perf's own records have no time. The kernel's count what the hardware dropped.
            Record::Lost(count) if about.has_loss_totals && events.time(record)? == 0 => {
                self.lost_by_totals = self.lost_by_totals.saturating_add(count);
                return Ok(());
            }
            _ => {}
        }
        consume(parsed);
        Ok(())
    }

    fn sample(
        &mut self,
        sample: Sample<'_>,
        record: &[u8],
        about: &Description,
        consume: &mut impl FnMut(Record<'_>),
    ) -> Result<(), Malformed> {
        let ((cookie, counters), tid) = (about.events.sample_extras(record)?, sample.task.tid);
        // Once the thread has left the kernel, frames that have not come were lost.
        let awaited = self.waiting.get(&tid).map(|(cookie, _)| *cookie);
        if cookie.is_some() && cookie != awaited
            || sample.kernel_stack.is_empty() && cookie.is_none()
        {
            self.release(tid, None, about, consume);
        }
        let Some(cookie) = cookie else {
            self.weigh(sample, counters, about, consume);
            return Ok(());
        };
        self.waiting
            .entry(tid)
            .or_insert((cookie, Vec::new()))
            .1
            .extend(record);
        self.waiting_bytes += record.len();
        if self.waiting_bytes > MAX_WAITING_BYTES {
            self.release_all(about, consume);
        }
        Ok(())
    }

    fn release_all(&mut self, about: &Description, consume: &mut impl FnMut(Record<'_>)) {
        while let Some((&tid, _)) = self.waiting.first_key_value() {
            self.release(tid, None, about, consume);
        }
    }

    /// Delivers the samples that a thread has waiting. Without their frames, they are truncated.
    fn release(
        &mut self,
        tid: u32,
        deferred: Option<(u64, &[Address])>,
        about: &Description,
        consume: &mut impl FnMut(Record<'_>),
    ) {
        let Some((awaited, records)) = self.waiting.remove(&tid) else {
            return;
        };
        self.waiting_bytes -= records.len();
        for (_, record) in split(&records) {
            if let Ok(Some(Record::Sample(mut sample))) = about.events.parse(record)
                && let Ok((_, counters)) = about.events.sample_extras(record)
            {
                if let Some((_, frames)) = deferred.filter(|(cookie, _)| *cookie == awaited) {
                    sample.complete(frames);
                }
                self.weigh(sample, counters, about, consume);
            }
        }
    }

    /// Under `perf record -e '{a,b}:S'` only `a` takes samples, and each reads both counters. What a
    /// counter has gained since the last is its period.
    fn weigh(
        &mut self,
        mut sample: Sample<'_>,
        counters: impl Iterator<Item = (u64, u64)>,
        about: &Description,
        consume: &mut impl FnMut(Record<'_>),
    ) {
        let thread = if about.counts_by_thread {
            sample.task.tid
        } else {
            0
        };
        let mut members = Vec::new();
        for (id, value) in counters {
            let Some(event) = about
                .events
                .index_of(id)
                .and_then(|index| about.events.get(index))
            else {
                continue;
            };
            let last = self.counters.entry(thread).or_default().insert(id, value);
            match value.saturating_sub(last.unwrap_or(0)) {
                0 => {}
                gain if std::ptr::eq(event, sample.event) => sample.period = gain,
                gain if self.splits_groups => members.push((event, gain)),
                _ => {}
            }
        }
        consume(Record::Sample(sample));
        for (event, period) in members {
            consume(Record::Sample(Sample {
                event,
                period,
                branch_stack: BranchStack::default(),
                snapshot: None,
                ..sample
            }));
        }
    }
}
