//! The mappings, locations and functions that samples refer to.
//!
//! Every file is shown as if it were loaded at [`BASE`]. So profiles of different processes merge, no
//! address-space layout is given away, and pprof can name the code once it has the file.

use foldhash::fast::RandomState;

use super::{Strings, id, schema};
use crate::output::TRUNCATED;
use crate::profile::{Frame, Profile};

/// A location's address is this plus its offset in its file. pprof does not relocate a mapping at 0.
pub const BASE: u64 = 1 << 32;

type IndexSet<T> = indexmap::IndexSet<T, RandomState>;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Location<'a> {
    /// An instruction: its inlined frames, then the frame of the function that was called.
    Frames(&'a [u32]),
    /// A function as a whole.
    Function(u32),
    Truncated,
}

/// The locations that have been given IDs.
pub struct Code<'a> {
    profile: &'a Profile,
    locations: IndexSet<Location<'a>>,
    /// The ID of each frame that is a location by itself, or 0. It saves most of the hashing.
    alone: Vec<u64>,
}

impl<'a> Code<'a> {
    pub fn new(profile: &'a Profile) -> Self {
        Self {
            profile,
            locations: IndexSet::default(),
            alone: vec![0; profile.frames.len()],
        }
    }

    /// The locations of a stack.
    pub fn stack(&mut self, frames: &'a [u32], is_truncated: bool) -> Vec<u64> {
        let all = &self.profile.frames;
        let mut add = |location| id(self.locations.insert_full(location).0);
        let mut ids = Vec::with_capacity(frames.len() + 1);
        for frames in frames.split_inclusive(|&frame| !all[frame as usize].is_inlined) {
            ids.push(match *frames {
                [frame] => {
                    let known = &mut self.alone[frame as usize];
                    if *known == 0 {
                        *known = add(Location::Frames(frames));
                    }
                    *known
                }
                _ => add(Location::Frames(frames)),
            });
        }
        ids.extend(is_truncated.then(|| add(Location::Truncated)));
        ids
    }

    /// The location that stands for a whole function.
    pub fn function(&mut self, function: u32) -> u64 {
        id(self.locations.insert_full(Location::Function(function)).0)
    }

    /// Adds the tables to `message`, and returns the IDs of the kernel's mappings.
    pub fn write(self, strings: &mut Strings<'a>, message: &mut schema::Profile) -> Vec<u64> {
        let profile = self.profile;
        let (mut functions, mut mappings) = (IndexSet::default(), IndexSet::default());
        for (index, &location) in self.locations.iter().enumerate() {
            let frames = match location {
                Location::Frames(frames) => frames
                    .iter()
                    .map(|&at| profile.frames[at as usize])
                    .collect(),
                Location::Function(function) => vec![Frame {
                    function,
                    ..Frame::default()
                }],
                Location::Truncated => Vec::new(),
            };
            let mut line = |function, line: u32| schema::Line {
                function_id: id(functions.insert_full(function).0),
                line: line.into(),
            };
            let mut written = schema::Location {
                id: id(index),
                line: frames
                    .iter()
                    .map(|frame| line(Some(frame.function), frame.line))
                    .collect(),
                ..Default::default()
            };
            if let Some(frame) = frames.last() {
                // Locations without addresses have a mapping of their own, so that none is named again.
                let has_address = matches!(location, Location::Frames(_));
                let (name, module) = profile.function(frame.function);
                let (mapping, is_new) = mappings.insert_full((module, has_address));
                if is_new {
                    let start = module.code_offset.saturating_add(BASE);
                    message.mapping.push(schema::Mapping {
                        id: id(mapping),
                        // Go's pprof takes this for the start of the executable segment.
                        memory_start: start,
                        memory_limit: start,
                        file_offset: module.code_offset,
                        filename: strings.index(&module.path),
                        build_id: strings.index(&module.build_id),
                        has_functions: true,
                        ..Default::default()
                    });
                }
                written.mapping_id = id(mapping);
                if has_address {
                    written.address = frame.offset.saturating_add(BASE);
                }
                let is_named = !has_address || module.unnamed_offset(name).is_none();
                cover(&mut message.mapping[mapping], frame, is_named);
            } else {
                written.line.push(line(None, 0));
            }
            message.location.push(written);
        }
        for (index, function) in functions.into_iter().enumerate() {
            let function = function.map(|function| &profile.functions[function as usize]);
            let source = function.and_then(|function| function.source.as_deref());
            message.function.push(schema::Function {
                id: id(index),
                name: strings.index(function.map_or(TRUNCATED, |function| &function.name)),
                filename: strings.index(source.unwrap_or_default()),
            });
        }
        // pprof takes the first mapping for the main program.
        message.mapping.sort_by_key(|mapping| {
            let (module, has_address) = mappings[mapping.id as usize - 1];
            let is_program = module.path.starts_with('/') && !module.file_name().contains(".so");
            // A script has no build ID.
            (!is_program, module.build_id.is_empty(), !has_address)
        });
        let kernel = (1..)
            .zip(&mappings)
            .filter(|(_, (module, _))| module.is_kernel);
        kernel.map(|(id, _)| id).collect()
    }
}

/// Extends a mapping to `frame`.
fn cover(mapping: &mut schema::Mapping, frame: &Frame, is_named: bool) {
    mapping.memory_limit = mapping
        .memory_limit
        .max(frame.offset.saturating_add(BASE + 1));
    // pprof only looks for the files of mappings that have none of these.
    mapping.has_functions &= is_named;
    let has_lines = mapping.has_functions && (mapping.has_line_numbers || frame.line != 0);
    mapping.has_filenames = has_lines;
    mapping.has_line_numbers = has_lines;
    mapping.has_inline_frames = has_lines;
}
