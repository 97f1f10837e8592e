//! Adds to a finished profile what is too slow to find while sampling.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;

use foldhash::HashMap;

use super::{Edge, Frame, Function, Profile, Stack};
use crate::image::{Image, Images, Module, SourceLine, debuginfod};

/// What takes the place of functions and frames. Those that it replaces keep their indices.
#[derive(Default)]
struct Changes {
    functions: HashMap<u32, u32>,
    /// Leaf first.
    frames: HashMap<u32, Vec<u32>>,
}

/// Names what debuginfod can name. With `inline`, frames get their source lines, and the functions
/// that were inlined into them.
pub fn refine(profile: &mut Profile, images: &Images, inline: bool) {
    if !inline && !debuginfod::is_enabled() {
        return;
    }
    let mut contents = vec![(Vec::new(), Vec::new()); profile.modules.len()];
    for (index, function) in (0..).zip(&profile.functions) {
        let (module, (unnamed, _)) = (
            &profile.modules[function.module as usize],
            &mut contents[function.module as usize],
        );
        unnamed.extend(module.unnamed_offset(&function.name).map(|at| (index, at)));
    }
    for (index, frame) in (0..).zip(&profile.frames) {
        let module = profile.functions[frame.function as usize].module;
        contents[module as usize].1.push(index);
    }
    let open: HashMap<&Module, &Rc<Image>> = images
        .iter()
        .filter(|image| image.elf().is_some())
        .map(|image| (&image.module, image))
        .collect();

    let (mut changes, mut without_dwarf) = (Changes::default(), BTreeSet::new());
    for (index, (unnamed, frames)) in contents.into_iter().enumerate() {
        let module = profile.modules[index].clone();
        let is_script = |&frame: &u32| {
            profile
                .script(profile.frames[frame as usize].function)
                .is_some()
        };
        if frames.iter().any(is_script)
            || !module.path.starts_with('/')
            || !inline && unnamed.is_empty()
        {
            continue;
        }
        let image = open.get(&module).copied().cloned();
        let Some(image) = image.or_else(|| Image::reopen(&module).map(Rc::new)) else {
            without_dwarf.extend(inline.then(|| module.file_name().to_owned()));
            continue;
        };
        if inline && !image.has_dwarf() || !unnamed.is_empty() && !image.has_all_symbols() {
            image.download_debug_file();
        }
        let names: Vec<_> = unnamed
            .iter()
            .map(|&(old, offset)| (old, image.function(offset).name))
            .collect();
        let offsets = frames
            .iter()
            .map(|&frame| profile.frames[frame as usize].offset);
        let lines = inline.then(|| image.source_lines(&offsets.collect::<Vec<_>>()));
        if !images.is_unchanged(&image) {
            continue;
        }
        changes.rename(profile, names);
        if let Some(None) = lines {
            without_dwarf.insert(module.file_name().to_owned());
        }
        let mut lines = lines.flatten().unwrap_or_default().into_iter();
        for frame in frames {
            changes.expand(profile, frame, lines.next().unwrap_or_default());
        }
    }
    changes.apply(profile);
    if !without_dwarf.is_empty() {
        let shown: Vec<_> = without_dwarf.iter().take(8).map(String::as_str).collect();
        let more = if shown.len() < without_dwarf.len() {
            " and others"
        } else {
            ""
        };
        log::warn!("--inline found no DWARF for {}{more}", shown.join(", "));
    }
}

impl Changes {
    fn rename(&mut self, profile: &mut Profile, names: Vec<(u32, Arc<str>)>) {
        for (old, name) in names {
            let function = Function {
                name,
                ..profile.functions[old as usize].clone()
            };
            let new = profile.functions.insert_full(function).0 as u32;
            self.functions.insert(old, new);
        }
    }

    fn function(&self, old: u32) -> u32 {
        self.functions.get(&old).copied().unwrap_or(old)
    }

    fn expand(&mut self, profile: &mut Profile, old: u32, lines: Vec<SourceLine>) {
        let mut frame = profile.frames[old as usize];
        frame.function = self.function(frame.function);
        let called = profile.functions[frame.function as usize].clone();
        let inlined = lines.len().saturating_sub(1);
        let mut frames = Vec::new();
        for (depth, line) in lines.into_iter().enumerate() {
            let is_inlined = depth < inlined;
            // The function that was called keeps the name that it has without `inline`.
            let name = match line.function {
                Some(name) if is_inlined => name,
                None if is_inlined => continue,
                _ => called.name.clone(),
            };
            let function = Function {
                name,
                source: line.file,
                ..called.clone()
            };
            frames.push(Frame {
                function: profile.functions.insert_full(function).0 as u32,
                line: line.line,
                is_inlined,
                ..frame
            });
        }
        if frames.is_empty() {
            frames.push(frame);
        }
        let indices = frames
            .into_iter()
            .map(|frame| profile.frames.insert_full(frame).0 as u32);
        self.frames.insert(old, indices.collect());
    }

    fn frames_of(&self, stack: &Stack) -> Vec<u32> {
        let frames = stack.frames.iter().flat_map(|frame| {
            (self.frames.get(frame)).map_or(std::slice::from_ref(frame), Vec::as_slice)
        });
        frames.copied().collect()
    }

    fn apply(&self, profile: &mut Profile) {
        for (_, stack) in profile.timeline.stacks_mut() {
            stack.frames = self.frames_of(stack);
        }
        for call in &mut profile.timeline.calls {
            call.function = self.function(call.function);
        }
        for stacks in [&mut profile.stacks, &mut profile.traced_stacks] {
            for (stack, weight) in std::mem::take(stacks) {
                let frames = self.frames_of(&stack);
                *stacks.entry(Stack { frames, ..stack }).or_default() += weight;
            }
        }
        profile.reframe_operations(|frame| self.frames.get(frame).cloned().unwrap_or(vec![*frame]));
        for (edge, taken) in std::mem::take(&mut profile.branches) {
            let [from, to] = [edge.from, edge.to].map(|frame| {
                let called = self.frames.get(&frame).and_then(|frames| frames.last());
                called.copied().unwrap_or(frame)
            });
            *profile
                .branches
                .entry(Edge { from, to, ..edge })
                .or_default() += taken;
        }
        for ((owner, function), traced) in std::mem::take(&mut profile.traced) {
            let key = (owner, self.function(function));
            *profile.traced.entry(key).or_default() += traced;
        }
    }
}
