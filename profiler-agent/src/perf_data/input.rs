//! The records of one file, in the file's order, with compressed ones unpacked.

use std::fs::{File, Metadata};
use std::io::{ErrorKind, Read, Take};
use std::ops::Range;

use anyhow::{Context, Result, anyhow, bail, ensure};
use zstd::stream::raw::{Decoder, Operation};

use super::kind;
use crate::record::{ByteOrder, Cursor, Header};

/// Room for the largest record twice, and small enough to stay in the processor's cache.
const WINDOW_BYTES: usize = 128 << 10;
/// No record of perf or the kernel has a higher number, with a wide margin for later versions.
const LAST_KIND: u32 = 255;
/// The records of Android's simpleperf, whose `misc` is the upper half of their size.
const SIMPLEPERF_KINDS: Range<u32> = 0x8000..0x8100;
/// How perf's messages begin. `perf record -o - > FILE 2>&1` puts them among the records.
const MESSAGE: &[u8] = b"[ perf r";

/// Where the records of a file end.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Extent {
    /// At this offset.
    Until(u64),
    /// With the file.
    Open,
    /// With the file, whose writer did not live to finish it.
    Unfinished,
}

/// Bytes that have been produced and not yet consumed.
struct Window {
    bytes: Box<[u8]>,
    unread: Range<usize>,
}

impl Window {
    fn new() -> Self {
        Self {
            bytes: vec![0; WINDOW_BYTES].into(),
            unread: 0..0,
        }
    }

    fn unread(&self) -> &[u8] {
        &self.bytes[self.unread.clone()]
    }

    fn consume(&mut self, len: usize) -> &mut [u8] {
        self.unread.start += len;
        &mut self.bytes[self.unread.start - len..self.unread.start]
    }

    /// Has `produce` fill some of the free room, and returns how much.
    fn refill(
        &mut self,
        produce: impl FnOnce(&mut [u8]) -> std::io::Result<usize>,
    ) -> std::io::Result<usize> {
        self.bytes.copy_within(self.unread.clone(), 0);
        self.unread = 0..self.unread.len();
        let len = produce(&mut self.bytes[self.unread.end..])?;
        self.unread.end += len;
        Ok(len)
    }
}

/// One zstd stream runs through all compressed records of a file, and cuts its records anywhere.
struct Unpacker {
    decoder: Decoder<'static>,
    packed: Vec<u8>,
    used: usize,
    window: Window,
}

impl Unpacker {
    /// The header of the next record, once all of that record is in the window.
    fn peek(&mut self, order: ByteOrder) -> Result<Option<Header>> {
        loop {
            if let Ok(header) = order.header(self.window.unread()) {
                let is_plain = !matches!(
                    header.kind,
                    kind::COMPRESSED
                        | kind::COMPRESSED2
                        | kind::AUXTRACE
                        | kind::HEADER_TRACING_DATA
                );
                ensure!(
                    is_record(header) && is_plain,
                    "what is compressed there is not a record"
                );
                if header.size <= self.window.unread.len() {
                    return Ok(Some(header));
                }
            }
            let used = self.used;
            let unpacked = self.window.refill(|room| {
                let status = self.decoder.run_on_buffers(&self.packed[used..], room)?;
                self.used += status.bytes_read;
                Ok(status.bytes_written)
            });
            if unpacked.context("cannot decompress")? == 0 && self.used == used {
                return Ok(None);
            }
        }
    }
}

pub struct Input {
    file: Take<File>,
    order: ByteOrder,
    extent: Extent,
    window: Window,
    unpacker: Option<Unpacker>,
    /// The offset of the window's first unread byte.
    position: u64,
    /// The offset of the record that is being read, or of the compressed record that holds it.
    pub record_start: u64,
    /// Whether reading has stopped there.
    pub is_damaged: bool,
}

impl Input {
    /// `file` is at the offset `position`.
    pub fn new(file: File, order: ByteOrder, position: u64, extent: Extent) -> Self {
        let size = match extent {
            Extent::Until(end) => end - position,
            _ => u64::MAX,
        };
        Self {
            file: file.take(size),
            order,
            extent,
            window: Window::new(),
            unpacker: None,
            position,
            record_start: position,
            is_damaged: false,
        }
    }

    pub fn metadata(&self) -> std::io::Result<Metadata> {
        self.file.get_ref().metadata()
    }

