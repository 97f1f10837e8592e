//! The offsets of members in the running kernel's structures, from its BTF.

use anyhow::{Context, Result};

use crate::record::Cursor;

const PATH: &str = "/sys/kernel/btf/vmlinux";
const STRUCT: u32 = 4;
const UNION: u32 = 5;
const FUNCTION: u32 = 12;

/// The kernel's description of its types: `Documentation/bpf/btf.rst`.
pub struct Btf {
    bytes: Vec<u8>,
    /// Where each type is, from the ID 1 on.
    types: Vec<usize>,
    strings: usize,
}

impl Btf {
    /// That of the running kernel.
    pub fn read() -> Result<Self> {
        let bytes = std::fs::read(PATH).with_context(|| format!("cannot read {PATH}"))?;
        Self::index(bytes).with_context(|| format!("{PATH} is malformed"))
    }

    /// The offset in bytes of a member of `structure`, or of a member of that, and so on.
    pub fn offset(&self, structure: &str, path: &[&str]) -> Result<u32> {
        let found = self.find(STRUCT, structure).and_then(|id| {
            path.iter().try_fold((id, 0), |(id, offset), name| {
                let (id, bits) = self.member(id, name)?;
                Some((id, offset + bits / 8))
            })
        });
        let missing = || format!("this kernel has no {structure}.{}", path.join("."));
        Ok(found.with_context(missing)?.1)
    }

    /// Whether the kernel has a function of this name.
    pub fn has_function(&self, name: &str) -> bool {
        self.find(FUNCTION, name).is_some()
    }

    /// The ID of a type.
    fn find(&self, kind: u32, name: &str) -> Option<u32> {
        let is_it = |&at: &usize| {
            self.kind(at).is_some_and(|found| found.0 == kind) && self.is_named(at, name)
        };
        Some(self.types.iter().position(is_it)? as u32 + 1)
    }

    fn index(bytes: Vec<u8>) -> Option<Self> {
        let mut btf = Self {
            bytes,
            types: Vec::new(),
            strings: 0,
        };
        let [header, types, len, strings] =
            [4, 8, 12, 16].map(|at| btf.word(at).map(|word| word as usize));
        let (mut at, end) = (header? + types?, header? + types? + len?);
        btf.strings = header? + strings?;
        while at < end {
            btf.types.push(at);
            at += 12
                + match btf.kind(at)? {
                    (1 | 14 | 17, _) => 4,
                    (3, _) => 12,
                    (STRUCT | UNION | 15 | 19, count) => 12 * count,
                    (6 | 13, count) => 8 * count,
                    (..=18, _) => 0,
                    // The size of a newer kind is not known, but the types before it are.
                    _ => break,
                };
        }
        Some(btf)
    }

    /// The type and the bit offset of a member, which may be in an anonymous one.
    fn member(&self, id: u32, name: &str) -> Option<(u32, u32)> {
        let at = *self.types.get(id.checked_sub(1)? as usize)?;
        match self.kind(at)? {
            (STRUCT | UNION, count) => (at + 12..).step_by(12).take(count).find_map(|member| {
                let (id, bits) = (self.word(member + 4)?, self.word(member + 8)? & 0xff_ffff);
                if self.word(member)? == 0 {
                    self.member(id, name).map(|(id, more)| (id, bits + more))
                } else {
                    self.is_named(member, name).then_some((id, bits))
                }
            }),
            // A typedef or a qualifier.
            (8..=11 | 18, _) => self.member(self.word(at + 8)?, name),
            _ => None,
        }
    }

    /// With the number of its members.
    fn kind(&self, at: usize) -> Option<(u32, usize)> {
        self.word(at + 4)
            .map(|info| (info >> 24 & 0x1f, info as usize & 0xffff))
    }

    fn is_named(&self, at: usize, name: &str) -> bool {
        let text = self
            .word(at)
            .and_then(|offset| self.bytes.get(self.strings + offset as usize..));
        text.is_some_and(|text| matches!(text.strip_prefix(name.as_bytes()), Some([0, ..])))
    }

    fn word(&self, at: usize) -> Option<u32> {
        Cursor(self.bytes.get(at..)?).u32().ok()
    }
}
