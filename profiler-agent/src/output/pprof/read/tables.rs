//! The tables of a pprof file. An entry is decoded, and enters the profile, when a sample that is
//! kept first needs it: so a profile gains no name from outside its scope.

use std::ops::Range;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use foldhash::HashMap;
use prost::Message;

use crate::image::Module;
use crate::output::pprof::code::BASE;
use crate::output::pprof::notes::Notes;
use crate::output::pprof::{schema, wire};
use crate::profile::{Frame, Function, Profile, Stack};

#[derive(Default)]
pub struct Tables<'a> {
    pub notes: Notes,
    /// The names of the sample types.
    pub types: Vec<&'a str>,
    strings: Vec<&'a str>,
    /// By ID, as are the next two.
    mappings: Vec<(schema::Mapping, Option<u32>)>,
    functions: Vec<(&'a [u8], Option<u32>)>,
    locations: Vec<&'a [u8]>,
    /// What each location has become, if that is one frame. Apart from the rest, it stays in the cache.
    single: Vec<Option<u32>>,
    /// The other locations, as parts of `frames`. That of a stack that was cut short has none.
    several: HashMap<u64, Range<usize>>,
    frames: Vec<u32>,
    addresses: bool,
    /// Kept for its allocation.
    location: schema::Location,
}

/// A [`Function`] that hashes alike. Most are known from an earlier file, and need no copy.
#[derive(Hash)]
struct Borrowed<'a> {
    name: &'a str,
    module: u32,
    source: Option<&'a str>,
}

impl indexmap::Equivalent<Function> for Borrowed<'_> {
    fn equivalent(&self, function: &Function) -> bool {
        self.module == function.module
            && *self.name == *function.name
            && self.source == function.source.as_deref()
    }
}

fn by_id<T>(table: &mut [T], id: u64) -> Result<&mut T> {
    let entry = table.get_mut((id as usize).wrapping_sub(1));
    entry.context("an ID refers to nothing")
}

impl<'a> Tables<'a> {
    /// Splits a message into its tables and its samples.
    pub fn parse(mut bytes: &'a [u8], addresses: bool) -> Result<(Self, Vec<&'a [u8]>)> {
        let mut tables = Self {
            addresses,
            ..Self::default()
        };
        let (mut samples, mut types, mut comments) = (Vec::new(), Vec::new(), Vec::new());
        while !bytes.is_empty() {
            match wire::field(&mut bytes)? {
                (1, kind) => types.push(schema::ValueType::decode(kind)?.r#type as u64),
                (wire::SAMPLE, sample) => samples.push(sample),
                (3, mapping) => tables.mappings.push((Message::decode(mapping)?, None)),
                (4, location) => tables.locations.push(location),
                (5, function) => tables.functions.push((function, None)),
                (6, text) => tables.strings.push(str::from_utf8(text)?),
                (13, indices) => comments = wire::numbers(indices).collect::<Result<_>>()?,
                _ => {}
            }
        }
        tables.single = vec![None; tables.locations.len()];
        tables.mappings.sort_by_key(|(mapping, _)| mapping.id);
        let text = |index: u64| tables.strings.get(index as usize).map_or("", |text| *text);
        let notes = Notes::from_comments(comments.into_iter().map(text))?;
        (tables.types, tables.notes) = (types.into_iter().map(text).collect(), notes);
        Ok((tables, samples))
    }

    fn text(&self, index: i64) -> Result<&'a str> {
        let text = self.strings.get(index as usize);
        text.copied().context("an index refers to no string")
    }

    pub fn string(&self, index: i64) -> Result<Arc<str>> {
        self.text(index).map(Arc::from)
    }

    /// Gives `stack` the frames of the packed location `ids`.
    pub fn stack(&mut self, ids: &[u8], stack: &mut Stack, into: &mut Profile) -> Result<()> {
        stack.frames.clear();
        for id in wire::numbers(ids) {
            let id = id?;
            if let Some(&Some(frame)) = self.single.get((id as usize).wrapping_sub(1)) {
                stack.frames.push(frame);
                stack.truncated = false;
                continue;
            }
            let frames = match self.several.get(&id) {
                Some(known) => known.clone(),
                None => self.location(id, self.addresses, into)?,
            };
            stack.frames.extend(&self.frames[frames.clone()]);
            stack.truncated = frames.is_empty();
            match frames.len() {
                1 => *by_id(&mut self.single, id)? = self.frames.pop(),
                _ => _ = self.several.insert(id, frames),
            }
        }
        ensure!(!stack.frames.is_empty(), "a stack has no frame");
        Ok(())
    }

    /// The frame at a location, with its address.
    pub fn frame(&mut self, id: u64, into: &mut Profile) -> Result<u32> {
        let last = self.location(id, true, into)?.next_back();
        Ok(self.frames[last.context("a branch has no place")?])
    }

    /// The function that a location stands for.
    pub fn function(&mut self, id: u64, into: &mut Profile) -> Result<u32> {
        let location = schema::Location::decode(*by_id(&mut self.locations, id)?)?;
        let line = location.line.first().context("a location has no line")?;
        self.function_in(location.mapping_id, line.function_id, into)
    }

    fn location(&mut self, id: u64, addresses: bool, into: &mut Profile) -> Result<Range<usize>> {
        let mut location = std::mem::take(&mut self.location);
        location.clear();
        location.merge(*by_id(&mut self.locations, id)?)?;
        ensure!(location.id == id, "its locations are out of order");
        let (first, lines) = (self.frames.len(), &location.line);
        for (depth, line) in lines.iter().enumerate() {
            if location.mapping_id == 0 {
                break;
            }
            let mut frame = Frame {
                function: self.function_in(location.mapping_id, line.function_id, into)?,
                line: line.line as u32,
                ..Frame::default()
            };
            if addresses {
                frame.offset = location.address.saturating_sub(BASE);
                frame.is_inlined = depth + 1 < lines.len();
            }
            self.frames.push(into.frames.insert_full(frame).0 as u32);
        }
        self.location = location;
        Ok(first..self.frames.len())
    }

    fn function_in(&mut self, mapping: u64, id: u64, into: &mut Profile) -> Result<u32> {
        let function = match *by_id(&mut self.functions, id)? {
            (_, Some(known)) => return Ok(known),
            (bytes, None) => schema::Function::decode(bytes)?,
        };
        ensure!(function.id == id, "its functions are out of order");
        let wanted = Borrowed {
            name: self.text(function.name)?,
            module: self.module(mapping, into)?,
            source: Some(self.text(function.filename)?).filter(|file| !file.is_empty()),
        };
        let index = into.functions.get_index_of(&wanted).unwrap_or_else(|| {
            let function = Function {
                name: wanted.name.into(),
                module: wanted.module,
                source: wanted.source.map(Arc::from),
            };
            into.functions.insert_full(function).0
        }) as u32;
        Ok(*by_id(&mut self.functions, id)?.1.insert(index))
    }

    fn module(&mut self, id: u64, into: &mut Profile) -> Result<u32> {
        let mapping = match by_id(&mut self.mappings, id)? {
            (_, Some(known)) => return Ok(*known),
            (mapping, None) => mapping.clone(),
        };
        let module = Module {
            path: self.string(mapping.filename)?,
            build_id: self.string(mapping.build_id)?,
            is_kernel: self.notes.kernel.contains(&id),
            code_offset: mapping.file_offset,
        };
        let index = into.modules.insert_full(module).0 as u32;
        Ok(*by_id(&mut self.mappings, id)?.1.insert(index))
    }
}
