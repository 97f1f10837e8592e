//! The records that perf adds: `enum perf_user_event_type` in tools/lib/perf/include/perf/event.h.

/// An event and its IDs, in pipe mode. The kernel's records have lower numbers.
pub const HEADER_ATTR: u32 = 64;
/// The name of a tracepoint, in old pipes.
pub const HEADER_EVENT_TYPE: u32 = 65;
/// The formats of tracepoints, which follow the record.
pub const HEADER_TRACING_DATA: u32 = 66;
/// The build ID of a path.
pub const HEADER_BUILD_ID: u32 = 67;
/// Every ring has been read once more.
pub const FINISHED_ROUND: u32 = 68;
/// The buffer, CPU and thread of each ID.
pub const ID_INDEX: u32 = 69;
/// How trace was set up.
pub const AUXTRACE_INFO: u32 = 70;
/// Trace, which follows the record.
pub const AUXTRACE: u32 = 71;
/// More about an event, such as its name.
pub const EVENT_UPDATE: u32 = 78;
/// The conversion of the TSC.
pub const TIME_CONV: u32 = 79;
/// A feature section, in pipe mode.
pub const HEADER_FEATURE: u32 = 80;
/// The next bytes of a zstd stream of records.
pub const COMPRESSED: u32 = 81;
/// The same, with a size and padding.
pub const COMPRESSED2: u32 = 83;
