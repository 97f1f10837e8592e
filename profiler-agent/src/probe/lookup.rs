//! Finds the functions of a file that have a name.

use std::collections::BTreeMap;
use std::ops::Range;

use super::MAX_SITES;
use super::near::Candidates;
use super::pattern::{Pattern, split_clone};
use crate::image::Image;

/// A function that has the name: an overload, an instance of a template, a version or a clone.
#[derive(Debug, Default)]
pub struct Instance {
    pub start: u64,
    /// The starts of the parts that were moved out of it.
    pub cold: Vec<u64>,
    pub is_indirect: bool,
    pub is_cold: bool,
    pub is_abi0: bool,
    /// Whether it is a clone that has lost arguments.
    pub has_other_arguments: bool,
}

#[derive(Debug, Default)]
pub struct Lookup {
    /// At most one more than [`MAX_SITES`].
    pub instances: Vec<Instance>,
    /// The closest names, if there is no instance.
    pub near: Vec<String>,
    /// What all symbols with a size cover.
    pub sized: Vec<Range<u64>>,
    /// Whether its Go code has the calling convention with registers.
    pub has_go_registers: bool,
}

impl Lookup {
    pub fn new(image: &Image, name: &str) -> Self {
        let (pattern, mut lookup) = (Pattern::new(name), Self::default());
        let mut candidates = Candidates::new(name, pattern.words());
        let mut instances = BTreeMap::<u64, (Instance, Vec<u8>)>::new();
        let mut cold = Vec::new();
        let is_x86 = image.elf().and_then(|elf| elf.arch());
        let is_x86 = is_x86.is_some_and(|arch| arch.call_pushes);
        lookup.has_go_registers = image.go().is_some_and(|go| go.is_since_1_18());
        image.list_functions(|symbol| {
            let start = symbol.addresses.start;
            if !symbol.addresses.is_empty() {
                lookup.sized.push(symbol.addresses.clone());
            }
            // Go 1.17 has the table of 1.16, but it has this too.
            lookup.has_go_registers |= is_x86 && symbol.name == b"runtime.spillArgs";
            let Some(is_whole_name) = pattern.matches(symbol.name, symbol.version) else {
                if instances.is_empty() {
                    candidates.offer(symbol.name);
                }
                return;
            };
            let (_, suffix) = split_clone(symbol.name);
            let has = |tag: &str| memchr::memmem::find(suffix, tag.as_bytes());
            if let Some(at) = has(".cold").filter(|_| !is_whole_name) {
                let owner = &symbol.name[..symbol.name.len() - suffix.len() + at];
                cold.extend((cold.len() < 4 * MAX_SITES).then(|| (owner.to_vec(), start)));
            } else if has(".part").is_some() && !is_whole_name {
                // The function calls it, or jumps to it. It is all that is left if that was inlined.
                candidates.offer(symbol.name);
            } else if instances.len() <= MAX_SITES {
                let (instance, name) = instances.entry(start).or_default();
                *name = symbol.name.to_vec();
                instance.start = start;
                instance.is_indirect |= symbol.is_indirect;
                instance.is_cold |= has(".cold").is_some();
                instance.is_abi0 |= has(".abi0").is_some();
                let changes = [".isra", ".constprop", ".part", ".specialized", ".argprom"];
                instance.has_other_arguments |= changes.iter().any(|tag| has(tag).is_some());
            }
        });
        for (mut instance, name) in instances.into_values() {
            let own = cold.iter().filter(|(owner, _)| *owner == name);
            instance.cold = own.map(|&(_, start)| start).collect();
            lookup.instances.push(instance);
        }
        if lookup.instances.is_empty() {
            lookup.near = candidates.names();
        }
        lookup
    }
}
