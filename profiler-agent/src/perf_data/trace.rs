//! The records that perf adds for hardware trace.

use anyhow::{Context, Result};

use super::description::Description;
use super::input::Input;
use super::reader::SORTING;
use super::sorter::Sorter;
use super::spe::{self, Spe};
use crate::record::{AuxQueue, ByteOrder, Cursor, Malformed, Record, TracePiece, TscClock};

#[derive(Default)]
pub struct Trace {
    /// The kind of trace that is left out because it cannot be decoded.
    pub unsupported: Option<&'static str>,
    pub spe: Option<Spe>,
    payload: Vec<u8>,
}

impl Trace {
    /// `AUXTRACE_INFO`. The words of Intel PT are named in tools/perf/util/intel-pt.h.
    pub fn info(
        &mut self,
        mut fields: Cursor<'_>,
        about: &mut Description,
        consume: &mut impl FnMut(Record<'_>),
    ) -> Result<()> {
        let order = about.order;
        let (kind, _padding) = (order.u32(&mut fields)?, fields.u32()?);
        let words = fields.0.as_chunks().0.iter();
        let words: Vec<_> = words.map(|word| order.word(*word).to_le_bytes()).collect();
        self.unsupported = match kind {
            1 => {
                let mut read = || -> Result<_, Malformed> {
                    let (_pmu_type, clock) = (fields.u64()?, clock(&mut fields, order)?);
                    Ok(clock.filter(|_| fields.u64().is_ok_and(|has_clock| has_clock != 0)))
                };
                about.events.clock = read().context("the description of the trace is damaged")?;
                None
            }
            2 => Some("Intel BTS"),
            3 => None,
            spe::KIND => {
                self.spe = Some(Spe::new(&words, about));
                None
            }
            _ => Some("an unknown kind"),
        };
        let configs: Vec<_> = about
            .events
            .list()
            .iter()
            .map(|event| event.config)
            .collect();
        consume(Record::TraceInfo {
            kind,
            words: &words,
            configs: &configs,
        });
        Ok(())
    }

    /// `AUXTRACE`, whose trace is next in `input`.
    pub fn piece(
        &mut self,
        mut fields: Cursor<'_>,
        input: &mut Input,
        about: &Description,
        sorter: &mut Sorter,
        consume: &mut impl FnMut(Record<'_>),
    ) -> Result<()> {
        let mut word = || about.order.u64(&mut fields);
        let (size, offset, reference_tsc) = (word()?, word()?, word()?);
        let mut half = || about.order.u32(&mut fields);
        let (index, tid, cpu) = (half()?, half()?, half()?);
        if self.unsupported.is_some() {
            return input.payload(size, |_| {});
        }
        self.payload.clear();
        // The part of a piece before a cut is still good.
        let outcome = input.payload(size, |bytes| self.payload.extend(bytes));
        let piece = TracePiece {
            queue: queue(index, cpu, tid),
            offset,
            reference_tsc,
            clock: about.events.clock,
            bytes: &self.payload,
        };
        match &mut self.spe {
            Some(spe) => spe.push(&piece, sorter).context(SORTING)?,
            None => consume(Record::Trace(piece)),
        }
        outcome
    }
}

/// `ID_INDEX`. Its newer form adds a second array, which says whose guest each ID belongs to.
pub fn id_index(
    mut fields: Cursor<'_>,
    about: &mut Description,
    consume: &mut impl FnMut(Record<'_>),
) -> Result<(), Malformed> {
    let order = about.order;
    let count = order.u64(&mut fields)?;
    let entries = fields.words(count.saturating_mul(4))?.as_chunks::<4>().0;
    let machines = fields
        .words(count * 2)
        .unwrap_or_default()
        .as_chunks::<2>()
        .0;
    for (position, entry) in entries.iter().enumerate() {
        let [id, index, cpu, tid] = entry.map(|word| order.word(word));
        if machines
            .get(position)
            .is_none_or(|[machine_pid, _]| *machine_pid == [0; 8])
        {
            let queue = queue(index as u32, cpu as u32, tid as u32);
            about.events.route(id, queue);
            if let Some(tid) = queue.tid {
                consume(Record::TracedThread(tid));
            }
        }
    }
    Ok(())
}

/// The start of `TIME_CONV`.
pub fn clock(fields: &mut Cursor<'_>, order: ByteOrder) -> Result<Option<TscClock>, Malformed> {
    let mut word = || order.u64(fields);
    Ok(TscClock::new(word()? as u16, word()? as u32, word()?))
}

fn queue(index: u32, cpu: u32, tid: u32) -> AuxQueue {
    let known = |id| (id != u32::MAX).then_some(id);
    AuxQueue {
        index,
        cpu: known(cpu),
        tid: known(tid),
    }
}
