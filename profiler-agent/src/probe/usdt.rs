//! Probes that a program defines itself, in the notes of SystemTap's `sys/sdt.h`.

use anyhow::{Context, Result, ensure};
use profiler_ebpf::unwind::Arch;

use super::code::Code;
use super::near::Nearest;
use super::{Found, Key, Operand, Role, Site};
use crate::image::Image;
use crate::record::Cursor;
use crate::text::printable;
use crate::unwind::cfi::X86_WORDS;

const NT_STAPSDT: u32 = 3;
/// The notes are read up to this size.
const MAX_BYTES: u64 = 16 << 20;

struct Note<'a> {
    address: u64,
    /// Where `.stapsdt.base` was when the other addresses were written.
    base: u64,
    semaphore: u64,
    provider: &'a [u8],
    name: &'a [u8],
    arguments: &'a [u8],
}

/// The sites of one point of a pair.
pub fn points(
    image: &Image,
    (provider, name): (&str, &str),
    role: Role,
    argument: Option<u8>,
) -> Result<Found> {
    let Some(section) = image.elf().and_then(|elf| elf.section(b".note.stapsdt")) else {
        return Ok(Found::default());
    };
    let offsets = &section.offsets;
    let mut bytes = vec![0; (offsets.end - offsets.start).min(MAX_BYTES) as usize];
    image.read(offsets.start, &mut bytes);
    let code = Code::new(image, Vec::new());
    // DTrace writes `gc-start` for `gc__start`.
    let wanted = format!("usdt:{provider}:{name}");
    let spelling = |name: &str| name.replace("__", "-");
    let (mut found, mut nearest) = (Found::default(), Nearest::new(&wanted));
    // The linker leaves the notes of functions that it dropped at address 0.
    for note in notes(&bytes).filter(|note| note.address != 0) {
        let own = format!("usdt:{}:{}", printable(note.provider), printable(note.name));
        match &code {
            Ok(code) if spelling(&own) == spelling(&wanted) => {
                found.sites.push(site(code, &note, role, argument)?);
            }
            _ => nearest.offer(&own),
        }
    }
    if found.sites.is_empty() {
        found.near = nearest.names();
    }
    Ok(found)
}

fn notes(mut bytes: &[u8]) -> impl Iterator<Item = Note<'_>> {
    let all = std::iter::from_fn(move || {
        let mut header = Cursor(bytes);
        let (owner_len, len, kind) = (header.u32().ok()?, header.u32().ok()?, header.u32().ok()?);
        let padded = |len: u32| (len as usize).next_multiple_of(4);
        let (owner, rest) = header.0.split_at_checked(padded(owner_len))?;
        let content = rest.get(..len as usize)?;
        bytes = rest.get(padded(len)..).unwrap_or_default();
        Some((owner == b"stapsdt\0" && kind == NT_STAPSDT).then_some(content))
    });
    all.flatten().filter_map(|content| {
        let mut fields = Cursor(content);
        let (address, base, semaphore) =
            (fields.u64().ok()?, fields.u64().ok()?, fields.u64().ok()?);
        let mut texts = fields.0.split(|&byte| byte == 0);
        Some(Note {
            address,
            base,
            semaphore,
            provider: texts.next()?,
            name: texts.next()?,
            arguments: texts.next()?,
        })
    })
}

fn site(code: &Code<'_>, note: &Note<'_>, role: Role, argument: Option<u8>) -> Result<Site> {
    let base = code
        .elf
        .section(b".stapsdt.base")
        .filter(|_| note.base != 0);
    let shift = base.map_or(0, |base| base.addresses.start.wrapping_sub(note.base));
    let instruction = code.instruction(note.address.wrapping_add(shift))?;
    ensure!(instruction.is_idle, "its note does not lead to a `nop`");
    let key = match argument {
        None => Key::Thread,
        Some(number) => {
            let text = printable(note.arguments);
            let all = arguments(&text);
            let one = all.get(usize::from(number).wrapping_sub(1));
            let one =
                one.with_context(|| format!("it has no argument {number}, only {}", all.len()))?;
            Key::Argument(operand(&code.arch, one).with_context(|| {
                format!("its argument {number} is `{one}`, and only an integer in a register or at a fixed distance from one can be read")
            })?)
        }
    };
    let semaphore = (note.semaphore != 0).then(|| code.offset(note.semaphore.wrapping_add(shift)));
    Ok(Site {
        semaphore: semaphore
            .transpose()
            .context("its semaphore cannot be set")?,
        ..code.site(&instruction, role, key)?
    })
}

