//! Rules for arm64's vDSO, which Linux links without `.eh_frame`, from its instructions.
//!
//! Frame pointers would be wrong there: `clock_gettime` keeps no frame, so they would skip its caller.
//! The encodings are those of the Arm Architecture Reference Manual, C4.1.

use profiler_ebpf::unwind::{Arch, Kind, Rule, Saved};

use super::cfi::at_entry;

const ARCH: Arch = Arch::AARCH64;
const SP: u32 = 31;
/// The link register, and the two others that rules follow.
const FOLLOWED: [u32; 3] = [30, ARCH.fp as u32, ARCH.extra as u32];

/// What a function has put on the stack.
#[derive(Clone, Copy, Default)]
struct Frame {
    size: i32,
    /// Where each of [`FOLLOWED`] is saved, from the CFA.
    slots: [Option<i32>; 3],
}

/// A rule for each instruction of `code`, which must have no jump table. An instruction that no
/// earlier one leads to begins a function.
pub fn rules(code: &[u8]) -> Vec<Rule> {
    let code = code.as_chunks().0;
    let mut rules = vec![None; code.len()];
    for entry in 0..code.len() {
        let mut paths = vec![(entry, Some(Frame::default()))];
        while let Some((index, frame)) = paths.pop() {
            if let Some(rule @ None) = rules.get_mut(index) {
                *rule = Some(frame.map_or(Rule::of(Kind::UNKNOWN), Frame::rule));
                let word = u32::from_le_bytes(code[index]);
                let after = frame.and_then(|frame| frame.after(word));
                let next = successors(word).into_iter().flatten();
                paths.extend(next.map(|by| (index.wrapping_add_signed(by as isize), after)));
            }
        }
    }
    rules.into_iter().flatten().collect()
}

/// The distances to the instructions that can follow `word` in its function.
fn successors(word: u32) -> [Option<i32>; 2] {
    match word >> 24 {
        // `b`.
        0x14..=0x17 => [Some(signed(word, 0, 26)), None],
        // `b.cond`, `cbz` and `cbnz`.
        0x54 | 0x34 | 0x35 | 0xb4 | 0xb5 => [Some(signed(word, 5, 19)), Some(1)],
        // `tbz` and `tbnz`.
        0x36 | 0x37 | 0xb6 | 0xb7 => [Some(signed(word, 5, 14)), Some(1)],
        // `br` and `ret`, but not `blr`.
        0xd6 | 0xd7 if word & 1 << 21 == 0 => [None, None],
        _ => [Some(1), None],
    }
}

fn signed(word: u32, first: u32, bits: u32) -> i32 {
    (word << (32 - first - bits)) as i32 >> (32 - bits)
}

impl Frame {
    /// `None` if the instruction moves the stack pointer in a way that is not followed.
    fn after(mut self, word: u32) -> Option<Self> {
        let field = |first: u32, bits: u32| word >> first & ((1 << bits) - 1);
        let (target, base, is_load) = (field(0, 5), field(5, 5), field(22, 1) == 1);
        // The registers, their offset, and how it is written back: 1 after the access, 3 before.
        let (registers, offset, mode) = match word >> 23 {
            // `add` or `sub` of a constant.
            0x122 | 0x1a2 if target == SP => {
                let amount = (field(10, 12) << (12 * field(22, 1))) as i32;
                let growth = if field(30, 1) == 1 { amount } else { -amount };
                self.size = self.size.checked_add(growth)?;
                return (base == SP).then_some(self);
            }
            // `and` with a constant, and `add` or `sub` of a register.
            0x124 if target == SP => return None,
            0x116 | 0x196 if target == SP && field(21, 1) == 1 => return None,
            _ if base != SP => return Some(self),
            // `stp` and `ldp`, then `str` and `ldr`.
            0x151..=0x153 => (
                [target, field(10, 5)],
                8 * signed(word, 15, 7),
                field(23, 2),
            ),
            0x1f0 if field(21, 1) == 0 => ([target, SP], signed(word, 12, 9), field(10, 2)),
            0x1f2 => ([target, SP], 8 * field(10, 12) as i32, 0),
            // The same for other sizes, with write-back.
            _ if word & 0x3a80_0000 == 0x2880_0000 || word & 0x3b20_0400 == 0x3800_0400 => {
                return None;
            }
            _ => return Some(self),
        };
        let first = if mode == 1 { 0 } else { offset }.checked_sub(self.size)?;
        for (register, address) in registers.into_iter().zip([first, first.checked_add(8)?]) {
            if let Some(index) = FOLLOWED.iter().position(|&it| it == register) {
                let slot = &mut self.slots[index];
                *slot = if is_load {
                    slot.filter(|&saved| saved != address)
                } else {
                    slot.or(Some(address))
                };
            }
        }
        if mode & 1 == 1 {
            self.size = self.size.checked_sub(offset)?;
        }
        Some(self)
    }

    fn rule(self) -> Rule {
        let ([link, fp, extra], mut rule) = (self.slots, at_entry(&ARCH, self.size));
        if let Some(offset) = link {
            (rule.return_register, rule.return_offset) = (Rule::ON_STACK, offset);
        }
        let saved = |slot: Option<i32>| slot.map_or(Saved::UNCHANGED, |_| Saved::AT_CFA).0;
        rule.saved = saved(fp) | saved(extra) << 4;
        (rule.fp_offset, rule.extra_offset) = (fp.unwrap_or(0), extra.unwrap_or(0));
        rule
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_are_followed_along_branches() {
        // Each instruction, with the frame's size and the return address's offset before it.
        let program: [(u32, i32, i32); 12] = [
            (0xb40000c0, 0, 0),      // cbz x0, 6
            (0xa9b87bfd, 0, 0),      // stp x29, x30, [sp, #-128]!
            (0xd10043ff, 128, -120), // sub sp, sp, #16
            (0xb4000080, 144, -120), // cbz x0, 7
            (0x910043ff, 144, -120), // add sp, sp, #16
            (0xa8c87bfd, 128, -120), // ldp x29, x30, [sp], #128
            (0xd65f03c0, 0, 0),      // ret
            (0x17fffffd, 144, -120), // b 4
            (0xf81f0ffe, 0, 0),      // str x30, [sp, #-16]!
            (0xf84107fe, 16, -16),   // ldr x30, [sp], #16
            (0x910003bf, 0, 0),      // mov sp, x29
            (0xd65f03c0, 0, 0),      // ret
        ];
        let rules = rules(program.map(|(word, ..)| word.to_le_bytes()).as_flattened());
        let found = rules
            .iter()
            .map(|rule| (rule.cfa_offset, rule.return_offset));
        assert!(
            found.eq(program.map(|(_, size, at)| (size, at))),
            "{rules:?}"
        );
        assert_eq!((rules[2].fp_offset, rules[11].kind), (-128, Kind::UNKNOWN));
    }

    #[test]
    fn any_code_gets_a_rule_for_each_instruction() {
        let mut code = vec![0; 1 << 16];
        fastrand::Rng::with_seed(1).fill(&mut code);
        assert_eq!(rules(&code).len(), code.len() / 4);
    }
}
