//! The records of a file: the kernel's, put in time order, and those that perf adds.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Take};

use anyhow::{Context, Result, bail};

use super::{Origin, attr, features, header};
use crate::record::{
    AuxQueue, Cursor, Events, Header, Malformed, Orderer, Record, TracePiece, TscClock,
};

// `enum perf_user_event_type` in tools/lib/perf/include/perf/event.h.
const HEADER_ATTR: u32 = 64;
const HEADER_TRACING_DATA: u32 = 66;
const FINISHED_ROUND: u32 = 68;
const ID_INDEX: u32 = 69;
const AUXTRACE_INFO: u32 = 70;
const AUXTRACE: u32 = 71;
const TIME_CONV: u32 = 79;
const HEADER_FEATURE: u32 = 80;
const COMPRESSED: u32 = 81;
const COMPRESSED2: u32 = 83;

/// Where a file marks no rounds, one is assumed after this many bytes, so that memory stays bounded.
const LONGEST_ROUND: usize = 128 << 20;

/// How reading went.
#[derive(Debug, Default)]
pub struct Ending {
    /// Why the records ended early, and where.
    pub damage: Option<anyhow::Error>,
    /// How many damaged records were skipped, and what was wrong with the first.
    pub skipped: Option<(u64, Malformed)>,
    /// The kind of hardware trace that was left out because it cannot be decoded.
    pub unsupported_trace: Option<&'static str>,
}

impl Ending {
    fn skip(&mut self, error: Malformed) {
        self.skipped.get_or_insert((0, error)).0 += 1;
    }
}

/// An open perf.data file or pipe.
pub struct PerfData {
    input: Take<BufReader<File>>,
    position: u64,
    end: Option<u64>,
    events: Events,
    origin: Origin,
    orderer: Orderer,
    round_bytes: usize,
    ending: Ending,
}

impl PerfData {
    /// Reads the header.
    pub fn open(file: File) -> Result<Self> {
        let header::Opened {
            file,
            start,
            size,
            events,
            origin,
        } = header::open(file)?;
        Ok(Self {
            input: BufReader::with_capacity(256 << 10, file).take(size.unwrap_or(u64::MAX)),
            position: start,
            end: size.map(|size| start.saturating_add(size)),
            events,
            origin,
            orderer: Orderer::default(),
            round_bytes: 0,
            ending: Ending::default(),
        })
    }

    /// The machine that the file was recorded on.
    pub fn origin(&self) -> &Origin {
        &self.origin
    }

