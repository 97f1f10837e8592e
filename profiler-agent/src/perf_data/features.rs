//! The feature sections, which describe the recording and its machine.

use std::path::PathBuf;
use std::sync::Arc;

use foldhash::HashMap;
use perf_event_open_sys::bindings as abi;

use super::description::{Description, Named};
use crate::record::{ByteOrder, Cursor, Header, Malformed};
use crate::text::printable;

const BUILD_ID: u64 = 2;
/// Every perf writes this one.
pub const HOSTNAME: u64 = 3;
const ARCH: u64 = 6;
const EVENT_DESC: u64 = 12;
/// The records are in the files beside this one.
pub const DIR_FORMAT: u64 = 24;
/// The features that are read.
pub const USED: [u64; 3] = [BUILD_ID, ARCH, EVENT_DESC];

/// The path that stands for the kernel.
pub const KERNEL: &[u8] = b"[kernel.kallsyms]";

/// What a file says about the machine that it was recorded on.
#[derive(Clone, Debug, Default)]
pub struct Origin {
    /// The build ID of each recorded path. The kernel's path is `[kernel.kallsyms]`. A pipe gives
    /// them as [`Record::BuildId`](crate::record::Record::BuildId) instead.
    pub build_ids: HashMap<Box<[u8]>, Box<[u8]>>,
    /// Its architecture, as `uname -m` prints it.
    pub arch: Option<Arc<str>>,
    /// The copy of its kernel's code that `perf record --kcore` made. `kallsyms` and `modules` are
    /// beside it.
    pub kcore: Option<PathBuf>,
    /// Whether a part of this is missing, because the file is damaged or was not finished.
    pub is_damaged: bool,
}

impl Description {
    /// Takes what is useful from the feature numbered `feature`.
    pub fn feature(&mut self, feature: u64, section: &[u8]) -> Result<(), Malformed> {
        let (order, mut fields) = (self.order, Cursor(section));
        match feature {
            BUILD_ID => {
                while fields.0.len() >= Header::SIZE {
                    let header = order.header(fields.0)?;
                    if let Some((path, id)) = build_id(header, fields.bytes(header.size as u64)?)? {
                        self.origin.build_ids.insert(path.into(), id.into());
                    }
                }
            }
            ARCH => self.origin.arch = Some(string(&mut fields, order)?),
            EVENT_DESC => {
                let (count, attr_size) = (order.u32(&mut fields)?, order.u32(&mut fields)?);
                for position in 0..count as usize {
                    fields.bytes(attr_size.into())?;
                    let (ids, name) = (order.u32(&mut fields)?, string(&mut fields, order)?);
                    let id = fields.words(ids.into())?.first();
                    let index = id.and_then(|id| self.events.index_of(order.word(*id)));
                    self.names
                        .insert(Named::Index(index.unwrap_or(position)), name);
                }
            }
            _ => {}
        }
        Ok(())
    }
}

type PathAndId<'a> = (&'a [u8], &'a [u8]);

/// Reads a `struct perf_record_header_build_id`, unless it is about a guest, whose paths are not
/// the host's.
pub fn build_id(header: Header, record: &[u8]) -> Result<Option<PathAndId<'_>>, Malformed> {
    const HAS_SIZE: u32 = 1 << 15;
    let mut fields = Cursor(record);
    let (_header, _pid, id) = (fields.u64()?, fields.u32()?, fields.bytes(24)?);
    let size = if header.misc & HAS_SIZE != 0 {
        id[20].min(20)
    } else {
        20
    };
    let path = match (header.mode(), fields.text()) {
        (abi::PERF_RECORD_MISC_GUEST_KERNEL | abi::PERF_RECORD_MISC_GUEST_USER, _) => {
            return Ok(None);
        }
        // perf names the kernel by its vmlinux file if it found one.
        (abi::PERF_RECORD_MISC_KERNEL, path)
            if memchr::memmem::find(path, b"vmlinux").is_some() =>
        {
            KERNEL
        }
        (_, path) => path,
    };
    Ok(Some((path, &id[..size.into()])))
}

fn string(fields: &mut Cursor<'_>, order: ByteOrder) -> Result<Arc<str>, Malformed> {
    let size = order.u32(fields)?;
    Ok(printable(Cursor(fields.bytes(size.into())?).text()))
}
