//! The fields of `perfetto_trace.proto` that are written, under its names and numbers.

use prost::Message;

/// `SEQ_INCREMENTAL_STATE_CLEARED` and `SEQ_NEEDS_INCREMENTAL_STATE`.
pub const CLEARS_STATE: u32 = 1;
pub const NEEDS_STATE: u32 = 2;
/// Of `TrackEvent.Type`.
pub const SLICE_BEGIN: u32 = 1;
pub const SLICE_END: u32 = 2;
/// Of `Profiling.CpuMode`.
pub const MODE_KERNEL: u32 = 1;
pub const MODE_USER: u32 = 2;
/// Of `BuiltinClock`. A timestamp that names no clock is on the second.
pub const REALTIME: u32 = 1;
pub const BOOTTIME: u32 = 6;

#[derive(Message)]
pub struct TracePacket {
    #[prost(message, optional, boxed, tag = 6)]
    pub clock_snapshot: Option<Box<ClockSnapshot>>,
    #[prost(uint64, optional, tag = 8)]
    pub timestamp: Option<u64>,
    #[prost(uint32, tag = 10)]
    pub trusted_packet_sequence_id: u32,
    #[prost(message, optional, tag = 11)]
    pub track_event: Option<TrackEvent>,
    #[prost(message, optional, boxed, tag = 12)]
    pub interned_data: Option<Box<InternedData>>,
    #[prost(uint32, tag = 13)]
    pub sequence_flags: u32,
    #[prost(message, optional, boxed, tag = 59)]
    pub trace_packet_defaults: Option<Box<TracePacketDefaults>>,
    #[prost(message, optional, boxed, tag = 60)]
    pub track_descriptor: Option<Box<TrackDescriptor>>,
    #[prost(message, optional, tag = 66)]
    pub perf_sample: Option<PerfSample>,
}

#[derive(Message)]
pub struct ClockSnapshot {
    #[prost(message, repeated, tag = 1)]
    pub clocks: Vec<Clock>,
}

#[derive(Message)]
pub struct Clock {
    #[prost(uint32, tag = 1)]
    pub clock_id: u32,
    #[prost(uint64, tag = 2)]
    pub timestamp: u64,
}

#[derive(Message)]
pub struct TracePacketDefaults {
    #[prost(message, optional, tag = 12)]
    pub perf_sample_defaults: Option<PerfSampleDefaults>,
}

#[derive(Message)]
pub struct PerfSampleDefaults {
    #[prost(message, optional, tag = 1)]
    pub timebase: Option<Timebase>,
}

#[derive(Message)]
pub struct Timebase {
    #[prost(string, tag = 10)]
    pub name: String,
}

#[derive(Message)]
pub struct TrackDescriptor {
    #[prost(uint64, tag = 1)]
    pub uuid: u64,
    #[prost(string, tag = 2)]
    pub name: String,
    #[prost(message, optional, tag = 3)]
    pub process: Option<ProcessDescriptor>,
    #[prost(message, optional, tag = 4)]
    pub thread: Option<ThreadDescriptor>,
    #[prost(uint64, tag = 5)]
    pub parent_uuid: u64,
}

#[derive(Message)]
pub struct ProcessDescriptor {
    #[prost(int32, required, tag = 1)]
    pub pid: i32,
    #[prost(string, tag = 6)]
    pub process_name: String,
}

#[derive(Message)]
pub struct ThreadDescriptor {
    #[prost(int32, required, tag = 1)]
    pub pid: i32,
    #[prost(int64, required, tag = 2)]
    pub tid: i64,
    #[prost(string, tag = 5)]
    pub thread_name: String,
}

#[derive(Message)]
pub struct TrackEvent {
    #[prost(uint64, optional, tag = 3)]
    pub category_iids: Option<u64>,
    #[prost(message, repeated, tag = 4)]
    pub debug_annotations: Vec<DebugAnnotation>,
    #[prost(uint32, tag = 9)]
    pub r#type: u32,
    #[prost(uint64, tag = 10)]
    pub name_iid: u64,
    #[prost(uint64, tag = 11)]
    pub track_uuid: u64,
}

#[derive(Message)]
pub struct DebugAnnotation {
    #[prost(uint64, tag = 1)]
    pub name_iid: u64,
    #[prost(bool, optional, tag = 2)]
    pub bool_value: Option<bool>,
    #[prost(uint64, optional, tag = 3)]
    pub uint_value: Option<u64>,
    #[prost(message, repeated, tag = 12)]
    pub array_values: Vec<DebugAnnotation>,
    #[prost(uint64, tag = 17)]
    pub string_value_iid: u64,
}

#[derive(Message)]
pub struct PerfSample {
    #[prost(uint32, required, tag = 2)]
    pub pid: u32,
    #[prost(uint32, required, tag = 3)]
    pub tid: u32,
    #[prost(uint64, tag = 4)]
    pub callstack_iid: u64,
    #[prost(uint32, tag = 5)]
    pub cpu_mode: u32,
    #[prost(uint64, tag = 6)]
    pub timebase_count: u64,
}

#[derive(Message)]
pub struct InternedData {
    #[prost(message, repeated, tag = 1)]
    pub event_categories: Vec<InternedString>,
    #[prost(message, repeated, tag = 2)]
    pub event_names: Vec<InternedString>,
    #[prost(message, repeated, tag = 3)]
    pub debug_annotation_names: Vec<InternedString>,
    #[prost(message, repeated, tag = 5)]
    pub function_names: Vec<InternedString>,
    #[prost(message, repeated, tag = 6)]
    pub frames: Vec<Frame>,
    #[prost(message, repeated, tag = 7)]
    pub callstacks: Vec<Callstack>,
    #[prost(message, repeated, tag = 16)]
    pub build_ids: Vec<InternedString>,
    #[prost(message, repeated, tag = 17)]
    pub mapping_paths: Vec<InternedString>,
    #[prost(message, repeated, tag = 18)]
    pub source_paths: Vec<InternedString>,
    #[prost(message, repeated, tag = 19)]
    pub mappings: Vec<Mapping>,
    #[prost(message, repeated, tag = 29)]
    pub debug_annotation_string_values: Vec<InternedString>,
}

/// `EventCategory`, `EventName` and `DebugAnnotationName` have the same two fields.
#[derive(Message)]
pub struct InternedString {
    #[prost(uint64, tag = 1)]
    pub iid: u64,
    #[prost(string, required, tag = 2)]
    pub str: String,
}

#[derive(Message)]
pub struct Mapping {
    #[prost(uint64, tag = 1)]
    pub iid: u64,
    #[prost(uint64, tag = 2)]
    pub build_id: u64,
    #[prost(uint64, repeated, packed = "false", tag = 7)]
    pub path_string_ids: Vec<u64>,
}

#[derive(Message)]
pub struct Frame {
    #[prost(uint64, tag = 1)]
    pub iid: u64,
    #[prost(uint64, tag = 2)]
    pub function_name_id: u64,
    #[prost(uint64, tag = 3)]
    pub mapping_id: u64,
    #[prost(uint64, required, tag = 4)]
    pub rel_pc: u64,
    #[prost(uint64, tag = 5)]
    pub source_path_iid: u64,
    #[prost(uint32, tag = 6)]
    pub line_number: u32,
}

#[derive(Message)]
pub struct Callstack {
    #[prost(uint64, tag = 1)]
    pub iid: u64,
    #[prost(uint64, repeated, packed = "false", tag = 2)]
    pub frame_ids: Vec<u64>,
}