    /// Gives `consume` every record up to the end of the file, or up to damage in it.
    pub fn read(mut self, mut consume: impl FnMut(Record<'_>)) -> Result<Ending> {
        let (mut record, mut payload) = (Vec::new(), Vec::new());
        while self.ending.damage.is_none() {
            let start = self.position;
            let outcome = match self.next(&mut record) {
                Ok(None) => break,
                Ok(Some(Header {
                    kind: COMPRESSED | COMPRESSED2,
                    ..
                })) => {
                    bail!(
                        "it is compressed, which this version cannot read; `perf inject` writes an uncompressed copy"
                    )
                }
                Ok(Some(header)) => self.handle(header, &record, &mut payload, &mut consume),
                Err(error) => Err(error),
            };
            if let Err(error) = outcome {
                self.ending.damage = Some(error.context(format!("stopped at byte {start}")));
            }
        }
        self.release(true, &mut consume);
        Ok(self.ending)
    }

    fn next(&mut self, record: &mut Vec<u8>) -> Result<Option<Header>> {
        if self.input.fill_buf()?.is_empty() && self.end.is_none_or(|end| self.position == end) {
            return Ok(None);
        }
        record.clear();
        self.append(Header::SIZE as u64, record)?;
        let header = Header::parse(record)?;
        self.append((header.size - Header::SIZE) as u64, record)?;
        Ok(Some(header))
    }

    /// Memory grows with the bytes that are really there, whatever `size` claims.
    fn append(&mut self, size: u64, into: &mut Vec<u8>) -> Result<()> {
        let mut missing = size as usize;
        while missing != 0 {
            let buffered = self.input.fill_buf()?;
            let len = buffered.len().min(missing);
            if len == 0 {
                bail!("the file is cut short");
            }
            into.extend_from_slice(&buffered[..len]);
            self.input.consume(len);
            missing -= len;
        }
        self.position += size;
        Ok(())
    }

    fn handle(
        &mut self,
        header: Header,
        record: &[u8],
        payload: &mut Vec<u8>,
        consume: &mut impl FnMut(Record<'_>),
    ) -> Result<()> {
        let mut fields = Cursor(&record[Header::SIZE..]);
        payload.clear();
        match header.kind {
            ..HEADER_ATTR => {
                match self.events.time(record) {
                    Ok(time) => self.orderer.push(time, record),
                    Err(error) => self.ending.skip(error),
                }
                self.round_bytes += record.len();
                if self.round_bytes > LONGEST_ROUND {
                    self.release(false, consume);
                }
            }
            FINISHED_ROUND => self.release(false, consume),
            HEADER_ATTR => {
                let size = Cursor(fields.0).u64()? >> 32;
                attr::add_event(&mut self.events, fields.bytes(size)?, fields.0)?;
            }
            HEADER_FEATURE => {
                features::read(fields.u64()?, fields.0, &mut self.events, &mut self.origin)?
            }
            HEADER_TRACING_DATA => self.append(fields.u32()?.into(), payload)?,
            ID_INDEX => {
                for _ in 0..fields.u64()? {
                    let (id, index, cpu, tid) =
                        (fields.u64()?, fields.u64()?, fields.u64()?, fields.u64()?);
                    let queue = queue(index as u32, cpu as u32, tid as u32);
                    self.events.route(id, queue);
                    queue
                        .tid
                        .into_iter()
                        .for_each(|tid| consume(Record::TracedThread(tid)));
                }
            }
            TIME_CONV => self.events.clock = clock(&mut fields)?,
            AUXTRACE_INFO => {
                self.trace_info(fields)
                    .context("the description of the trace is damaged")?;
                let configs: Vec<_> = self
                    .events
                    .list()
                    .iter()
                    .map(|event| event.config)
                    .collect();
                consume(Record::TraceInfo {
                    kind: fields.u64()? as u32,
                    words: fields.0.as_chunks().0,
                    configs: &configs,
                });
            }
            AUXTRACE => {
                let (size, offset, reference_tsc) = (fields.u64()?, fields.u64()?, fields.u64()?);
                let (index, tid, cpu) = (fields.u32()?, fields.u32()?, fields.u32()?);
                // The part of a piece before a cut is still good.
                let outcome = self.append(size, payload);
                if self.ending.unsupported_trace.is_none() {
                    let (queue, clock) = (queue(index, cpu, tid), self.events.clock);
                    consume(Record::Trace(TracePiece {
                        queue,
                        offset,
                        reference_tsc,
                        clock,
                        bytes: payload,
                    }));
                }
                outcome?;
            }
            _ => {}
        }
        Ok(())
    }

    /// The words of Intel PT are named in tools/perf/util/intel-pt.h.
    fn trace_info(&mut self, mut fields: Cursor<'_>) -> Result<(), Malformed> {
        self.ending.unsupported_trace = match fields.u64()? as u32 {
            1 => {
                let (_pmu_type, clock, has_clock) =
                    (fields.u64()?, clock(&mut fields)?, fields.u64()? != 0);
                self.events.clock = clock.filter(|_| has_clock);
                None
            }
            2 => Some("Intel BTS"),
            3 => Some("CoreSight"),
            4 => Some("Arm SPE"),
            _ => Some("an unknown kind"),
        };
        Ok(())
    }

    fn release(&mut self, all: bool, consume: &mut impl FnMut(Record<'_>)) {
        let release = |record: &[u8]| match self.events.parse(record) {
            Ok(record) => record.into_iter().for_each(&mut *consume),
            Err(error) => self.ending.skip(error),
        };
        if all {
            self.orderer.finish(release);
        } else {
            self.orderer.end_round(release);
            consume(Record::Round);
        }
        self.round_bytes = 0;
    }
}

fn queue(index: u32, cpu: u32, tid: u32) -> AuxQueue {
    let known = |id| (id != u32::MAX).then_some(id);
    AuxQueue {
        index,
        cpu: known(cpu),
        tid: known(tid),
    }
}

fn clock(fields: &mut Cursor<'_>) -> Result<Option<TscClock>, Malformed> {
    Ok(TscClock::new(
        fields.u64()? as u16,
        fields.u64()? as u32,
        fields.u64()?,
    ))
}
