//! The header of a file, and the sections that it points to.

use std::fs::File;
use std::io::{IsTerminal, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, bail, ensure};

use super::attr::Attr;
use super::description::Description;
use super::features;
use super::input::{Extent, Input};
use crate::record::{ByteOrder, Cursor};

/// The magic number and the header's size. In pipe mode that is the whole header.
const PREFIX_SIZE: u64 = 16;
/// The size of `struct perf_file_header` up to its features, which the oldest files lack.
const SIZE_WITHOUT_FEATURES: u64 = 72;
/// The size of `struct perf_file_section`.
const POINTER_SIZE: u64 = 16;
/// The size of `struct perf_trace_event_type`.
const EVENT_TYPE_SIZE: usize = 72;

/// A file that is positioned at its first record.
pub struct Opened {
    pub input: Input,
    pub description: Description,
    /// Whether most of the records are in other files of its folder.
    pub has_parts: bool,
}

pub fn open(mut file: File) -> Result<Opened> {
    ensure!(
        !file.is_terminal(),
        "it is a terminal, not a perf.data file"
    );
    let mut prefix = Vec::new();
    (&file).take(PREFIX_SIZE).read_to_end(&mut prefix)?;
    ensure!(!prefix.is_empty(), "it is empty, not a perf.data file");
    let mut description = Description::default();
    description.order = match prefix.first_chunk() {
        Some(b"PERFILE2") => ByteOrder::Little,
        Some(b"2ELIFREP") => ByteOrder::Big,
        _ => bail!("it is not a perf.data file: it does not begin with PERFILE2"),
    };
    let order = description.order;
    let header_size = order
        .u64(&mut Cursor(&prefix[8..]))
        .context("its header is cut short")?;
    if header_size == PREFIX_SIZE {
        return Ok(Opened {
            input: Input::new(file, order, PREFIX_SIZE, Extent::Open),
            description,
            has_parts: false,
        });
    }
    if !file.metadata()?.is_file() {
        // The sections are found by offset, which a pipe cannot do.
        let mut copy = tempfile::tempfile().context("creating a temporary copy")?;
        std::io::copy(&mut prefix.chain(file), &mut copy).context("writing a temporary copy")?;
        file = copy;
    }

    let sections = Sections {
        file: &file,
        len: file.metadata()?.len(),
        order,
    };
    let size = SIZE_WITHOUT_FEATURES
        + if header_size > SIZE_WITHOUT_FEATURES {
            8
        } else {
            0
        };
    let header = sections
        .read(PREFIX_SIZE..size)
        .context("its header is cut short")?;
    let mut header = Cursor(&header);
    let (entry_size, attrs) = (order.u64(&mut header)?, sections.pointer(&mut header)?);
    let (data, event_types) = (
        sections.pointer(&mut header)?,
        sections.pointer(&mut header)?,
    );
    let present = feature_bits(order.u64(&mut header).unwrap_or(0), order);

    sections.events(attrs, entry_size, &mut description)?;
    for entry in sections
        .read(event_types)
        .unwrap_or_default()
        .chunks(EVENT_TYPE_SIZE)
    {
        description.name_tracepoint(entry);
    }
    // perf notes the size of the records, and writes the features after them, when it ends.
    let extent = if data.is_empty() {
        description.origin.is_damaged = true;
        Extent::Unfinished
    } else {
        sections.features(present, data.end, &mut description);
        Extent::Until(data.end)
    };
    ensure!(data.start >= size, "its header is damaged");
    file.seek(SeekFrom::Start(data.start.min(sections.len)))?;
    Ok(Opened {
        input: Input::new(file, order, data.start, extent),
        description,
        has_parts: present >> features::DIR_FORMAT & 1 != 0,
    })
}

/// The bitmap is made of `long`s, so a 32-bit big-endian machine has the halves the other way round.
fn feature_bits(word: u64, order: ByteOrder) -> u64 {
    let is_likely = |bits: u64| bits >> features::HOSTNAME & 1 != 0;
    match word.rotate_left(32) {
        turned if order == ByteOrder::Big && !is_likely(word) && is_likely(turned) => turned,
        _ => word,
    }
}

struct Sections<'a> {
    file: &'a File,
    len: u64,
    order: ByteOrder,
}

impl Sections<'_> {
    fn events(
        &self,
        attrs: Range<u64>,
        entry_size: u64,
        description: &mut Description,
    ) -> Result<()> {
        let attrs = self
            .read(attrs)
            .context("its list of events is cut short")?;
        ensure!(
            entry_size > POINTER_SIZE
                && !attrs.is_empty()
                && (attrs.len() as u64).is_multiple_of(entry_size),
            "its list of events is damaged"
        );
        // Lists that overlap could be made to take far longer than the file is large.
        let mut room = self.len;
        for entry in attrs.chunks_exact(entry_size as usize) {
            let (attr, ids) = entry.split_at(entry.len() - POINTER_SIZE as usize);
            let ids = self
                .pointed_to(ids)
                .context("its list of event IDs is cut short")?;
            room = room
                .checked_sub(ids.len() as u64)
                .context("its list of event IDs is damaged")?;
            description.add_event(Attr::new(attr, self.order)?, &ids)?;
        }
        Ok(())
    }

    /// A table at `start` points to each feature that is `present`.
    fn features(&self, present: u64, start: u64, description: &mut Description) {
        for feature in features::USED
            .into_iter()
            .filter(|feature| present >> feature & 1 != 0)
        {
            let position = u64::from((present & ((1 << feature) - 1)).count_ones());
            let entry = start.saturating_add(POINTER_SIZE * position);
            let read = self
                .read(entry..entry.saturating_add(POINTER_SIZE))
                .and_then(|pointer| self.pointed_to(&pointer))
                .and_then(|bytes| Ok(description.feature(feature, &bytes)?));
            description.origin.is_damaged |= read.is_err();
        }
    }

    /// Reads a `struct perf_file_section`.
    fn pointer(&self, fields: &mut Cursor<'_>) -> Result<Range<u64>> {
        let (offset, size) = (self.order.u64(fields)?, self.order.u64(fields)?);
        Ok(offset..offset.saturating_add(size))
    }

    fn pointed_to(&self, pointer: &[u8]) -> Result<Vec<u8>> {
        self.read(self.pointer(&mut Cursor(pointer))?)
    }

    fn read(&self, range: Range<u64>) -> Result<Vec<u8>> {
        ensure!(
            range.end <= self.len,
            "the file ends before byte {}",
            range.end
        );
        let mut bytes = vec![0; (range.end - range.start) as usize];
        self.file.read_exact_at(&mut bytes, range.start)?;
        Ok(bytes)
    }
}
