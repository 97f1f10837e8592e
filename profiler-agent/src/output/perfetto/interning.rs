//! Numbers for strings and stacks. Each is defined in the first packet that uses it.

use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use super::schema::{Callstack, Frame, InternedData, InternedString, Mapping};
use crate::output::TRUNCATED;
use crate::profile::{Profile, Stack};

/// The frame and the mapping of [`TRUNCATED`]. Those of the profile follow.
const TRUNCATED_IID: u64 = 1;

/// The tables of strings.
#[derive(Clone, Copy)]
pub enum Table {
    Category,
    Event,
    Argument,
    Value,
    Function,
    BuildId,
    Path,
    Source,
}

pub struct Interner<'a> {
    profile: &'a Profile,
    /// What the next packet must define.
    pub fresh: Option<Box<InternedData>>,
    strings: [HashMap<Arc<str>, u64>; 8],
    /// The event name of each function, or 0.
    functions: Vec<u64>,
    mappings: HashSet<u64>,
    frames: HashSet<u64>,
    stacks: HashMap<(&'a [u32], bool), u64>,
}

impl<'a> Interner<'a> {
    pub fn new(profile: &'a Profile) -> Self {
        Self {
            profile,
            fresh: None,
            strings: Default::default(),
            functions: vec![0; profile.functions.len()],
            mappings: HashSet::default(),
            frames: HashSet::default(),
            stacks: HashMap::default(),
        }
    }

    pub fn string(&mut self, table: Table, text: &str) -> u64 {
        let known = &mut self.strings[table as usize];
        if let Some(&iid) = known.get(text) {
            return iid;
        }
        let iid = known.len() as u64 + 1;
        known.insert(text.into(), iid);
        let fresh = self.fresh.get_or_insert_default();
        let list = match table {
            Table::Category => &mut fresh.event_categories,
            Table::Event => &mut fresh.event_names,
            Table::Argument => &mut fresh.debug_annotation_names,
            Table::Value => &mut fresh.debug_annotation_string_values,
            Table::Function => &mut fresh.function_names,
            Table::BuildId => &mut fresh.build_ids,
            Table::Path => &mut fresh.mapping_paths,
            Table::Source => &mut fresh.source_paths,
        };
        let str = text.to_owned();
        list.push(InternedString { iid, str });
        iid
    }

    /// The name of a function, as that of a slice.
    pub fn function(&mut self, function: u32) -> u64 {
        if self.functions[function as usize] == 0 {
            let name = self.profile.function(function).0;
            self.functions[function as usize] = self.string(Table::Event, name);
        }
        self.functions[function as usize]
    }

    pub fn callstack(&mut self, stack: &'a Stack) -> u64 {
        let key = (&stack.frames[..], stack.truncated);
        if let Some(&iid) = self.stacks.get(&key) {
            return iid;
        }
        let iid = self.stacks.len() as u64 + 1;
        self.stacks.insert(key, iid);
        let mut frame_ids = Vec::from_iter(stack.truncated.then(|| self.truncated()));
        frame_ids.extend(stack.frames.iter().rev().map(|&frame| self.frame(frame)));
        let fresh = self.fresh.get_or_insert_default();
        fresh.callstacks.push(Callstack { iid, frame_ids });
        iid
    }

    fn truncated(&mut self) -> u64 {
        if self.frames.insert(TRUNCATED_IID) {
            let frame = Frame {
                iid: TRUNCATED_IID,
                function_name_id: self.string(Table::Function, TRUNCATED),
                mapping_id: self.mapping(TRUNCATED_IID, TRUNCATED, ""),
                ..Frame::default()
            };
            self.fresh.get_or_insert_default().frames.push(frame);
        }
        TRUNCATED_IID
    }

    fn frame(&mut self, index: u32) -> u64 {
        let iid = TRUNCATED_IID + 1 + u64::from(index);
        if self.frames.insert(iid) {
            let at = self.profile.frames[index as usize];
            let function = &self.profile.functions[at.function as usize];
            let module = &self.profile.modules[function.module as usize];
            let mapping = TRUNCATED_IID + 1 + u64::from(function.module);
            let source = function.source.as_ref();
            let frame = Frame {
                iid,
                function_name_id: self.string(Table::Function, &function.name),
                mapping_id: self.mapping(mapping, &module.path, &module.build_id),
                rel_pc: at.offset,
                source_path_iid: source.map_or(0, |path| self.string(Table::Source, path)),
                line_number: at.line,
            };
            self.fresh.get_or_insert_default().frames.push(frame);
        }
        iid
    }

    fn mapping(&mut self, iid: u64, path: &str, build_id: &str) -> u64 {
        if self.mappings.insert(iid) {
            // Readers put a slash before each part.
            let mapping = Mapping {
                iid,
                build_id: self.string(Table::BuildId, build_id),
                path_string_ids: vec![self.string(Table::Path, path.trim_start_matches('/'))],
            };
            self.fresh.get_or_insert_default().mappings.push(mapping);
        }
        iid
    }
}
