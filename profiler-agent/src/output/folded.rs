//! `folded`, which is `comm;root;...;leaf COUNT`, and the flame graph that is drawn from it.

use std::io::Write;

use anyhow::Result;
use foldhash::HashMap;
use inferno::flamegraph::{self, Options, Palette, color::MultiPalette};

use super::{About, TRUNCATED};
use crate::profile::{Profile, State, Weight};

/// The lines of a profile, one for each stack of names. They can be many times its size, so each
/// is spelled out only when it is needed.
pub struct Lines {
    /// Each name with the separator after it, sorted, so that indices compare as their text does.
    words: Vec<String>,
    /// The words of each line, and its samples.
    lines: Vec<(Box<[u32]>, u64)>,
}

impl Lines {
    /// In ascending order.
    pub fn iter(&self) -> impl Iterator<Item = String> {
        self.lines.iter().map(|(words, samples)| {
            let words = words.iter().map(|&word| self.words[word as usize].as_str());
            let mut line = String::with_capacity(words.clone().map(str::len).sum::<usize>() + 20);
            line.extend(words);
            line + &samples.to_string()
        })
    }
}

pub fn lines(profile: &Profile) -> Lines {
    // A frame of a script has its line, and any other only its function.
    let mut places = indexmap::IndexSet::<_, foldhash::fast::RandomState>::default();
    let frames = profile.frames.iter().map(|frame| {
        let line = profile.script(frame.function).map_or(0, |_| frame.line);
        places.insert_full((frame.function, line)).0
    });
    let frames: Vec<_> = frames.collect();
    let functions = places.iter().map(|&(function, line)| {
        let (name, module) = profile.function(function);
        match profile.script(function) {
            Some(file) => frame(&format!("{name} ({file}:{line})")),
            None => frame(name) + if module.is_kernel { "_[k]" } else { "" },
        }
    });
    let comms = profile.owners.iter().map(|owner| frame(&owner.comm));
    let names = functions.chain(comms).chain([TRUNCATED.to_owned()]);
    let spellings: Vec<_> = names.map(|name| [format!("{name};"), name + " "]).collect();
    let mut words = spellings.as_flattened().to_vec();
    words.sort_unstable();
    words.dedup();
    let index = |spelling: &String| words.partition_point(|word| word < spelling) as u32;
    // For each name, its word within a line and at the end of one.
    let names: Vec<_> = spellings
        .iter()
        .map(|both| both.each_ref().map(index))
        .collect();
    let (comms, truncated) = (&names[places.len()..], names[names.len() - 1]);
    let frames: Vec<_> = frames.into_iter().map(|place| names[place]).collect();

    let (mut lines, mut line) = (HashMap::<Box<[u32]>, u64>::default(), Vec::new());
    let (sample_ns, mut waited) = (sample_ns(profile), 0);
    for (stack, weight) in &profile.stacks {
        // A wait counts as the samples that its time would have had. What is left over goes to the next.
        let count = if stack.state == State::Running {
            weight.samples
        } else {
            let before = (waited + sample_ns / 2) / sample_ns;
            waited += weight.period;
            (waited + sample_ns / 2) / sample_ns - before
        };
        if count == 0 {
            continue;
        }
        line.clear();
        line.push(comms[stack.owner as usize][0]);
        line.extend(stack.truncated.then_some(truncated[0]));
        let from_root = stack.frames.iter().enumerate().rev();
        line.extend(
            from_root.map(|(depth, &frame)| frames[frame as usize][usize::from(depth == 0)]),
        );
        match lines.get_mut(&line[..]) {
            Some(samples) => *samples += count,
            None => _ = lines.insert(line[..].into(), count),
        }
    }
    let mut lines = Vec::from_iter(lines);
    lines.sort_unstable();
    Lines { words, lines }
}

/// The time that one sample stands for. Where there are none, it is 100 µs.
fn sample_ns(profile: &Profile) -> u64 {
    let mut all = Weight::default();
    let running = profile
        .stacks
        .iter()
        .filter(|(stack, _)| stack.state == State::Running);
    running.for_each(|(_, &weight)| all += weight);
    all.period
        .checked_div(all.samples)
        .unwrap_or(100_000)
        .max(1)
}

pub fn write_svg(profile: &Profile, about: &About, out: &mut impl Write) -> Result<()> {
    if profile.stacks.is_empty() {
        let text = r#"<text x="10" y="25" font-family="monospace">No samples.</text>"#;
        return Ok(writeln!(
            out,
            r#"<svg xmlns="http://www.w3.org/2000/svg" width="200" height="40">{text}</svg>"#
        )?);
    }
    let mut options = Options::default();
    options.title.clone_from(&about.title);
    // This palette sets kernel frames apart. Colours follow names, so they are the same in every graph.
    options.colors = Palette::Multi(MultiPalette::Perl);
    options.deterministic = true;
    let lines: Vec<_> = lines(profile).iter().collect();
    Ok(flamegraph::from_lines(
        &mut options,
        lines.iter().map(String::as_str),
        out,
    )?)
}

/// Changes what readers of this format would take for a separator, a comment or a second count.
fn frame(name: &str) -> String {
    let mut name = name.trim().replace(';', ":");
    if let Some((words, last)) = name.rsplit_once(' ')
        && last
            .bytes()
            .all(|byte| byte.is_ascii_digit() || byte == b'.')
    {
        name = format!("{words}_{last}");
    }
    if name.is_empty() || name.starts_with('#') {
        name.insert(0, '_');
    }
    name
}
