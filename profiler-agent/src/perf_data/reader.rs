//! Opens a recording, and routes each of its records.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::fs::{File, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};

use super::delivery::Delivery;
use super::description::Description;
use super::input::{Extent, Input};
use super::sorter::Sorter;
use super::trace::{self, Trace};
use super::{Origin, features, folder, header, kind};
use crate::record::{ByteOrder, Cursor, Header, Malformed, Record};

/// The parts of a folder are read in turns of this size. A ring's records are in time order, except
/// for the few that an interrupt puts ahead of the one that it interrupted.
const TURN_BYTES: usize = 128 << 10;

pub const SORTING: &str = "sorting its records in a temporary file (TMPDIR says where)";

/// How reading went.
#[derive(Debug, Default)]
pub struct Ending {
    /// Why the records ended early, and where.
    pub damage: Option<anyhow::Error>,
    /// How many damaged records were skipped, and what was wrong with the first.
    pub skipped: Option<(u64, Malformed)>,
    /// The kind of hardware trace that was left out because it cannot be decoded.
    pub unsupported_trace: Option<&'static str>,
    /// Whether copied stacks were not unwound, because their registers are not understood.
    pub foreign_registers: bool,
}

/// An open perf.data file, pipe or folder.
pub struct PerfData {
    input: Input,
    /// The other files of a folder, with their names.
    parts: Vec<(String, Input)>,
    router: Router,
}

impl PerfData {
    /// Reads the header of a file or pipe.
    pub fn open(file: File) -> Result<Self> {
        Self::open_in(file, None)
    }

    /// Reads the header of a file, or of a folder that `perf record` made.
    pub fn open_path(path: &Path) -> Result<Self> {
        if path.is_dir() {
            let header = path.join(folder::HEADER);
            ensure!(
                header.is_file(),
                "it is a folder with no `data` in it, not a perf.data file"
            );
            return Self::open_in(File::open(header)?, Some(path));
        }
        let path_in_full = std::path::absolute(path)?;
        let folder = path_in_full
            .parent()
            .filter(|_| path.ends_with(folder::HEADER));
        Self::open_in(File::open(path)?, folder)
    }

    fn open_in(file: File, folder: Option<&Path>) -> Result<Self> {
        let header::Opened {
            mut input,
            description,
            has_parts,
        } = header::open(file)?;
        let mut router = Router {
            about: description,
            ..Router::default()
        };
        router.about.origin.kcore = folder.and_then(folder::kcore);
        // A pipe's header is its first records.
        while let Some(kind::HEADER_ATTR | kind::HEADER_FEATURE) = input.next_kind()
            && router.step(&mut input, None, &mut |_| {})?.is_some()
        {}

        let mut parts = Vec::new();
        if has_parts {
            let folder = folder.context(
                "it is only the header of a `perf record --threads` folder: give the folder",
            )?;
            let numbers = folder::parts(folder)?;
            if let Some(missing) = (0..=numbers.last().map_or(0, |last| *last))
                .find(|number| numbers.binary_search(number).is_err())
            {
                router.damage = Some(anyhow!("{} is missing", folder::part_name(missing)));
            }
            for name in numbers.into_iter().map(folder::part_name) {
                let file = File::open(folder.join(&name)).with_context(|| name.clone())?;
                parts.push((name, Input::new(file, router.about.order, 0, Extent::Open)));
            }
        }
        Ok(Self {
            input,
            parts,
            router,
        })
    }

    /// The machine that the file was recorded on.
    pub fn origin(&self) -> &Origin {
        &self.router.about.origin
    }

    /// Whether `file` is one of those that are read.
    pub fn reads(&self, file: &Metadata) -> bool {
        let inputs = self
            .parts
            .iter()
            .map(|(_, input)| input)
            .chain([&self.input]);
        inputs
            .filter_map(|input| input.metadata().ok())
            .any(|input| (input.dev(), input.ino()) == (file.dev(), file.ino()))
    }

    /// Asks for a sample of each member of a group whose leader read it, as `perf script` gives.
    pub fn split_groups(&mut self) {
        self.router.delivery.splits_groups = true;
    }

