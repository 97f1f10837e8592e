//! `struct perf_event_attr` as a file stores it, in the size of the perf that wrote it.

use std::mem::offset_of;

use anyhow::{Result, ensure};
use perf_event_open_sys::bindings::{self as abi, perf_event_attr as Attr};

use crate::record::{Cursor, Event, Events, Layout};

const FREQ: u64 = 1 << 10;
const SAMPLE_ID_ALL: u64 = 1 << 18;

/// Adds the event that `attr` describes, whose records have the little-endian `ids`.
pub fn add_event(events: &mut Events, attr: &[u8], ids: &[u8]) -> Result<()> {
    ensure!(
        attr.len() >= abi::PERF_ATTR_SIZE_VER0 as usize,
        "an event's description is cut short"
    );
    // A field that an older perf did not know is zero.
    let word = |offset| {
        attr.get(offset..)
            .and_then(|rest| Cursor(rest).u64().ok())
            .unwrap_or(0)
    };
    let (kind, config) = (
        word(offset_of!(Attr, type_)) as u32,
        word(offset_of!(Attr, config)),
    );
    let flags = word(offset_of!(Attr, _bitfield_1));
    let layout = Layout {
        sample_type: word(offset_of!(Attr, sample_type)),
        read_format: word(offset_of!(Attr, read_format)),
        branch_sample_type: word(offset_of!(Attr, branch_sample_type)),
        regs_user: word(offset_of!(Attr, sample_regs_user)),
        regs_intr: word(offset_of!(Attr, sample_regs_intr)),
        sample_id_all: flags & SAMPLE_ID_ALL != 0,
    };
    let unknown = layout.sample_type & !Layout::KNOWN_FIELDS;
    ensure!(
        unknown == 0,
        "its samples have fields that this version does not know ({unknown:#x})"
    );

    let clock = match (kind, u32::try_from(config)) {
        (abi::PERF_TYPE_SOFTWARE, Ok(abi::PERF_COUNT_SW_CPU_CLOCK)) => Some("cpu-clock"),
        (abi::PERF_TYPE_SOFTWARE, Ok(abi::PERF_COUNT_SW_TASK_CLOCK)) => Some("task-clock"),
        _ => None,
    };
    let index = events.add(Event {
        name: clock.map_or_else(|| format!("{kind}:{config:#x}").into(), Into::into),
        config: (kind, config),
        layout,
        counts_time: clock.is_some(),
        period: if flags & FREQ == 0 {
            word(offset_of!(Attr, __bindgen_anon_1))
        } else {
            1
        },
        annotated: false,
    });
    for id in ids.as_chunks().0 {
        events.bind(u64::from_le_bytes(*id), index);
    }
    ensure!(
        events.can_be_told_apart(),
        "it has several events, and no IDs to tell their records apart"
    );
    Ok(())
}