    /// The kind of the file's next record, if there seems to be one.
    pub fn next_kind(&mut self) -> Option<u32> {
        self.fill(Header::SIZE).ok()?;
        Some(self.order.header(self.window.unread()).ok()?.kind)
    }

    /// The next record, in the file's byte order.
    pub fn next(&mut self) -> Result<Option<(Header, &mut [u8])>> {
        loop {
            let order = self.order;
            let unpacked = self.unpacker.as_mut().map(|unpacker| unpacker.peek(order));
            if let Some(header) = unpacked.transpose()?.flatten() {
                let unpacker = self.unpacker.as_mut();
                return Ok(unpacker.map(|unpacker| (header, unpacker.window.consume(header.size))));
            }
            self.record_start = self.position;
            self.fill(Header::SIZE)?;
            if self.window.unread.is_empty() {
                return self.check_end().map(|()| None);
            }
            let header = order.header(self.window.unread()).map_err(|_| self.cut())?;
            if !is_record(header) {
                self.skip_other(header)?;
                continue;
            }
            if !self.fill(header.size)? {
                return Err(self.cut());
            }
            self.position += header.size as u64;
            if !matches!(header.kind, kind::COMPRESSED | kind::COMPRESSED2) {
                return Ok(Some((header, self.window.consume(header.size))));
            }
            self.unpack(header)?;
        }
    }

    /// Gives `take` the `size` bytes that follow a record, in pieces. Memory thus grows with the
    /// bytes that are really there, whatever `size` claims.
    pub fn payload(&mut self, mut size: u64, mut take: impl FnMut(&[u8])) -> Result<()> {
        while size != 0 {
            if !self.fill(1)? {
                return Err(self.cut());
            }
            let len = size.min(self.window.unread.len() as u64);
            take(self.window.consume(len as usize));
            self.position += len;
            size -= len;
        }
        Ok(())
    }

    fn unpack(&mut self, header: Header) -> Result<()> {
        let mut packed = Cursor(&self.window.consume(header.size)[Header::SIZE..]);
        if header.kind == kind::COMPRESSED2 {
            let size = self.order.u64(&mut packed)?;
            packed = Cursor(packed.bytes(size)?);
        }
        let unpacker = match &mut self.unpacker {
            Some(unpacker) => unpacker,
            none => none.insert(Unpacker {
                decoder: Decoder::new()?,
                packed: Vec::new(),
                used: 0,
                window: Window::new(),
            }),
        };
        packed.0.clone_into(&mut unpacker.packed);
        unpacker.used = 0;
        Ok(())
    }

    /// Skips what has a known length though it is not one of perf's records.
    fn skip_other(&mut self, header: Header) -> Result<()> {
        let size = u64::from(header.misc) << 16 | header.size as u64;
        if SIMPLEPERF_KINDS.contains(&header.kind) && size >= Header::SIZE as u64 {
            return self.payload(size, |_| {});
        }
        if self.window.unread().starts_with(MESSAGE) {
            self.fill(1 << 10)?;
            if let Some(end) = memchr::memchr(b'\n', self.window.unread()) {
                return self.payload(end as u64 + 1, |_| {});
            }
        }
        bail!("there is no record there")
    }

    /// Whether the window now has `len` bytes.
    fn fill(&mut self, len: usize) -> Result<bool> {
        while self.window.unread.len() < len {
            match self.window.refill(|room| self.file.read(room)) {
                Ok(0) => return Ok(false),
                Err(error) if error.kind() != ErrorKind::Interrupted => return Err(error.into()),
                _ => {}
            }
        }
        Ok(true)
    }

    fn check_end(&self) -> Result<()> {
        let is_whole = match self.extent {
            Extent::Until(end) => self.position == end,
            Extent::Open => true,
            Extent::Unfinished => false,
        };
        let unpacked = self
            .unpacker
            .as_ref()
            .map_or(0, |unpacker| unpacker.window.unread.len());
        if is_whole && unpacked == 0 {
            Ok(())
        } else {
            Err(self.cut())
        }
    }

    fn cut(&self) -> anyhow::Error {
        match self.extent {
            Extent::Unfinished => {
                anyhow!("the file is cut short: its recorder was killed, or is still running")
            }
            _ => anyhow!("the file is cut short"),
        }
    }
}

fn is_record(header: Header) -> bool {
    (1..=LAST_KIND).contains(&header.kind) && header.size >= Header::SIZE
}
