//! The fields of OTLP's `v1development` profiles that are used, under their names and numbers.

use prost::{Message, Oneof};

#[derive(Clone, Message)]
pub struct ExportRequest {
    #[prost(message, repeated, tag = 1)]
    pub resource_profiles: Vec<ResourceProfiles>,
    #[prost(message, optional, tag = 2)]
    pub dictionary: Option<Dictionary>,
}

#[derive(Clone, Message)]
pub struct ExportResponse {
    #[prost(message, optional, tag = 1)]
    pub partial_success: Option<PartialSuccess>,
}

#[derive(Clone, Message)]
pub struct PartialSuccess {
    #[prost(int64, tag = 1)]
    pub rejected_profiles: i64,
    #[prost(string, tag = 2)]
    pub error_message: String,
}

/// `google.rpc.Status`, the body of a failure.
#[derive(Clone, Message)]
pub struct Status {
    #[prost(string, tag = 2)]
    pub message: String,
}

#[derive(Clone, Message)]
pub struct Dictionary {
    #[prost(message, repeated, tag = 1)]
    pub mapping_table: Vec<Mapping>,
    #[prost(message, repeated, tag = 2)]
    pub location_table: Vec<Location>,
    #[prost(message, repeated, tag = 3)]
    pub function_table: Vec<Function>,
    #[prost(message, repeated, tag = 4)]
    pub link_table: Vec<Link>,
    #[prost(string, repeated, tag = 5)]
    pub string_table: Vec<String>,
    #[prost(message, repeated, tag = 6)]
    pub attribute_table: Vec<Attribute>,
    #[prost(message, repeated, tag = 7)]
    pub stack_table: Vec<Stack>,
}

#[derive(Clone, Message)]
pub struct ResourceProfiles {
    #[prost(message, optional, tag = 1)]
    pub resource: Option<Resource>,
    #[prost(message, repeated, tag = 2)]
    pub scope_profiles: Vec<ScopeProfiles>,
}

#[derive(Clone, Message)]
pub struct Resource {
    #[prost(message, repeated, tag = 1)]
    pub attributes: Vec<KeyValue>,
}

#[derive(Clone, Message)]
pub struct ScopeProfiles {
    #[prost(message, optional, tag = 1)]
    pub scope: Option<InstrumentationScope>,
    #[prost(message, repeated, tag = 2)]
    pub profiles: Vec<Profile>,
}

#[derive(Clone, Message)]
pub struct InstrumentationScope {
    #[prost(string, tag = 1)]
    pub name: String,
    #[prost(string, tag = 2)]
    pub version: String,
}

#[derive(Clone, Message)]
pub struct Profile {
    #[prost(message, optional, tag = 1)]
    pub sample_type: Option<ValueType>,
    #[prost(message, repeated, tag = 2)]
    pub samples: Vec<Sample>,
    #[prost(fixed64, tag = 3)]
    pub time_unix_nano: u64,
    #[prost(uint64, tag = 4)]
    pub duration_nano: u64,
    #[prost(message, optional, tag = 5)]
    pub period_type: Option<ValueType>,
    #[prost(int64, tag = 6)]
    pub period: i64,
    #[prost(bytes, tag = 7)]
    pub profile_id: Vec<u8>,
}

#[derive(Clone, Copy, Message)]
pub struct ValueType {
    #[prost(int32, tag = 1)]
    pub type_strindex: i32,
    #[prost(int32, tag = 2)]
    pub unit_strindex: i32,
}

#[derive(Clone, Message)]
pub struct Sample {
    #[prost(int32, tag = 1)]
    pub stack_index: i32,
    #[prost(int32, repeated, tag = 2)]
    pub attribute_indices: Vec<i32>,
    #[prost(int64, repeated, tag = 4)]
    pub values: Vec<i64>,
}

#[derive(Clone, Message)]
pub struct Link {
    #[prost(bytes, tag = 1)]
    pub trace_id: Vec<u8>,
    #[prost(bytes, tag = 2)]
    pub span_id: Vec<u8>,
}

#[derive(Clone, PartialEq, Eq, Hash, Message)]
pub struct Mapping {
    #[prost(uint64, tag = 1)]
    pub memory_start: u64,
    #[prost(uint64, tag = 2)]
    pub memory_limit: u64,
    #[prost(uint64, tag = 3)]
    pub file_offset: u64,
    #[prost(int32, tag = 4)]
    pub filename_strindex: i32,
    #[prost(int32, repeated, tag = 5)]
    pub attribute_indices: Vec<i32>,
}

#[derive(Clone, PartialEq, Eq, Hash, Message)]
pub struct Stack {
    #[prost(int32, repeated, tag = 1)]
    pub location_indices: Vec<i32>,
}

#[derive(Clone, PartialEq, Eq, Hash, Message)]
pub struct Location {
    #[prost(int32, tag = 1)]
    pub mapping_index: i32,
    #[prost(uint64, tag = 2)]
    pub address: u64,
    #[prost(message, repeated, tag = 3)]
    pub lines: Vec<Line>,
}

#[derive(Clone, PartialEq, Eq, Hash, Message)]
pub struct Line {
    #[prost(int32, tag = 1)]
    pub function_index: i32,
    #[prost(int64, tag = 2)]
    pub line: i64,
}

#[derive(Clone, PartialEq, Eq, Hash, Message)]
pub struct Function {
    #[prost(int32, tag = 1)]
    pub name_strindex: i32,
    #[prost(int32, tag = 3)]
    pub filename_strindex: i32,
}

/// `KeyValueAndUnit`.
#[derive(Clone, PartialEq, Eq, Hash, Message)]
pub struct Attribute {
    #[prost(int32, tag = 1)]
    pub key_strindex: i32,
    #[prost(message, optional, tag = 2)]
    pub value: Option<AnyValue>,
}

#[derive(Clone, Message)]
pub struct KeyValue {
    #[prost(string, tag = 1)]
    pub key: String,
    #[prost(message, optional, tag = 2)]
    pub value: Option<AnyValue>,
}

#[derive(Clone, PartialEq, Eq, Hash, Message)]
pub struct AnyValue {
    #[prost(oneof = "Value", tags = "1, 3, 5")]
    pub value: Option<Value>,
}

#[derive(Clone, PartialEq, Eq, Hash, Oneof)]
pub enum Value {
    #[prost(string, tag = 1)]
    String(String),
    #[prost(int64, tag = 3)]
    Int(i64),
    #[prost(message, tag = 5)]
    Array(ArrayValue),
}

#[derive(Clone, PartialEq, Eq, Hash, Message)]
pub struct ArrayValue {
    #[prost(message, repeated, tag = 1)]
    pub values: Vec<AnyValue>,
}

impl From<Value> for AnyValue {
    fn from(value: Value) -> Self {
        Self { value: Some(value) }
    }
}
