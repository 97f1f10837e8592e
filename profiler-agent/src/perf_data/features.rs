//! The feature sections, which describe the recording and its machine.

use foldhash::HashMap;
use perf_event_open_sys::bindings as abi;

use crate::record::{Cursor, Events, Header, Malformed, split};
use crate::text::printable;

const BUILD_ID: u64 = 2;
const EVENT_DESC: u64 = 12;
/// The features that are read.
pub const USED: [u64; 2] = [BUILD_ID, EVENT_DESC];

/// What a file says about the machine that it was recorded on.
#[derive(Clone, Debug, Default)]
pub struct Origin {
    /// The build ID of each recorded path. The kernel's path is `[kernel.kallsyms]`.
    pub build_ids: HashMap<Box<[u8]>, Box<[u8]>>,
    /// Whether a part of this is missing, because the file is damaged or was not finished.
    pub is_damaged: bool,
}

/// Takes what is useful from the feature numbered `feature`.
pub fn read(
    feature: u64,
    section: &[u8],
    events: &mut Events,
    origin: &mut Origin,
) -> Result<(), Malformed> {
    match feature {
        BUILD_ID => {
            split(section).try_for_each(|(header, record)| build_id(header, record, origin))
        }
        EVENT_DESC => event_names(Cursor(section), events),
        _ => Ok(()),
    }
}

/// `struct perf_record_header_build_id`.
fn build_id(header: Header, record: &[u8], origin: &mut Origin) -> Result<(), Malformed> {
    const HAS_SIZE: u32 = 1 << 15;
    let mut fields = Cursor(&record[Header::SIZE..]);
    let (_pid, id) = (fields.u32()?, fields.bytes(24)?);
    let size = if header.misc & HAS_SIZE != 0 {
        id[20].min(20)
    } else {
        20
    };
    // perf names the kernel by its vmlinux file if it found one.
    let path = match (header.mode(), fields.text()) {
        (abi::PERF_RECORD_MISC_KERNEL, path)
            if memchr::memmem::find(path, b"vmlinux").is_some() =>
        {
            b"[kernel.kallsyms]"
        }
        (_, path) => path,
    };
    origin
        .build_ids
        .insert(path.into(), id[..size.into()].into());
    Ok(())
}

fn event_names(mut fields: Cursor<'_>, events: &mut Events) -> Result<(), Malformed> {
    let (count, attr_size) = (fields.u32()?, fields.u32()?);
    for event in events.list().iter_mut().take(count as usize) {
        fields.bytes(attr_size.into())?;
        let (ids, name_size) = (fields.u32()?, fields.u32()?);
        event.name = printable(Cursor(fields.bytes(name_size.into())?).text());
        fields.words(ids.into())?;
    }
    Ok(())
}