    /// Gives `consume` every record up to the end of the file, or up to damage in it.
    pub fn read(mut self, mut consume: impl FnMut(Record<'_>)) -> Result<Ending> {
        let (router, consume) = (&mut self.router, &mut consume);
        router.heeds_rounds = self.parts.is_empty();
        while router.step(&mut self.input, None, consume)?.is_some() {}
        router.merge(&mut self.parts, consume)?;
        if let Some(spe) = &mut router.trace.spe {
            let flushed = spe.flush(router.about.events.clock, &mut router.sorter);
            flushed.context(SORTING)?;
        }
        router.release_until(u64::MAX, consume)?;
        if let Some(spe) = router.trace.spe.take() {
            consume(Record::SpeLosses(spe.finish()));
        }
        router.delivery.finish(&router.about, consume);
        Ok(Ending {
            damage: self.router.damage,
            skipped: self.router.delivery.skipped,
            unsupported_trace: self.router.trace.unsupported,
            foreign_registers: self.router.about.events.foreign_registers,
        })
    }
}

#[derive(Default)]
struct Router {
    about: Description,
    sorter: Sorter,
    delivery: Delivery,
    trace: Trace,
    /// False in a folder, where no one file's rounds cover all rings.
    heeds_rounds: bool,
    /// The first place at which a file ended early.
    damage: Option<anyhow::Error>,
}

impl Router {
    /// Reads the parts of a folder side by side, always from the one that is furthest behind.
    fn merge(
        &mut self,
        parts: &mut [(String, Input)],
        consume: &mut impl FnMut(Record<'_>),
    ) -> Result<()> {
        self.sorter.expect_rounds();
        // For each part: a time that it has left a whole turn behind, and its newest time.
        let mut behind: BinaryHeap<_> = (0..parts.len())
            .map(|index| Reverse((0, index, 0)))
            .collect();
        let mut turns = 0;
        while let Some(Reverse((complete, index, passed))) = behind.pop() {
            turns += 1;
            if turns % parts.len() == 0 {
                self.release_until(complete, consume)?;
            }
            let ((name, input), mut newest, mut bytes) = (&mut parts[index], passed, 0);
            while bytes < TURN_BYTES
                && let Some((time, size)) = self.step(input, Some(name), consume)?
            {
                (newest, bytes) = (time.max(newest), bytes + size);
            }
            if bytes >= TURN_BYTES {
                behind.push(Reverse((passed, index, newest)));
            }
        }
        Ok(())
    }

    /// Routes one record, and returns its time and size. Damage only ends its own file.
    fn step(
        &mut self,
        input: &mut Input,
        name: Option<&str>,
        consume: &mut impl FnMut(Record<'_>),
    ) -> Result<Option<(u64, usize)>> {
        if input.is_damaged {
            return Ok(None);
        }
        let damage = match input.next() {
            Ok(None) => return Ok(None),
            Ok(Some((header, record))) => match header.kind {
                ..kind::HEADER_ATTR => {
                    return Ok(Some((self.kernel_record(record, consume)?, header.size)));
                }
                kind::FINISHED_ROUND if self.heeds_rounds && self.trace.spe.is_none() => {
                    let limit = self.sorter.next_round();
                    self.release_until(limit, consume)?;
                    consume(Record::Round);
                    return Ok(Some((0, header.size)));
                }
                // Without its event, no record can be trusted to have been read rightly.
                kind::HEADER_ATTR => {
                    return self
                        .about
                        .take(header, record)
                        .map(|()| Some((0, header.size)));
                }
                _ => {
                    // What follows the record takes its place in the input's buffer.
                    let record = record.to_vec();
                    match self.perf_record(header, &record, input, consume) {
                        Ok(()) => return Ok(Some((0, header.size))),
                        Err(damage) => damage,
                    }
                }
            },
            Err(damage) => damage,
        };
        input.is_damaged = true;
        let of_part = name.map(|name| format!(" of {name}")).unwrap_or_default();
        let place = format!("stopped at byte {}{of_part}", input.record_start);
        self.damage.get_or_insert(damage.context(place));
        Ok(None)
    }

    /// Returns the record's time.
    fn kernel_record(
        &mut self,
        record: &mut [u8],
        consume: &mut impl FnMut(Record<'_>),
    ) -> Result<u64> {
        let events = &self.about.events;
        let readable = match self.about.order {
            ByteOrder::Little => Ok(()),
            ByteOrder::Big => events.make_little_endian(record),
        };
        match readable.and_then(|()| events.time(record)) {
            Err(error) => self.delivery.skip(error),
            Ok(_) if self.about.is_untimed => {
                self.about.settle();
                self.delivery.add(record, &self.about, consume);
            }
            Ok(time) => {
                // Some tools write all ones for a time that they do not know.
                let time = if time == u64::MAX { 0 } else { time };
                self.sorter.push(time, record).context(SORTING)?;
                return Ok(time);
            }
        }
        Ok(0)
    }

    fn perf_record(
        &mut self,
        header: Header,
        record: &[u8],
        input: &mut Input,
        consume: &mut impl FnMut(Record<'_>),
    ) -> Result<()> {
        let (about, mut fields) = (&mut self.about, Cursor(&record[Header::SIZE..]));
        match header.kind {
            kind::HEADER_TRACING_DATA => {
                input.payload(about.order.u32(&mut fields)?.into(), |_| {})?
            }
            kind::HEADER_BUILD_ID => {
                if let Some((path, id)) = features::build_id(header, record)? {
                    consume(Record::BuildId { path, id });
                }
            }
            kind::ID_INDEX => trace::id_index(fields, about, consume)?,
            kind::TIME_CONV => about.events.clock = trace::clock(&mut fields, about.order)?,
            kind::AUXTRACE_INFO => self.trace.info(fields, about, consume)?,
            kind::AUXTRACE => self
                .trace
                .piece(fields, input, about, &mut self.sorter, consume)?,
            _ => about.take(header, record)?,
        }
        Ok(())
    }

    fn release_until(&mut self, limit: u64, consume: &mut impl FnMut(Record<'_>)) -> Result<()> {
        self.about.settle();
        let release = |record: &[u8]| match &mut self.trace.spe {
            Some(spe) => spe.deliver(record, &mut self.delivery, &self.about, consume),
            None => self.delivery.add(record, &self.about, consume),
        };
        self.sorter.release_until(limit, release).context(SORTING)
    }
}
