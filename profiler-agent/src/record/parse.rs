//! The kernel's records (`enum perf_event_type` in `linux/perf_event.h`), other than samples.

use perf_event_open_sys::bindings as abi;

use super::{
    Address, AuxFragment, ByteOrder, Cursor, Events, Layout, Malformed, Mmap, Record, TaskId,
};

/// `struct perf_event_header`.
#[derive(Clone, Copy, Debug)]
pub struct Header {
    /// `PERF_RECORD_*`.
    pub kind: u32,
    /// `PERF_RECORD_MISC_*` bits.
    pub misc: u32,
    /// The size of the record, with this header.
    pub size: usize,
}

impl Header {
    /// The size of a header.
    pub const SIZE: usize = 8;

    /// Reads the header at the start of `record`.
    pub fn parse(record: &[u8]) -> Result<Self, Malformed> {
        let header = ByteOrder::Little.header(record)?;
        if header.size < Self::SIZE {
            Err(Malformed::TooShort)
        } else {
            Ok(header)
        }
    }

    fn has(&self, flag: u32) -> bool {
        self.misc & flag != 0
    }

    /// The privilege level that the record is about: a `PERF_RECORD_MISC_*` mode.
    pub fn mode(&self) -> u32 {
        self.misc & abi::PERF_RECORD_MISC_CPUMODE_MASK
    }
}

/// Splits the content of a ring into records.
pub fn split(mut ring: &[u8]) -> impl Iterator<Item = (Header, &[u8])> {
    std::iter::from_fn(move || {
        let header = Header::parse(ring).ok()?;
        Some((header, ring.split_off(..header.size)?))
    })
}

/// `struct sample_id`, which ends every record but a sample.
#[derive(Default)]
struct Trailer {
    task: Option<TaskId>,
    time: u64,
    cpu: Option<u32>,
}

impl Trailer {
    fn parse(layout: &Layout, body: &[u8]) -> Result<Self, Malformed> {
        if !layout.sample_id_all {
            return Ok(Self::default());
        }
        let mut fields = Cursor(&body[layout.trailer_start(body)?..]);
        let task = layout
            .has(abi::PERF_SAMPLE_TID)
            .then(|| task(&mut fields))
            .transpose()?;
        let time = if layout.has(abi::PERF_SAMPLE_TIME) {
            fields.u64()?
        } else {
            0
        };
        fields.words(layout.count(abi::PERF_SAMPLE_ID | abi::PERF_SAMPLE_STREAM_ID))?;
        let cpu = layout
            .has(abi::PERF_SAMPLE_CPU)
            .then(|| fields.u32())
            .transpose()?;
        Ok(Self { task, time, cpu })
    }
}

impl Events {
    /// The time of a kernel record, which is all that ordering needs.
    pub fn time(&self, record: &[u8]) -> Result<u64, Malformed> {
        let (header, body) = (Header::parse(record)?, &record[Header::SIZE..]);
        if header.kind != abi::PERF_RECORD_SAMPLE {
            return Ok(Trailer::parse(&self.of_trailer(body, ByteOrder::Little), body)?.time);
        }
        let layout = &self.of_sample(body, ByteOrder::Little)?.0.layout;
        let mut fields = Cursor(body);
        fields.words(
            layout.count(abi::PERF_SAMPLE_IDENTIFIER | abi::PERF_SAMPLE_IP | abi::PERF_SAMPLE_TID),
        )?;
        if layout.has(abi::PERF_SAMPLE_TIME) {
            fields.u64()
        } else {
            Ok(0)
        }
    }

