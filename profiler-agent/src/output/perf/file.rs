//! What surrounds the records (tools/perf/Documentation/perf.data-file-format.txt).

use std::collections::BTreeMap;
use std::io::{self, Read, Write};

use perf_event_open_sys::bindings as abi;

use super::KERNEL_NAME;
use super::coresight::{self, CoreSight};
use super::records::{Fields, SAMPLE_FIELDS, TRAILER_FIELDS, text_size};
use crate::capture::PtTiming;
use crate::record::{Event, TscClock};

/// The ID of samples without trace, and of all other records.
pub const SAMPLE_ID: u64 = 1;
/// A file has one kind of trace.
const TRACE_EVENT_ID: u64 = coresight::EVENT_ID;

const HEADER_BYTES: u64 = 104;
/// `PERF_ATTR_SIZE_VER6`, the first with `aux_sample_size`. perf refuses a larger one than it knows.
const ATTR_BYTES: u32 = 120;
const SAMPLE_ID_ALL: u64 = 1 << 18;
/// `exclude_kernel` and `exclude_hv`.
const USER_ONLY: u64 = 3 << 5;
/// `mmap`, `comm`, `mmap2`, `comm_exec` and `build_id`.
const TRACKING: u64 = 3 << 8 | 3 << 23 | 1 << 34;

/// A PMU's number means something only within one boot, or one file.
const PT_PMU: u32 = 8;
// Bits of the config of intel_pt, which are those of IA32_RTIT_CTL.
const PT_ON: u64 = 1 | 1 << 13;
const PT_TSC: u64 = 1 << 10;
const PT_NO_RETURN_COMPRESSION: u64 = 1 << 11;

/// What the header and the features say.
#[derive(Default)]
pub struct Contents {
    pub event: Option<Event>,
    /// The thread of each queue.
    pub traced_threads: Vec<u32>,
    /// Set if there is Intel PT.
    pub clock: Option<TscClock>,
    pub coresight: Option<CoreSight>,
    pub build_ids: BTreeMap<Vec<u8>, Vec<u8>>,
}

struct Described {
    name: String,
    attr: Fields,
    ids: Vec<u64>,
}

/// The ID of samples with trace for `queue`.
pub fn traced_id(queue: usize) -> u64 {
    TRACE_EVENT_ID + 1 + queue as u64
}

/// Writes front to back, so `out` can be a pipe.
pub fn write(
    contents: &Contents,
    records: &mut impl Read,
    records_size: u64,
    out: &mut impl Write,
) -> io::Result<()> {
    let events = events(contents);
    let (mut ids, mut attrs) = (Fields::default(), Fields::default());
    for event in &events {
        attrs = attrs.padded(&event.attr.0, ATTR_BYTES as usize).words(&[
            HEADER_BYTES + ids.0.len() as u64,
            8 * event.ids.len() as u64,
        ]);
        ids = ids.words(&event.ids);
    }
    let preamble = preamble(contents);
    let attrs_at = HEADER_BYTES + ids.0.len() as u64;
    let (data_at, data_size) = (
        attrs_at + attrs.0.len() as u64,
        preamble.len() as u64 + records_size,
    );
    let features = features(contents, &events, data_at + preamble.len() as u64);
    let header = Fields(b"PERFILE2".to_vec())
        .words(&[
            HEADER_BYTES,
            u64::from(ATTR_BYTES) + 16,
            attrs_at,
            attrs.0.len() as u64,
            data_at,
            data_size,
            0,
            0,
        ])
        .words(&[
            features.iter().map(|(number, _)| 1 << number).sum(),
            0,
            0,
            0,
        ]);
    [header.0, ids.0, attrs.0, preamble]
        .iter()
        .try_for_each(|part| out.write_all(part))?;
    io::copy(records, out)?;

    let mut next = data_at + data_size + 16 * features.len() as u64;
    for (_, feature) in &features {
        out.write_all(&Fields::default().words(&[next, feature.0.len() as u64]).0)?;
        next += feature.0.len() as u64;
    }
    features
        .iter()
        .try_for_each(|(_, feature)| out.write_all(&feature.0))
}

