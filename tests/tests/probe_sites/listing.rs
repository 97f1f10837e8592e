//! What objdump and nm say of a file.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use profiler_agent::image::Image;
use profiler_agent::probe::{Found, Role};
use tests::rig::output;

pub struct Listing {
    pub image: Image,
    /// Each instruction's text, by its address.
    pub code: BTreeMap<u64, String>,
    /// Each function's addresses, by its raw name and version.
    pub functions: BTreeMap<String, Range<u64>>,
}

impl Listing {
    pub fn of(path: impl AsRef<Path>) -> Result<Self> {
        let image = crate::open(&path)?;
        let is_arm = image.elf().unwrap().machine == object::elf::EM_AARCH64;
        let run = |tool: &str, flags: &[&str]| {
            let prefix = if is_arm { "aarch64-linux-gnu-" } else { "" };
            let mut tool = Command::new(format!("{prefix}{tool}"));
            output(tool.args(flags).arg(path.as_ref()))
        };
        let hex = |text: &str| u64::from_str_radix(text.trim(), 16).ok();
        let code = run("objdump", &["-d", "--no-show-raw-insn"])?;
        let code = code.lines().filter_map(|line| {
            let (address, text) = line.split_once(":\t")?;
            Some((hex(address)?, text.to_owned()))
        });
        let symbols = run("nm", &["-S"])? + &run("nm", &["-SD"])?;
        let functions = symbols.lines().filter_map(|line| {
            let [start, size, "T" | "t" | "W" | "i", name] =
                line.splitn(4, ' ').collect::<Vec<_>>()[..]
            else {
                return None;
            };
            Some((name.to_owned(), hex(start)?..hex(start)? + hex(size)?))
        });
        Ok(Self {
            code: code.collect(),
            functions: functions.collect(),
            image,
        })
    }

    /// The addresses of the sites that have `role`.
    pub fn places(&self, found: &Found, role: Role) -> Vec<u64> {
        let sites = found.sites.iter().filter(|site| site.role == role);
        sites.map(|site| self.address(site.offset)).collect()
    }

    pub fn address(&self, offset: u64) -> u64 {
        self.image.elf().unwrap().address(offset).unwrap()
    }

    /// The return instructions of these functions and of their cold parts.
    pub fn returns(&self, names: &[&str]) -> Vec<u64> {
        let parts = names
            .iter()
            .flat_map(|name| [name.to_string(), format!("{name}.cold")]);
        let code =
            parts.filter_map(|name| Some(self.code.range(self.functions.get(&name)?.clone())));
        let returns = code.flatten().filter(|(_, text)| is(text, &["ret"]));
        let mut returns: Vec<u64> = returns.map(|(&address, _)| address).collect();
        returns.sort_unstable();
        returns
    }

    /// Requires that each site starts an instruction of the kind that its role needs.
    pub fn check(&self, name: &str, found: &Found) {
        for site in &found.sites {
            let address = self.address(site.offset);
            let text = self.code.get(&address);
            let text = text.unwrap_or_else(|| panic!("{name}: {address:#x} starts no instruction"));
            let before = || self.code.range(..address).next_back().unwrap().1;
            let fits = match site.role {
                Role::Return => is(text, &["ret"]),
                Role::TailCall => is(text, &["jmp", "b", "br", "adrp", "endbr64"]),
                Role::AfterCall => is(before(), &["call", "bl"]),
                _ => true,
            };
            assert!(fits, "{name}: {:?} at {address:#x}, `{text}`", site.role);
        }
    }
}

/// Whether an instruction has one of `mnemonics`, perhaps after a prefix.
pub fn is(text: &str, mnemonics: &[&str]) -> bool {
    let prefixes = ["repz", "bnd", "addr32", "notrack"];
    let mnemonic = text
        .split_whitespace()
        .find(|word| !prefixes.contains(word));
    mnemonic.is_some_and(|mnemonic| mnemonics.contains(&mnemonic))
}
