//! `perf`: a perf.data file of a live capture, for `perf script`, `perf report` and `decode`.
//!
//! It is made from the samples that were kept, so it has nothing of any other task. Stacks go in as
//! callchains, and each thread's trace gets a queue of its own, which needs no switch records.

mod coresight;
mod file;
mod records;

use std::io::{self, BufRead, BufReader, Write};
use std::sync::Arc;

use anyhow::{Context, Result};
use foldhash::HashMap;
use perf_event_open_sys::bindings as abi;

use crate::image::{Images, Kernel, Module};
use crate::process::{Mapping, Process};
use crate::profile::{SampleListener, Sampled, ThreadTrace};
use crate::record::{Sample, Snapshot, TaskId};
use crate::trace::pt;
use crate::unwind::End;
use file::Contents;
use records::Records;

const KERNEL_NAME: &str = "[kernel.kallsyms]";

/// What has been written of a process.
#[derive(Default)]
struct Announced {
    known_since: u64,
    /// The time of its exec record, which wipes any mapping that is dated earlier.
    began: u64,
    names: HashMap<u32, Arc<str>>,
    /// The end, offset and age of each mapping, by its start.
    mappings: HashMap<u64, (u64, u64, u64)>,
}

/// Takes samples as they come, and writes the file at the end, when its header is known.
pub struct PerfWriter {
    records: Records,
    contents: Contents,
    processes: HashMap<u32, Announced>,
    /// The position of each traced thread in [`Contents::traced_threads`].
    queues: HashMap<u32, usize>,
    has_kernel: bool,
}

impl PerfWriter {
    /// Opens the temporary file that holds the records meanwhile.
    pub fn new() -> Result<Self> {
        let records = Records::new().context("creating a temporary file")?;
        Ok(Self {
            records,
            contents: Contents::default(),
            processes: HashMap::default(),
            queues: HashMap::default(),
            has_kernel: false,
        })
    }

    /// Writes the file, which says that `lost` samples are missing from it.
    pub fn finish(mut self, lost: u64, out: &mut impl Write) -> Result<()> {
        if lost != 0 {
            self.records.lost_samples(lost);
        }
        let (mut records, size) = self.records.finish().context("writing a temporary file")?;
        Ok(file::write(&self.contents, &mut records, size, out)?)
    }

    /// Says what perf must know of a thread before `time`, unless that has been said.
    /// Returns the time that it gave, which is later if the process was first announced later.
    fn announce<'a>(
        &mut self,
        (task, comm, process): (TaskId, &Option<Arc<str>>, &Process),
        time: u64,
        mappings: impl Iterator<Item = &'a Mapping>,
        images: &mut Images,
    ) -> u64 {
        let announced = self.processes.entry(task.pid).or_default();
        let is_new = announced.known_since != process.known_since || announced.names.is_empty();
        if is_new {
            *announced = Announced {
                known_since: process.known_since,
                began: time,
                ..Announced::default()
            };
        }
        let time = time.max(announced.began);
        let main_name = process.name.as_ref().or(comm.as_ref()).filter(|_| is_new);
        for (tid, name, exec) in [
            (task.pid, main_name, true),
            (task.tid, comm.as_ref(), false),
        ] {
            if let Some(name) = name
                && announced.names.insert(tid, name.clone()).as_ref() != Some(name)
            {
                self.records.comm(TaskId { tid, ..task }, time, name, exec);
            }
        }
        for mapping in mappings {
            let place = (mapping.end, mapping.offset, mapping.since);
            if announced.mappings.insert(mapping.start, place) != Some(place) {
                let build_id = build_id(&mapping.image(task.tid, images).module);
                self.records
                    .mmap(task, time.max(mapping.since), mapping, &build_id);
                self.contents
                    .build_ids
                    .entry(mapping.key().path.to_vec())
                    .or_insert(build_id);
            }
        }
        time
    }

    fn announce_kernel(&mut self, kernel: &Kernel) {
        if let Some(text) = kernel_text() {
            self.records
                .kernel_mmap(&format!("{KERNEL_NAME}_text"), text);
        }
        self.contents
            .build_ids
            .insert(KERNEL_NAME.into(), build_id(&kernel.module));
        self.has_kernel = true;
    }

    /// The sample ID that leads to the thread's queue.
    fn queue_id(&mut self, tid: u32) -> u64 {
        let threads = &mut self.contents.traced_threads;
        file::traced_id(*self.queues.entry(tid).or_insert_with(|| {
            threads.push(tid);
            threads.len() - 1
        }))
    }
}

