//! The licences of the crates that are compiled into the agent.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use serde_json::Value;

use super::NAME;
use crate::process::{cargo, output};

const TARGETS: [&str; 2] = ["x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"];

/// A list of the crates, and each text of a licence once.
pub fn of_dependencies() -> Result<String> {
    let mut tree = cargo(&["tree", "--locked", "--package", NAME, "--prefix=none"]);
    tree.args(["--edges=normal,no-proc-macro", "--format={p}"]);
    let tree = output(tree.args(TARGETS.map(|target| format!("--target={target}"))))?;
    let linked: BTreeSet<_> = tree
        .lines()
        .filter_map(|line| {
            let (name, rest) = line.split_once(" v")?;
            Some((name, rest.split(' ').next()?))
        })
        .collect();

    let mut metadata = cargo(&["metadata", "--locked", "--format-version=1"]);
    metadata.args(TARGETS.map(|target| format!("--filter-platform={target}")));
    let metadata: Value = serde_json::from_str(&output(&mut metadata)?)?;
    let mut notices = format!(
        "{NAME} is under LICENSE-MIT or LICENSE-APACHE, at your option.\n\n\
         It holds Rust's standard library (MIT OR Apache-2.0) and these crates, unchanged.\n\
         The source of each is at https://crates.io/crates/NAME/VERSION.\n\n"
    );
    let mut texts = BTreeMap::<String, Vec<&str>>::new();
    for package in metadata["packages"].as_array().context("no packages")? {
        let [name, version, licence, manifest] = ["name", "version", "license", "manifest_path"]
            .map(|key| package[key].as_str().unwrap_or_default());
        if package["source"].is_null() || !linked.contains(&(name, version)) {
            continue;
        }
        notices += &format!("  {name} {version}: {licence}\n");
        for file in fs::read_dir(Path::new(manifest).with_file_name(""))? {
            let file = file?;
            let title = file.file_name().to_string_lossy().to_ascii_uppercase();
            let starts = ["LICEN", "COPYING", "COPYRIGHT", "NOTICE"];
            if starts.iter().any(|start| title.starts_with(start))
                && let Ok(text) = fs::read_to_string(file.path())
            {
                texts.entry(text.trim().into()).or_default().push(name);
            }
        }
    }
    for (text, crates) in texts {
        notices += &format!("\n======== {}\n\n{text}\n", crates.join(", "));
    }
    Ok(notices)
}
