//! What to say when no file has what a rule names.

use std::path::PathBuf;

use anyhow::{Error, anyhow};

use super::near::Nearest;
use super::{Name, Rule, Subject, Target};
use crate::text::printable;

/// Why `rule` has no sites in any of `files`. `near` is what all of them suggested.
///
/// For a pair of which one point was found, see [`explain_missing_target`].
pub fn explain_missing(rule: &Rule, near: &[String], files: &[PathBuf]) -> Error {
    let targets = match &rule.subject {
        Subject::Function(name) => vec![Target::Function(name.clone())],
        Subject::Pair { begin, end } => vec![begin.target.clone(), end.target.clone()],
        Subject::Syscall { name, .. } => return anyhow!("the system call {name} is in no file"),
    };
    let mut reasons: Vec<_> = (targets.iter())
        .map(|target| explain_missing_target(target, near, files).to_string())
        .collect();
    reasons.dedup();
    anyhow!(reasons.join("\nOr else: "))
}

/// Why `target` is in none of `files`.
pub fn explain_missing_target(target: &Target, near: &[String], files: &[PathBuf]) -> Error {
    let wanted = match target {
        Target::Function(name) => name
            .function
            .split('@')
            .next()
            .unwrap_or_default()
            .to_owned(),
        usdt => usdt.to_string(),
    };
    let mut nearest = Nearest::new(&wanted);
    near.iter().for_each(|name| nearest.offer(name));
    let near = nearest.names();
    let hint = (!near.is_empty()).then(|| format!("did you mean `{}`?", near.join("`, `")));
    let Target::Function(name) = target else {
        let hint = hint.unwrap_or("`readelf --notes FILE` lists those of a file".into());
        return anyhow!("there is no probe `{target}`; {hint}");
    };
    if let Some(language) = language(name, files, !near.is_empty()) {
        return anyhow!(
            "there is no native function `{name}`, and a {language} function cannot be a trigger: it has no machine code in any file. Name a native function, a system call such as 'syscall:fsync > 10ms', or two USDT probes{}",
            hint.map(|hint| format!("; or {hint}")).unwrap_or_default()
        );
    }
    if let Some(file) = &name.file
        && !files.iter().any(|path| name.admits(path))
    {
        let mut nearest = Nearest::new(file);
        file_names(files).for_each(|name| nearest.offer(&name));
        let hint = nearest.names().into_iter().next();
        let hint = hint.map(|name| format!("; did you mean `{name}`?"));
        return anyhow!(
            "no file called `{file}` is loaded{}",
            hint.unwrap_or_default()
        );
    }
    let hint = hint.unwrap_or(
        "it may have been inlined into all its callers, or its file may be stripped and need its debug package".into(),
    );
    anyhow!("there is no function `{name}`; {hint}")
}

fn file_names(files: &[PathBuf]) -> impl Iterator<Item = std::sync::Arc<str>> {
    let names = files.iter().filter_map(|path| path.file_name());
    names.map(|name| printable(name.as_encoded_bytes()))
}

/// The language of a runtime among `files`, if `name` may be one of its functions.
fn language(name: &Name, files: &[PathBuf], has_near: bool) -> Option<&'static str> {
    let has =
        |prefix| file_names(files).any(|name| name.trim_start_matches("lib").starts_with(prefix));
    let is_in = |ending| name.file.as_ref().map(|file| file.ends_with(ending));
    // Both have plain names too, so only a native function of nearly that name speaks against them.
    let may_be = !has_near || name.function.contains(['.', '/', '#']);
    if has("jvm.so") && is_in(".java").unwrap_or(may_be) {
        Some("Java")
    } else if has("python") && is_in(".py").unwrap_or(true) {
        Some("Python")
    } else {
        None
    }
}
