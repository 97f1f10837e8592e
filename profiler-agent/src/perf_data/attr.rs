//! `struct perf_event_attr` as a file stores it, in the size of the perf that wrote it.

use std::mem::offset_of;

use anyhow::{Result, bail, ensure};
use perf_event_open_sys::bindings::{self as abi, perf_event_attr};

use crate::record::{ByteOrder, Cursor, Event, Layout, generic_name};

/// The bit fields that are used, by their place in the structure.
#[derive(Clone, Copy)]
pub enum Flag {
    Inherit = 1,
    ExcludeUser = 4,
    ExcludeKernel = 5,
    Freq = 10,
    SampleIdAll = 18,
    ContextSwitch = 26,
    BuildId = 34,
    DeferCallchain = 38,
}

/// The bytes of one.
#[derive(Clone, Copy)]
pub struct Attr<'a> {
    bytes: &'a [u8],
    order: ByteOrder,
}

impl<'a> Attr<'a> {
    pub fn new(bytes: &'a [u8], order: ByteOrder) -> Result<Self> {
        ensure!(
            bytes.len() >= abi::PERF_ATTR_SIZE_VER0 as usize,
            "an event's description is cut short"
        );
        Ok(Self { bytes, order })
    }

    /// Reads one that only its own `size` delimits.
    pub fn read(fields: &mut Cursor<'a>, order: ByteOrder) -> Result<Self> {
        let mut start = *fields;
        let (_kind, size) = (order.u32(&mut start)?, order.u32(&mut start)?);
        let size = if size == 0 {
            abi::PERF_ATTR_SIZE_VER0
        } else {
            size
        };
        Self::new(fields.bytes(size.into())?, order)
    }

    pub fn has(&self, flag: Flag) -> bool {
        let flags = self.word(offset_of!(perf_event_attr, _bitfield_1));
        let flags = match self.order {
            ByteOrder::Little => flags,
            ByteOrder::Big => flags.reverse_bits(),
        };
        flags >> flag as u32 & 1 != 0
    }

    /// Whether it sets a field that is newer than this version.
    pub fn has_unknown_settings(&self) -> bool {
        let mut newer = self.bytes.iter().skip(abi::PERF_ATTR_SIZE_VER9 as usize);
        newer.any(|&byte| byte != 0)
    }

    /// The event, under its generic name.
    pub fn event(&self) -> Result<Event> {
        let kind = self.order.u32(&mut Cursor(self.bytes))?;
        let config = self.word(offset_of!(perf_event_attr, config));
        let mut name = generic_name(kind, config);
        let layout = Layout {
            sample_type: self.word(offset_of!(perf_event_attr, sample_type)),
            read_format: self.word(offset_of!(perf_event_attr, read_format)),
            branch_sample_type: self.word(offset_of!(perf_event_attr, branch_sample_type)),
            regs_user: self.word(offset_of!(perf_event_attr, sample_regs_user)),
            regs_intr: self.word(offset_of!(perf_event_attr, sample_regs_intr)),
            sample_id_all: self.has(Flag::SampleIdAll),
        };
        if let Some((field, bits)) = layout.unknown_bits() {
            bail!(
                "the samples of {name} have fields that this version does not know ({field} {bits:#x})"
            );
        }
        name += match (self.has(Flag::ExcludeUser), self.has(Flag::ExcludeKernel)) {
            (false, true) => ":u",
            (true, false) => ":k",
            _ => "",
        };
        let clocks = [abi::PERF_COUNT_SW_CPU_CLOCK, abi::PERF_COUNT_SW_TASK_CLOCK];
        Ok(Event {
            name: name.into(),
            config: (kind, config),
            layout,
            counts_time: kind == abi::PERF_TYPE_SOFTWARE && clocks.map(u64::from).contains(&config),
            period: match self.has(Flag::Freq) {
                true => 1,
                false => self.word(offset_of!(perf_event_attr, __bindgen_anon_1)),
            },
            annotated: false,
        })
    }

    /// A field that an older perf did not know is zero.
    fn word(&self, offset: usize) -> u64 {
        let word = self.bytes.get(offset..).and_then(<[u8]>::first_chunk);
        word.map_or(0, |word| self.order.word(*word))
    }
}
