//! Asks the running kernel for the name of one address, through eBPF. That takes microseconds, where
//! printing all of `/proc/kallsyms` takes tens of milliseconds. It needs Linux 5.13 and `CAP_BPF`.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::{Context, Result};
use aya::Ebpf;
use aya::maps::Map;
use aya::programs::{RawTracePoint, RawTracePointRunOptions, TestRun};
use profiler_ebpf::SYMBOL_BYTES;

use super::demangle::demangle;
use crate::record::Cursor;
use crate::sys::{SharedMemory, ebpf_loader};

/// A function of the running kernel.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Symbol {
    pub name: Arc<str>,
    pub range: Range<u64>,
    /// False in a module or an eBPF program, which may be replaced.
    pub is_core: bool,
}

pub struct Lookup {
    ebpf: Ebpf,
    text: SharedMemory,
    /// The functions of the kernel itself that have been asked for, by their ends.
    known: BTreeMap<u64, Symbol>,
}

impl Lookup {
    pub fn load() -> Result<Self> {
        let object = profiler_ebpf::objects::symbols().context("no object")?;
        let mut ebpf = ebpf_loader().btf(None).load(object)?;
        let program = ebpf.program_mut("name").context("no program")?;
        <&mut RawTracePoint>::try_from(program)?.load()?;
        let Some(Map::Array(map)) = ebpf.map("SYMBOL") else {
            anyhow::bail!("no map");
        };
        Ok(Self {
            text: SharedMemory::map(map.fd(), SYMBOL_BYTES)?,
            ebpf,
            known: BTreeMap::new(),
        })
    }

    pub fn symbol(&mut self, address: u64) -> Option<Symbol> {
        let next = self.known.range(address.checked_add(1)?..).next();
        if let Some((_, known)) = next.filter(|(_, known)| known.range.contains(&address)) {
            return Some(known.clone());
        }
        let program: &RawTracePoint = self.ebpf.program("name")?.try_into().ok()?;
        let mut options = RawTracePointRunOptions::default();
        options.args[0] = address;
        program.test_run(options).ok()?;
        let words = self.text.words().iter();
        let text: Vec<_> = words
            .flat_map(|word| word.load(Ordering::Relaxed).to_ne_bytes())
            .collect();
        let symbol = parse(str::from_utf8(Cursor(&text).text()).ok()?, address)?;
        if symbol.is_core {
            self.known.insert(symbol.range.end, symbol.clone());
        }
        Some(symbol)
    }
}

/// `name+0xoffset/0xsize`, with ` [module]` if it is in one.
fn parse(text: &str, address: u64) -> Option<Symbol> {
    let (symbol, module) = text.split_once(' ').unwrap_or((text, ""));
    let (name, place) = symbol.rsplit_once("+0x")?;
    let (offset, size) = place.split_once("/0x")?;
    let start = address.checked_sub(u64::from_str_radix(offset, 16).ok()?)?;
    // eBPF code is named after its hash or its number.
    let tag = ["bpf_prog_", "bpf_trampoline_"]
        .iter()
        .find_map(|prefix| name.strip_prefix(prefix)?.split('_').next());
    let is_generated =
        tag.is_some_and(|tag| tag.len() > 4 && tag.bytes().all(|byte| byte.is_ascii_hexdigit()));
    Some(Symbol {
        name: demangle(name.as_bytes()),
        range: start..start.checked_add(u64::from_str_radix(size, 16).ok()?)?,
        is_core: module.is_empty() && !is_generated,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tells_the_kernel_s_own_code_from_what_was_added() {
        let read = |text| parse(text, 0x1010).map(|it| (it.name.to_string(), it.range, it.is_core));
        assert_eq!(
            read("schedule+0x10/0xf0"),
            Some(("schedule".into(), 0x1000..0x10f0, true))
        );
        assert_eq!(read("0x1010"), None);
        let is_core = |text| read(text).map(|symbol| symbol.2);
        assert_eq!(is_core("bpf_prog_load+0x0/0x10"), Some(true));
        assert_eq!(
            is_core("bpf_prog_6696731213c876cc_frame+0x0/0x10"),
            Some(false)
        );
        assert_eq!(is_core("probe+0x0/0x10 [first]"), Some(false));
    }
}