fn events(contents: &Contents) -> Vec<Described> {
    let attr =
        |(kind, config): (u32, u64), fields: u32, flags: u64, branches: u64, aux_size: u32| {
            let start = Fields::default().halves(&[kind, ATTR_BYTES]).words(&[
                config,
                1,
                fields.into(),
                0,
                flags | SAMPLE_ID_ALL,
            ]);
            start
                .words(&[0, 0, 0, branches, 0, 0, 0])
                .halves(&[0, u16::MAX.into(), aux_size, 0])
        };
    let cpu_clock = Event {
        name: "cpu-clock".into(),
        config: (abi::PERF_TYPE_SOFTWARE, 0),
        ..Event::default()
    };
    let event = contents.event.as_ref().unwrap_or(&cpu_clock);
    let branches = event.layout.branch_sample_type;
    let fields = SAMPLE_FIELDS
        | if branches == 0 {
            0
        } else {
            abi::PERF_SAMPLE_BRANCH_STACK
        };
    let mut events = vec![Described {
        name: event.name.to_string(),
        attr: attr(
            event.config,
            fields,
            TRACKING,
            branches,
            contents.clock.map_or(0, |_| 60 << 10),
        ),
        ids: [SAMPLE_ID]
            .into_iter()
            .chain((0..contents.traced_threads.len()).map(traced_id))
            .collect(),
    }];
    events.extend(contents.clock.map(|_| Described {
        name: "intel_pt//u".to_owned(),
        attr: attr(
            (PT_PMU, PT_ON | PT_TSC | PtTiming::get().config),
            TRAILER_FIELDS,
            USER_ONLY,
            0,
            0,
        ),
        ids: vec![TRACE_EVENT_ID],
    }));
    let fields = TRAILER_FIELDS | abi::PERF_SAMPLE_CPU;
    events.extend(contents.coresight.iter().map(|_| Described {
        name: "cs_etm//u".to_owned(),
        attr: attr((coresight::PMU, coresight::CONFIG), fields, USER_ONLY, 0, 0),
        ids: vec![TRACE_EVENT_ID],
    }));
    events
}

/// The records with which perf describes a trace.
fn preamble(contents: &Contents) -> Vec<u8> {
    const ID_INDEX: u32 = 69;
    const AUXTRACE_INFO: u32 = 70;
    const TIME_CONV: u32 = 79;
    let time = |clock: TscClock| Fields::default().words(&clock.parts()).record(TIME_CONV, 0);
    if let Some(coresight) = &contents.coresight {
        let time = coresight.clock.map(time).unwrap_or_default();
        return [time.0, coresight.info().record(AUXTRACE_INFO, 0).0].concat();
    }
    let Some(clock) = contents.clock else {
        return Vec::new();
    };
    // Each entry is an ID, its queue, its CPU and its thread.
    let entry =
        |(queue, &tid): (usize, &u32)| [traced_id(queue), queue as u64, u64::MAX, tid.into()];
    let entries: Vec<_> = contents
        .traced_threads
        .iter()
        .enumerate()
        .map(entry)
        .collect();
    let index = entries.chunks(2000).map(|part| {
        Fields::default()
            .words(&[part.len() as u64])
            .words(part.as_flattened())
            .record(ID_INDEX, 0)
    });
    // In the order of tools/perf/util/intel-pt.h: the clock can be converted, and there are neither
    // switch records, snapshots of whole buffers nor per-CPU queues.
    let timing = PtTiming::get();
    let (numerator, denominator) = timing.tsc_per_crystal;
    let info = Fields::default()
        .words(&[1, PT_PMU.into()])
        .words(&clock.parts())
        .words(&[1, PT_TSC, PT_NO_RETURN_COMPRESSION, 0, 0, 0])
        .words(&[
            PtTiming::MTC,
            PtTiming::MTC_PERIOD,
            numerator.into(),
            denominator.into(),
        ])
        .words(&[PtTiming::CYC, timing.nominal_ratio.into()]);
    index
        .chain([time(clock), info.record(AUXTRACE_INFO, 0)])
        .flat_map(|record| record.0)
        .collect()
}

/// Each with its number (`HEADER_*` in tools/perf/util/header.h), in ascending order.
fn features(contents: &Contents, events: &[Described], records_at: u64) -> Vec<(u32, Fields)> {
    const HAS_SIZE: u32 = 1 << 15;
    let string = |fields: Fields, text: &str| fields.halves(&[text_size(text) as u32]).text(text);
    let build_ids = contents
        .build_ids
        .iter()
        .filter(|(_, id)| !id.is_empty())
        .flat_map(|(path, id)| {
            let mode = if path == KERNEL_NAME.as_bytes() {
                abi::PERF_RECORD_MISC_KERNEL
            } else {
                abi::PERF_RECORD_MISC_USER
            };
            Fields::default()
                .halves(&[u32::MAX])
                .padded(id, 20)
                .halves(&[id.len() as u32])
                .text(path)
                .record(0, mode | HAS_SIZE)
                .0
        });
    let descriptions = events.iter().fold(
        Fields::default().halves(&[events.len() as u32, ATTR_BYTES]),
        |fields, event| {
            string(
                fields
                    .padded(&event.attr.0, ATTR_BYTES as usize)
                    .halves(&[event.ids.len() as u32]),
                &event.name,
            )
            .words(&event.ids)
        },
    );
    let system = rustix::system::uname();
    let mut features = vec![
        (2, Fields(build_ids.collect())),
        (
            4,
            string(Fields::default(), &system.release().to_string_lossy()),
        ),
        (
            6,
            string(Fields::default(), &system.machine().to_string_lossy()),
        ),
        (12, descriptions),
    ];
    // An empty index of AUXTRACE records, by which perf knows that there is trace.
    features.extend(contents.clock.map(|_| (18, Fields::default().words(&[0]))));
    features.extend(
        contents
            .coresight
            .iter()
            .map(|it| (18, it.index(records_at))),
    );
    features
}
