//! Writes packets one by one. A file is a `Trace`, whose only field is a list of them.

use std::io::{self, Write};

use super::interning::{Interner, Table};
use super::schema::{
    CLEARS_STATE, DebugAnnotation, NEEDS_STATE, SLICE_BEGIN, SLICE_END, TracePacket,
    TrackDescriptor, TrackEvent,
};
use crate::output::TRUNCATED;
use crate::profile::{Profile, Stack};

/// The value of an argument of a slice.
pub enum Value<'a> {
    Flag(bool),
    Number(u64),
    Text(&'a str),
    /// Its functions, leaf first.
    Stack(&'a Stack),
}

/// What a slice says of itself.
pub struct Slice<'a> {
    /// Its interned name.
    pub name: u64,
    pub category: &'a str,
    pub arguments: &'a [(&'a str, Value<'a>)],
}

pub struct Stream<'a, W> {
    pub profile: &'a Profile,
    pub names: Interner<'a>,
    out: W,
    buffer: Vec<u8>,
    tracks: u64,
    has_begun: bool,
}

impl<'a, W: Write> Stream<'a, W> {
    pub fn new(profile: &'a Profile, out: W) -> Self {
        Self {
            profile,
            names: Interner::new(profile),
            out,
            buffer: Vec::new(),
            tracks: 0,
            has_begun: false,
        }
    }

    pub fn packet(&mut self, mut packet: TracePacket) -> io::Result<()> {
        packet.trusted_packet_sequence_id = 1;
        packet.interned_data = self.names.fresh.take();
        packet.sequence_flags = match std::mem::replace(&mut self.has_begun, true) {
            true => NEEDS_STATE,
            false => CLEARS_STATE,
        };
        self.buffer.clear();
        prost::encoding::message::encode(1, &packet, &mut self.buffer);
        self.out.write_all(&self.buffer)
    }

    /// Returns the number that it gave the track.
    pub fn track(&mut self, track: TrackDescriptor) -> io::Result<u64> {
        self.tracks += 1;
        let uuid = self.tracks;
        self.packet(TracePacket {
            track_descriptor: Some(Box::new(TrackDescriptor { uuid, ..track })),
            ..TracePacket::default()
        })?;
        Ok(uuid)
    }

    pub fn begin(&mut self, track: u64, time: u64, slice: &Slice<'_>) -> io::Result<()> {
        let arguments = slice.arguments.iter();
        let event = TrackEvent {
            debug_annotations: (arguments.map(|(name, value)| self.argument(name, value)))
                .collect(),
            category_iids: Some(self.names.string(Table::Category, slice.category)),
            r#type: SLICE_BEGIN,
            name_iid: slice.name,
            track_uuid: track,
        };
        self.event(time, event)
    }

    /// Ends the innermost slice of `track`.
    pub fn end(&mut self, track: u64, time: u64) -> io::Result<()> {
        let event = TrackEvent {
            r#type: SLICE_END,
            track_uuid: track,
            ..TrackEvent::default()
        };
        self.event(time, event)
    }

    fn event(&mut self, time: u64, event: TrackEvent) -> io::Result<()> {
        self.packet(TracePacket {
            timestamp: Some(time),
            track_event: Some(event),
            ..TracePacket::default()
        })
    }

    fn argument(&mut self, name: &str, value: &Value<'_>) -> DebugAnnotation {
        let mut argument = DebugAnnotation {
            name_iid: self.names.string(Table::Argument, name),
            ..DebugAnnotation::default()
        };
        match *value {
            Value::Flag(flag) => argument.bool_value = Some(flag),
            Value::Number(number) => argument.uint_value = Some(number),
            Value::Text(text) => argument.string_value_iid = self.names.string(Table::Value, text),
            Value::Stack(stack) => {
                let functions = self.profile.functions_of(stack);
                let names = functions.map(|function| &**self.profile.function(function).0);
                for name in names.chain(stack.truncated.then_some(TRUNCATED)) {
                    argument.array_values.push(DebugAnnotation {
                        string_value_iid: self.names.string(Table::Value, name),
                        ..DebugAnnotation::default()
                    });
                }
            }
        }
        argument
    }
}