impl SampleListener for PerfWriter {
    fn sample(&mut self, sampled: &Sampled<'_>, images: &mut Images, kernel: &Kernel) {
        let Sampled {
            sample,
            process,
            user,
            ..
        } = *sampled;
        let event = self.contents.event.get_or_insert_with(|| {
            let mut event = sample.event.clone();
            // The callchain has an LBR call stack in it already. Given both, perf shows the shorter one.
            let branches = &mut event.layout.branch_sample_type;
            if *branches & u64::from(abi::PERF_SAMPLE_BRANCH_CALL_STACK) != 0 {
                *branches = 0;
            }
            event
        });
        let branch_sample_type = event.layout.branch_sample_type;
        if !self.has_kernel {
            self.announce_kernel(kernel);
        }
        let trace = sample
            .snapshot
            .and_then(|snapshot| own_trace(&snapshot, process.code_changed));
        let thread = (sample.task, sampled.comm, process);
        let id = match trace {
            Some((began, _)) => {
                // Trace and branches can lead anywhere in the process.
                self.announce(thread, began.min(sample.time), process.space.iter(), images);
                self.contents.clock = sample.snapshot.and_then(|snapshot| snapshot.clock);
                self.queue_id(sample.task.tid)
            }
            None if branch_sample_type != 0 => {
                self.announce(thread, sample.time, process.space.iter(), images);
                file::SAMPLE_ID
            }
            None => {
                self.announce(
                    thread,
                    sample.time,
                    user.frames.iter().filter_map(|(_, mapping)| *mapping),
                    images,
                );
                file::SAMPLE_ID
            }
        };
        self.records.sample(
            id,
            sample,
            &callchain(sample, sampled),
            branch_sample_type,
            trace.map_or(&[], |(_, bytes)| bytes),
        );
    }

    fn trace(&mut self, trace: &ThreadTrace<'_>, images: &mut Images) {
        let thread = (trace.task, trace.comm, trace.process);
        let announced = self.announce(thread, trace.since, trace.process.space.iter(), images);
        let coresight = self.contents.coresight.get_or_insert_default();
        coresight.write(trace, trace.until.max(announced), &mut self.records);
    }
}

/// The part of a snapshot from the first sync point at which the thread had the CPU and the process
/// had its code, with the time of that point.
fn own_trace<'a>(snapshot: &Snapshot<'a>, code_changed: u64) -> Option<(u64, &'a [u8])> {
    let clock = snapshot.clock?;
    let since = clock.tsc(snapshot.switched_in?.max(code_changed));
    let (offset, tsc) = pt::first_sync_point_since(snapshot.bytes, since)?;
    Some((clock.time(tsc), &snapshot.bytes[offset..]))
}

/// A stack that was cut short ends in the address 0, which is in no mapping.
fn callchain(sample: &Sample<'_>, sampled: &Sampled<'_>) -> Vec<u64> {
    let mut chain = Vec::new();
    if !sample.kernel_stack.is_empty() {
        chain.push(abi::PERF_CONTEXT_KERNEL);
        chain.extend(sample.kernel_stack.iter().copied().map(u64::from_le_bytes));
    }
    if !sampled.user.frames.is_empty() {
        chain.push(abi::PERF_CONTEXT_USER);
        chain.extend(
            sampled
                .user
                .frames
                .iter()
                .enumerate()
                .map(|(depth, (address, _))| address.wrapping_add((depth != 0).into())),
        );
        chain.extend((sampled.user.end != End::Root).then_some(0));
    }
    chain
}

/// The first 20 bytes, which is all that perf keeps.
fn build_id(module: &Module) -> Vec<u8> {
    module.build_id_bytes().into_iter().take(20).collect()
}

/// The address of `_text`, by which perf tells where the kernel was loaded.
fn kernel_text() -> Option<u64> {
    let mut lines = BufReader::new(std::fs::File::open("/proc/kallsyms").ok()?)
        .lines()
        .map_while(io::Result::ok);
    lines
        .find_map(|line| {
            u64::from_str_radix(line.strip_suffix(" _text")?.split(' ').next()?, 16).ok()
        })
        .filter(|&text| text != 0)
}
