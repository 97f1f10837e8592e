//! The header of a file, and the sections that it points to.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;

use anyhow::{Context, Result, bail, ensure};

use super::{Origin, attr, features};
use crate::record::{Cursor, Events};

/// The magic number and the header's size. In pipe mode that is the whole header.
const PREFIX_SIZE: u64 = 16;

/// A file that is positioned at its first record.
pub struct Opened {
    pub file: File,
    /// The offset of the first record.
    pub start: u64,
    /// The size of the records, if the writer lived to note it.
    pub size: Option<u64>,
    pub events: Events,
    pub origin: Origin,
}

pub fn open(mut file: File) -> Result<Opened> {
    let mut prefix = Vec::new();
    (&file).take(PREFIX_SIZE).read_to_end(&mut prefix)?;
    ensure!(!prefix.is_empty(), "it is empty, not a perf.data file");
    match prefix.first_chunk() {
        Some(b"PERFILE2") => {}
        Some(b"2ELIFREP") => {
            bail!("it is a big-endian perf.data file, which this version cannot read")
        }
        _ => bail!("it is not a perf.data file: it does not begin with PERFILE2"),
    }
    let (mut events, mut origin) = (Events::default(), Origin::default());
    events.build_ids = true;
    if Cursor(&prefix[8..])
        .u64()
        .context("its header is cut short")?
        == PREFIX_SIZE
    {
        return Ok(Opened {
            file,
            start: PREFIX_SIZE,
            size: None,
            events,
            origin,
        });
    }
    if !file.metadata()?.is_file() {
        // The sections are found by offset, which a pipe cannot do.
        let mut copy = tempfile::tempfile().context("creating a temporary copy")?;
        std::io::copy(&mut prefix.chain(file), &mut copy).context("writing a temporary copy")?;
        file = copy;
    }

    let header = section(&file, PREFIX_SIZE, 88).context("its header is cut short")?;
    let mut header = Cursor(&header);
    let (entry_size, attrs_offset, attrs_size) = (header.u64()?, header.u64()?, header.u64()?);
    let (start, size) = (header.u64()?, header.u64()?);
    let (_event_types, present) = (header.words(2)?, header.u64()?);

    ensure!(entry_size > 16, "its list of events is damaged");
    let attrs =
        section(&file, attrs_offset, attrs_size).context("its list of events is cut short")?;
    for entry in attrs.chunks_exact(entry_size as usize) {
        let (attr, ids) = entry.split_at(entry.len() - 16);
        let ids = pointed_to(&file, ids).context("its list of event IDs is cut short")?;
        attr::add_event(&mut events, attr, &ids)?;
    }

    // The features follow the records, so they are the first thing that a cut takes.
    for feature in features::USED
        .into_iter()
        .filter(|feature| size != 0 && present >> feature & 1 != 0)
    {
        let position = u64::from((present & ((1 << feature) - 1)).count_ones());
        let pointer = section(
            &file,
            start.saturating_add(size).saturating_add(16 * position),
            16,
        );
        let bytes = pointer.and_then(|pointer| pointed_to(&file, &pointer));
        let read =
            bytes.and_then(|bytes| Ok(features::read(feature, &bytes, &mut events, &mut origin)?));
        origin.is_damaged |= read.is_err();
    }
    origin.is_damaged |= size == 0;
    file.seek(SeekFrom::Start(start))?;
    Ok(Opened {
        file,
        start,
        size: (size != 0).then_some(size),
        events,
        origin,
    })
}

/// Reads what a `struct perf_file_section` points to.
fn pointed_to(file: &File, pointer: &[u8]) -> Result<Vec<u8>> {
    let mut pointer = Cursor(pointer);
    section(file, pointer.u64()?, pointer.u64()?)
}

fn section(file: &File, offset: u64, size: u64) -> Result<Vec<u8>> {
    ensure!(
        offset.saturating_add(size) <= file.metadata()?.len(),
        "the file ends before byte {}",
        offset.saturating_add(size)
    );
    let mut bytes = vec![0; size as usize];
    file.read_exact_at(&mut bytes, offset)?;
    Ok(bytes)
}