/// Splits at spaces, but not at that in arm64's `8@[sp, 16]`.
fn arguments(text: &str) -> Vec<String> {
    let text = text.replace(", ", ",");
    text.split_whitespace().map(str::to_owned).collect()
}

/// Parses a size and an operand of the assembler, such as `-4@-20(%rbp)`.
fn operand(arch: &Arch, text: &str) -> Option<Operand> {
    let (size, place) = text.split_once('@').unwrap_or(("8", text));
    let bytes = size.trim_start_matches('-').parse().ok();
    let bytes = bytes.filter(|bytes| matches!(bytes, 1 | 2 | 4 | 8))?;
    let register = |name| match arch.call_pushes {
        true => x86_register(name),
        false => a64_register(name),
    };
    let memory = match arch.call_pushes {
        true => (place
            .strip_suffix(')')
            .and_then(|place| place.split_once('(')))
        .map(|(distance, base)| (base, distance)),
        false => (place
            .strip_suffix(']')
            .and_then(|place| place.strip_prefix('[')))
        .map(|place| place.split_once(',').unwrap_or((place, ""))),
    };
    let (base, displacement) = match (memory, register(place)) {
        (Some((base, "")), _) => (Some(register(base)?), 0),
        (Some((base, distance)), _) => (Some(register(base)?), number(distance)?),
        (None, Some(register)) => (Some(register), 0),
        (None, None) if arch.call_pushes => (None, number(place.strip_prefix('$')?)?),
        (None, None) => (None, number(place)?),
    };
    Some(Operand {
        base,
        displacement,
        is_indirect: memory.is_some(),
        bytes,
    })
}

fn number(text: &str) -> Option<i32> {
    let text = text.trim_start_matches('#');
    match text.split_once("0x") {
        Some((sign, digits)) => i32::from_str_radix(&[sign, digits].concat(), 16).ok(),
        None => text.parse().ok(),
    }
}

fn x86_register(name: &str) -> Option<u8> {
    /// In DWARF's order, each with the name of its low byte.
    const NAMED: [(&str, &str); 8] = [
        ("ax", "al"),
        ("dx", "dl"),
        ("cx", "cl"),
        ("bx", "bl"),
        ("si", "sil"),
        ("di", "dil"),
        ("bp", "bpl"),
        ("sp", "spl"),
    ];
    let name = name.strip_prefix('%')?;
    let word = name.strip_prefix(['r', 'e']).unwrap_or(name);
    let named = NAMED
        .iter()
        .position(|&(own, byte)| own == word || byte == name);
    let numbered = || {
        word.trim_end_matches(['d', 'w', 'b'])
            .parse()
            .ok()
            .filter(|&number| number >= 8)
    };
    X86_WORDS.get(named.or_else(numbered)?).copied()
}

fn a64_register(name: &str) -> Option<u8> {
    let number = || name.strip_prefix(['x', 'w'])?.parse().ok();
    match name {
        "sp" => Some(Arch::AARCH64.sp),
        _ => number().filter(|&number| number <= 30),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_the_operands_of_both_assemblers() {
        let (x86, arm) = (Arch::X86_64, Arch::AARCH64);
        for (arch, text, expected) in [
            (x86, "8@%rdi", Some((Some(14), 0, false, 8))),
            (x86, "-4@%r12d", Some((Some(3), 0, false, 4))),
            (x86, "1@%sil", Some((Some(13), 0, false, 1))),
            (x86, "-4@-20(%rbp)", Some((Some(4), -20, true, 4))),
            (x86, "2@(%rsp)", Some((Some(19), 0, true, 2))),
            (x86, "8@-0x10(%rax)", Some((Some(10), -16, true, 8))),
            (x86, "-4@$-5", Some((None, -5, false, 4))),
            (x86, "1@%ah", None),
            (x86, "8f@%rax", None),
            (x86, "4@count(%rip)", None),
            (x86, "8@(%rax,%rdx,8)", None),
            (arm, "-4@x19", Some((Some(19), 0, false, 4))),
            (arm, "8@[sp, 16]", Some((Some(31), 16, true, 8))),
            (arm, "8@[x1]", Some((Some(1), 0, true, 8))),
            (arm, "4@7", Some((None, 7, false, 4))),
            (arm, "8@[x0, x1]", None),
        ] {
            let found = operand(&arch, &arguments(&format!("4@0 {text}"))[1]);
            let found = found.map(|one| (one.base, one.displacement, one.is_indirect, one.bytes));
            assert_eq!(found, expected, "{text}");
        }
    }
}
