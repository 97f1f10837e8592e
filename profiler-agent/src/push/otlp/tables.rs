//! The dictionary that all profiles of a request share.

use std::hash::Hash;

use foldhash::HashMap;
use foldhash::fast::RandomState;
use indexmap::IndexSet;

use super::schema::{self, Value};
use crate::output::TRUNCATED;
use crate::profile::{Profile, Stack};

/// A table without duplicates, which starts with the zero value.
struct Table<T>(IndexSet<T, RandomState>);

impl<T: Default + Eq + Hash> Default for Table<T> {
    fn default() -> Self {
        Self(IndexSet::from_iter([T::default()]))
    }
}

impl<T: Eq + Hash> Table<T> {
    fn index(&mut self, item: T) -> i32 {
        self.0.insert_full(item).0 as i32
    }
}

#[derive(Default)]
pub struct Tables<'a> {
    strings: Table<&'a str>,
    attributes: Table<schema::Attribute>,
    mappings: Table<schema::Mapping>,
    functions: Table<schema::Function>,
    locations: Table<schema::Location>,
    stacks: Table<schema::Stack>,
    /// The location of an instruction's frames: those inlined, then the one that was called.
    by_frames: HashMap<&'a [u32], i32>,
}

impl<'a> Tables<'a> {
    pub fn value_type(&mut self, kind: &'a str, unit: &'a str) -> schema::ValueType {
        schema::ValueType {
            type_strindex: self.strings.index(kind),
            unit_strindex: self.strings.index(unit),
        }
    }

    pub fn attribute(&mut self, key: &'a str, value: Value) -> i32 {
        self.attributes.index(schema::Attribute {
            key_strindex: self.strings.index(key),
            value: Some(value.into()),
        })
    }

    pub fn stack(&mut self, profile: &'a Profile, stack: &'a Stack) -> i32 {
        let is_called = |&frame: &u32| !profile.frames[frame as usize].is_inlined;
        let instructions = stack.frames.split_inclusive(is_called);
        let mut location_indices: Vec<_> = instructions
            .map(|frames| self.location(profile, frames))
            .collect();
        if stack.truncated {
            let root = schema::Location {
                lines: vec![self.line(TRUNCATED, "", 0)],
                ..Default::default()
            };
            location_indices.push(self.locations.index(root));
        }
        self.stacks.index(schema::Stack { location_indices })
    }

    /// An address is an offset in its file, so no address-space layout is given away.
    fn location(&mut self, profile: &'a Profile, frames: &'a [u32]) -> i32 {
        if let Some(&index) = self.by_frames.get(frames) {
            return index;
        }
        let lines = frames.iter().map(|&frame| {
            let frame = profile.frames[frame as usize];
            let function = &profile.functions[frame.function as usize];
            let source = function.source.as_deref().unwrap_or_default();
            self.line(&function.name, source, frame.line)
        });
        let lines = lines.collect();
        let called = profile.frames[frames[frames.len() - 1] as usize];
        let (_, module) = profile.function(called.function);
        let build_id = Some(&*module.build_id).filter(|id| !id.is_empty());
        let build_id = build_id
            .map(|id| self.attribute("process.executable.build_id.gnu", Value::String(id.into())));
        let mapping_index = self.mappings.index(schema::Mapping {
            memory_start: module.code_offset,
            memory_limit: 0,
            file_offset: module.code_offset,
            filename_strindex: self.strings.index(&module.path),
            attribute_indices: build_id.into_iter().collect(),
        });
        let index = self.locations.index(schema::Location {
            mapping_index,
            address: called.offset,
            lines,
        });
        self.by_frames.insert(frames, index);
        index
    }

    fn line(&mut self, name: &'a str, source: &'a str, line: u32) -> schema::Line {
        let function = schema::Function {
            name_strindex: self.strings.index(name),
            filename_strindex: self.strings.index(source),
        };
        schema::Line {
            function_index: self.functions.index(function),
            line: line.into(),
        }
    }

    pub fn finish(self) -> schema::Dictionary {
        let mut mapping_table = Vec::from_iter(self.mappings.0);
        for location in self.locations.0.iter().filter(|at| at.mapping_index != 0) {
            let mapping = &mut mapping_table[location.mapping_index as usize];
            let end = location.address.max(mapping.memory_start).saturating_add(1);
            mapping.memory_limit = mapping.memory_limit.max(end);
        }
        schema::Dictionary {
            mapping_table,
            location_table: Vec::from_iter(self.locations.0),
            function_table: Vec::from_iter(self.functions.0),
            link_table: vec![schema::Link {
                trace_id: vec![0; 16],
                span_id: vec![0; 8],
            }],
            string_table: self.strings.0.into_iter().map(Into::into).collect(),
            attribute_table: Vec::from_iter(self.attributes.0),
            stack_table: Vec::from_iter(self.stacks.0),
        }
    }
}