    /// Parses a kernel record. Kinds that no stage uses give `None`.
    pub fn parse<'a>(&'a self, record: &'a [u8]) -> Result<Option<Record<'a>>, Malformed> {
        let (header, body) = (Header::parse(record)?, &record[Header::SIZE..]);
        if header.kind == abi::PERF_RECORD_SAMPLE {
            return self.sample(header, body).map(Some);
        }
        let Trailer {
            task: current,
            time,
            cpu,
        } = Trailer::parse(&self.of_trailer(body, ByteOrder::Little), body)?;
        let mut fields = Cursor(body);
        let switch = |to| cpu.map(|cpu| Record::Switch { cpu, time, to });
        let leaves = header.has(abi::PERF_RECORD_MISC_SWITCH_OUT);
        Ok(match header.kind {
            abi::PERF_RECORD_MMAP | abi::PERF_RECORD_MMAP2 => {
                self.mmap(header, fields, time)?.map(Record::Mmap)
            }
            abi::PERF_RECORD_COMM => {
                let (task, exec) = (
                    task(&mut fields)?,
                    header.has(abi::PERF_RECORD_MISC_COMM_EXEC),
                );
                Some(Record::Comm {
                    task,
                    time,
                    name: fields.text(),
                    exec,
                })
            }
            abi::PERF_RECORD_FORK | abi::PERF_RECORD_EXIT => {
                let (pid, parent_pid, tid, parent_tid) =
                    (fields.u32()?, fields.u32()?, fields.u32()?, fields.u32()?);
                let (task, parent) = (
                    TaskId { pid, tid },
                    TaskId {
                        pid: parent_pid,
                        tid: parent_tid,
                    },
                );
                let is_new = !header.has(abi::PERF_RECORD_MISC_FORK_EXEC);
                Some(match header.kind {
                    abi::PERF_RECORD_FORK => Record::Fork {
                        task,
                        parent,
                        time,
                        is_new,
                    },
                    _ => Record::Exit(task),
                })
            }
            abi::PERF_RECORD_LOST => Some(Record::Lost(u64::from_le_bytes(fields.words(2)?[1]))),
            abi::PERF_RECORD_LOST_SAMPLES => Some(Record::Lost(fields.u64()?)),
            abi::PERF_RECORD_KSYMBOL => {
                let (start, len, flags) = (fields.u64()?, fields.u32()?, fields.u32()? >> 16);
                let name =
                    (flags & abi::PERF_RECORD_KSYMBOL_FLAGS_UNREGISTER == 0).then(|| fields.text());
                Some(Record::KernelSymbol {
                    range: start..start.saturating_add(len.into()),
                    name,
                })
            }
            abi::PERF_RECORD_TEXT_POKE => {
                let (address, lengths) = (fields.u64()?, fields.u32()?);
                let (old, new) = (
                    fields.bytes((lengths & 0xffff).into())?,
                    fields.bytes((lengths >> 16).into())?,
                );
                Some(Record::TextPoke {
                    time,
                    address,
                    old,
                    new,
                })
            }
            abi::PERF_RECORD_AUX => {
                let (offset, size, flags) = (fields.u64()?, fields.u64()?, fields.u64()?);
                // The offset in an overwrite buffer is that of the end.
                let starts = flags & u64::from(abi::PERF_AUX_FLAG_OVERWRITE) == 0;
                Some(Record::Aux(AuxFragment {
                    end: offset.wrapping_add(size * u64::from(starts)),
                    size,
                    flags,
                    time,
                    cpu,
                    task: current,
                }))
            }
            abi::PERF_RECORD_AUX_OUTPUT_HW_ID => {
                let hardware_id = fields.u64()?;
                cpu.map(|cpu| Record::TraceSource { cpu, hardware_id })
            }
            abi::PERF_RECORD_SWITCH_CPU_WIDE if leaves => switch(Some(task(&mut fields)?)),
            abi::PERF_RECORD_SWITCH if leaves => switch(None),
            abi::PERF_RECORD_SWITCH | abi::PERF_RECORD_SWITCH_CPU_WIDE => switch(current),
            // An exec that starts a trace is not preceded by a switch.
            abi::PERF_RECORD_ITRACE_START => switch(Some(task(&mut fields)?)),
            _ => None,
        })
    }

    /// The thread, the cookie and the user frames of a `PERF_RECORD_CALLCHAIN_DEFERRED`.
    pub fn deferred_frames<'a>(
        &self,
        record: &'a [u8],
    ) -> Result<(u32, u64, &'a [Address]), Malformed> {
        let mut fields = Cursor(record);
        fields.bytes(Header::SIZE as u64)?;
        let trailer = Trailer::parse(&self.of_trailer(fields.0, ByteOrder::Little), fields.0)?;
        let (cookie, depth) = (fields.u64()?, fields.u64()?);
        Ok((
            trailer.task.unwrap_or_default().tid,
            cookie,
            fields.words(depth)?,
        ))
    }

    /// Whether the `body` of an mmap2 record has a build ID in place of a device and an inode.
    pub(super) fn has_build_id(&self, header: Header, body: &[u8]) -> bool {
        // `perf inject` adds IDs that no event asked for. No disk has their sizes as its major number.
        header.has(abi::PERF_RECORD_MISC_MMAP_BUILD_ID)
            && (self.build_ids || matches!(body.get(32..36), Some([16 | 20, 0, 0, 0])))
    }

    fn mmap<'a>(
        &self,
        header: Header,
        mut fields: Cursor<'a>,
        time: u64,
    ) -> Result<Option<Mmap<'a>>, Malformed> {
        let has_build_id = self.has_build_id(header, fields.0);
        let pid = match header.mode() {
            abi::PERF_RECORD_MISC_GUEST_KERNEL | abi::PERF_RECORD_MISC_GUEST_USER => {
                return Ok(None);
            }
            mode => Some(task(&mut fields)?.pid).filter(|_| mode != abi::PERF_RECORD_MISC_KERNEL),
        };
        let (start, len, offset) = (fields.u64()?, fields.u64()?, fields.u64()?);
        let mut mmap = Mmap {
            pid,
            time,
            start,
            len,
            offset,
            path: &[],
            device: (0, 0),
            inode: 0,
            generation: 0,
            build_id: &[],
        };
        if header.kind == abi::PERF_RECORD_MMAP2 {
            let mut identity = Cursor(fields.bytes(24)?);
            if has_build_id {
                let size = identity.u32()? & 0xff;
                mmap.build_id = identity.bytes(size.into())?;
            } else {
                (mmap.device, mmap.inode) = ((identity.u32()?, identity.u32()?), identity.u64()?);
                mmap.generation = identity.u32()?;
            }
            let _protection_and_flags = fields.u64()?;
        }
        mmap.path = fields.text();
        Ok((!header.has(abi::PERF_RECORD_MISC_MMAP_DATA)).then_some(mmap))
    }
}

fn task(fields: &mut Cursor<'_>) -> Result<TaskId, Malformed> {
    Ok(TaskId {
        pid: fields.u32()?,
        tid: fields.u32()?,
    })
}
