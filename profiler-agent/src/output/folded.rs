//! `folded`, which is `comm;root;...;leaf COUNT`, and the flame graph that is drawn from it.

use std::io::Write;

use anyhow::Result;
use foldhash::HashMap;
use inferno::flamegraph::{self, Options, Palette, color::MultiPalette};

use super::{About, TRUNCATED};
use crate::profile::Profile;

/// The sorted lines, one for each stack of names.
pub fn lines(profile: &Profile) -> Vec<String> {
    let names: Vec<_> = (0..profile.functions.len() as u32)
        .map(|function| {
            let (name, module) = profile.function(function);
            frame(name) + if module.is_kernel { "_[k]" } else { "" }
        })
        .collect();
    let mut samples = HashMap::<String, u64>::default();
    for (stack, weight) in &profile.stacks {
        let mut line = frame(&profile.owners[stack.owner as usize].comm);
        let functions = profile
            .functions_of(stack)
            .rev()
            .map(|function| names[function as usize].as_str());
        line.extend(
            stack
                .truncated
                .then_some(TRUNCATED)
                .into_iter()
                .chain(functions)
                .flat_map(|name| [";", name]),
        );
        *samples.entry(line).or_default() += weight.samples;
    }
    let mut lines: Vec<_> = samples
        .into_iter()
        .map(|(stack, count)| format!("{stack} {count}"))
        .collect();
    lines.sort_unstable();
    lines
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
    options.colors = Palette::Multi(MultiPalette::Java);
    options.deterministic = true;
    Ok(flamegraph::from_lines(
        &mut options,
        lines(profile).iter().map(String::as_str),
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
