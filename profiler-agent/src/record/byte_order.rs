//! Big-endian recordings. Their records are rewritten once, so that every later stage reads
//! little-endian fields in place.

use std::ops::Range;

use perf_event_open_sys::bindings as abi;

use super::{Cursor, Events, Fields, Header, Malformed};

/// The widths of the bit fields of `struct perf_branch_entry`.
const BRANCH_FLAGS: [u32; 10] = [1, 1, 1, 1, 16, 4, 2, 4, 3, 31];

/// The byte order of the recorded machine.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ByteOrder {
    /// The lowest byte comes first.
    #[default]
    Little,
    /// The highest byte comes first, and so do the highest bits among bit fields.
    Big,
}

impl ByteOrder {
    /// Reads a `u32`.
    pub fn u32(self, fields: &mut Cursor<'_>) -> Result<u32, Malformed> {
        fields.u32().map(|value| match self {
            Self::Little => value,
            Self::Big => value.swap_bytes(),
        })
    }

    /// Reads a `u64`.
    pub fn u64(self, fields: &mut Cursor<'_>) -> Result<u64, Malformed> {
        fields.array().map(|word| self.word(word))
    }

    /// The value of a word.
    pub fn word(self, word: [u8; 8]) -> u64 {
        match self {
            Self::Little => u64::from_le_bytes(word),
            Self::Big => u64::from_be_bytes(word),
        }
    }

    /// Reads the header at the start of `record`, whatever size it claims.
    pub fn header(self, record: &[u8]) -> Result<Header, Malformed> {
        let mut fields = Cursor(record);
        let (kind, pair) = (self.u32(&mut fields)?, self.u32(&mut fields)?);
        let pair = match self {
            Self::Little => pair,
            Self::Big => pair.rotate_left(16),
        };
        Ok(Header {
            kind,
            misc: pair & 0xffff,
            size: (pair >> 16) as usize,
        })
    }
}

impl Events {
    /// Rewrites a big-endian kernel record, as far as [`Self::parse`] reads it.
    pub fn make_little_endian(&self, record: &mut [u8]) -> Result<(), Malformed> {
        swap(record, &[4, 2, 2])?;
        let (header, body) = (Header::parse(record)?, &mut record[Header::SIZE..]);
        if header.kind == abi::PERF_RECORD_SAMPLE {
            return self.swap_sample(body);
        }
        let layout = self.of_trailer(body, ByteOrder::Big);
        let (body, mut trailer) = body.split_at_mut(layout.trailer_start(body)?);
        for (fields, widths) in [
            (abi::PERF_SAMPLE_TID, &[4, 4][..]),
            (abi::PERF_SAMPLE_TIME, &[8]),
            (abi::PERF_SAMPLE_ID, &[8]),
            (abi::PERF_SAMPLE_STREAM_ID, &[8]),
            (abi::PERF_SAMPLE_CPU, &[4, 4]),
            (abi::PERF_SAMPLE_IDENTIFIER, &[8]),
        ] {
            if layout.sample_id_all && layout.has(fields) {
                trailer = swap(trailer, widths)?;
            }
        }
        let widths: &[usize] = match header.kind {
            abi::PERF_RECORD_MMAP2 if !self.has_build_id(header, body) => {
                &[4, 4, 8, 8, 8, 4, 4, 8, 8]
            }
            abi::PERF_RECORD_MMAP | abi::PERF_RECORD_MMAP2 => &[4, 4, 8, 8, 8],
            abi::PERF_RECORD_COMM
            | abi::PERF_RECORD_ITRACE_START
            | abi::PERF_RECORD_SWITCH_CPU_WIDE => &[4, 4],
            abi::PERF_RECORD_FORK | abi::PERF_RECORD_EXIT => &[4, 4, 4, 4, 8],
            abi::PERF_RECORD_KSYMBOL => &[8, 4, 2, 2],
            abi::PERF_RECORD_TEXT_POKE => &[8, 2, 2],
            _ => {
                swap_words(body);
                &[]
            }
        };
        swap(body, widths).map(drop)
    }

    fn swap_sample(&self, body: &mut [u8]) -> Result<(), Malformed> {
        let layout = &self.of_sample(body, ByteOrder::Big)?.0.layout;
        let fields = Fields::locate(body, layout, ByteOrder::Big)?;
        let place = |field: &[u8]| -> Range<usize> {
            let start = field.as_ptr().addr() - body.as_ptr().addr();
            start..start + field.len()
        };
        let pairs = [fields.task, fields.cpu].map(|pair| place(pair.as_flattened()));
        let branches = place(fields.branch_stack.entries.as_flattened().as_flattened());
        let (raw, aux) = (place(fields.raw), place(fields.aux));

        let raw_size = raw.start - 4 * layout.count(abi::PERF_SAMPLE_RAW) as usize;
        swap_words(&mut body[..raw_size]);
        body[raw_size..raw.start].reverse();
        swap_words(&mut body[raw.end..aux.start]);
        for pair in pairs.into_iter().filter(|pair| !pair.is_empty()) {
            body[pair].rotate_left(4);
        }
        for [_, _, flags] in body[branches].as_chunks_mut().0.as_chunks_mut().0 {
            let (mut from_top, mut from_bottom) = (u64::from_le_bytes(*flags), 0);
            for width in BRANCH_FLAGS {
                from_top = from_top.rotate_left(width);
                from_bottom = (from_bottom | from_top & ((1 << width) - 1)).rotate_right(width);
            }
            *flags = from_bottom.to_le_bytes();
        }
        Ok(())
    }
}

/// Swaps fields of these widths, and returns what follows them.
fn swap<'a>(mut bytes: &'a mut [u8], widths: &[usize]) -> Result<&'a mut [u8], Malformed> {
    for &width in widths {
        let field = bytes.split_off_mut(..width).ok_or(Malformed::TooShort)?;
        field.reverse();
    }
    Ok(bytes)
}

fn swap_words(bytes: &mut [u8]) {
    for word in bytes.as_chunks_mut::<8>().0 {
        word.reverse();
    }
}
