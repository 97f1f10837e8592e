//! The kernel's records (`enum perf_event_type`), kept in a temporary file.

use std::fs::File;
use std::io::{self, BufWriter, Seek, Write};

use perf_event_open_sys::bindings as abi;

use super::file::SAMPLE_ID;
use crate::process::Mapping;
use crate::record::{Sample, TaskId};

/// What records other than samples end in.
pub const TRAILER_FIELDS: u32 = abi::PERF_SAMPLE_IDENTIFIER
    | abi::PERF_SAMPLE_IP
    | abi::PERF_SAMPLE_TID
    | abi::PERF_SAMPLE_TIME;
/// What samples have, besides any branch stack.
pub const SAMPLE_FIELDS: u32 =
    TRAILER_FIELDS | abi::PERF_SAMPLE_PERIOD | abi::PERF_SAMPLE_CALLCHAIN | abi::PERF_SAMPLE_AUX;

const MAX_RECORD_BYTES: usize = u16::MAX as usize & !7;

/// Little-endian fields, one after the other.
#[derive(Default)]
pub struct Fields(pub Vec<u8>);

impl Fields {
    pub fn words(mut self, words: &[u64]) -> Self {
        self.0
            .extend(words.iter().flat_map(|word| word.to_le_bytes()));
        self
    }

    pub fn halves(mut self, halves: &[u32]) -> Self {
        self.0
            .extend(halves.iter().flat_map(|half| half.to_le_bytes()));
        self
    }

    /// `bytes`, then zeros up to `size`.
    pub fn padded(mut self, bytes: &[u8], size: usize) -> Self {
        self.0.extend(bytes);
        self.0.resize(self.0.len() + size - bytes.len(), 0);
        self
    }

    /// Text with a NUL, in whole words.
    pub fn text(self, text: impl AsRef<[u8]>) -> Self {
        self.padded(text.as_ref(), text_size(&text))
    }

    /// Puts a `struct perf_event_header` in front.
    pub fn record(self, kind: u32, misc: u32) -> Self {
        let size = self.0.len() as u32 + 8;
        Self::default()
            .halves(&[kind, misc | size << 16])
            .padded(&self.0, self.0.len())
    }
}

pub fn text_size(text: impl AsRef<[u8]>) -> usize {
    (text.as_ref().len() + 1).next_multiple_of(8)
}

/// After an error it writes no more.
pub struct Records {
    out: BufWriter<File>,
    size: u64,
    result: io::Result<()>,
}

impl Records {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            out: BufWriter::with_capacity(128 << 10, tempfile::tempfile()?),
            size: 0,
            result: Ok(()),
        })
    }

    /// The records, and their size.
    pub fn finish(self) -> io::Result<(File, u64)> {
        self.result?;
        let mut file = self.out.into_inner()?;
        file.rewind().map(|()| (file, self.size))
    }

    /// The size of the records so far.
    pub fn size(&self) -> u64 {
        self.size
    }

    pub fn comm(&mut self, task: TaskId, time: u64, name: &str, exec: bool) {
        // perf's record has room for no more than the kernel's.
        let fields = Fields::default()
            .halves(&[task.pid, task.tid])
            .text(&name[..name.floor_char_boundary(15)]);
        self.sideband(
            abi::PERF_RECORD_COMM,
            if exec {
                abi::PERF_RECORD_MISC_COMM_EXEC
            } else {
                0
            },
            fields,
            task,
            time,
        );
    }

    /// A file is identified by its build ID or, lacking one, by its inode.
    pub fn mmap(&mut self, task: TaskId, time: u64, mapping: &Mapping, build_id: &[u8]) {
        let key = mapping.key();
        let fields = Fields::default().halves(&[task.pid, task.tid]).words(&[
            mapping.start,
            mapping.end - mapping.start,
            mapping.offset,
        ]);
        let (fields, identity) = if build_id.is_empty() {
            (
                fields
                    .halves(&[key.device.0, key.device.1])
                    .words(&[key.inode, key.generation.into()]),
                0,
            )
        } else {
            (
                fields.halves(&[build_id.len() as u32]).padded(build_id, 20),
                abi::PERF_RECORD_MISC_MMAP_BUILD_ID,
            )
        };
        let fields = fields
            .halves(&[
                (libc::PROT_READ | libc::PROT_EXEC) as u32,
                libc::MAP_PRIVATE as u32,
            ])
            .text(&key.path[..key.path.len().min(libc::PATH_MAX as usize - 1)]);
        self.sideband(
            abi::PERF_RECORD_MMAP2,
            abi::PERF_RECORD_MISC_USER | identity,
            fields,
            task,
            time,
        );
    }

    /// One mapping for the kernel and all that lies above it, whose symbols are in the same list.
    pub fn kernel_mmap(&mut self, name: &str, text: u64) {
        let fields = Fields::default()
            .halves(&[u32::MAX, 0])
            .words(&[text, u64::MAX - text, text])
            .text(name);
        self.sideband(
            abi::PERF_RECORD_MMAP,
            abi::PERF_RECORD_MISC_KERNEL,
            fields,
            TaskId::default(),
            0,
        );
    }

    pub fn lost_samples(&mut self, count: u64) {
        self.sideband(
            abi::PERF_RECORD_LOST_SAMPLES,
            0,
            Fields::default().words(&[count]),
            TaskId::default(),
            0,
        );
    }

    pub fn sample(
        &mut self,
        id: u64,
        sample: &Sample<'_>,
        callchain: &[u64],
        branch_sample_type: u64,
        trace: &[u8],
    ) {
        let mut fields = Fields::default()
            .words(&[id, callchain.get(1).copied().unwrap_or(0)])
            .halves(&[sample.task.pid, sample.task.tid])
            .words(&[sample.time, sample.period, callchain.len() as u64])
            .words(callchain);
        if branch_sample_type != 0 {
            let stack = &sample.branch_stack;
            let has_index = branch_sample_type & u64::from(abi::PERF_SAMPLE_BRANCH_HW_INDEX) != 0;
            let index = has_index.then_some(stack.hardware_index.unwrap_or(u64::MAX));
            fields = fields
                .words(&[stack.entries.len() as u64])
                .words(index.as_slice());
            fields.0.extend(stack.entries.as_flattened().as_flattened());
        }
        // A stack that the agent made deeper takes its room from the oldest trace.
        let room = MAX_RECORD_BYTES - 16 - fields.0.len();
        let trace = &trace[trace.len().saturating_sub(room)..];
        // Zeros are PAD packets. They go in front, since a trace may end in mid-packet.
        let size = trace.len().next_multiple_of(8);
        let fields = fields
            .words(&[size as u64])
            .padded(&[], size - trace.len())
            .padded(trace, trace.len());
        let mode = if sample.kernel_stack.is_empty() {
            abi::PERF_RECORD_MISC_USER
        } else {
            abi::PERF_RECORD_MISC_KERNEL
        };
        self.write(fields.record(abi::PERF_RECORD_SAMPLE, mode));
    }

    fn sideband(&mut self, kind: u32, misc: u32, fields: Fields, task: TaskId, time: u64) {
        self.write(
            fields
                .halves(&[task.pid, task.tid])
                .words(&[time, SAMPLE_ID])
                .record(kind, misc),
        );
    }

    pub fn write(&mut self, record: Fields) {
        self.size += record.0.len() as u64;
        if self.result.is_ok() {
            self.result = self.out.write_all(&record.0);
        }
    }
}
