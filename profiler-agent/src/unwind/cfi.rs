//! Turns DWARF call frame information (DWARF 5, section 6.4) into rules.

use gimli::{
    CfaRule, Operation, Register, RegisterRule, UnwindContext, UnwindExpression, UnwindSection,
    UnwindTableRow,
};
use profiler_ebpf::unwind::{Arch, Kind, Rule, Saved};

use crate::image::{Bytes, Description, Section};

/// The word of `struct pt_regs` for each DWARF register of x86-64. On arm64 the numbers are equal.
pub const X86_WORDS: [u8; 16] = [10, 12, 11, 5, 13, 14, 4, 19, 9, 8, 7, 6, 3, 2, 1, 0];

/// The rules of a function, each with the file offset from which it applies.
pub fn rules(
    arch: &Arch,
    function: &Description<'_>,
    context: &mut UnwindContext<usize>,
    emit: &mut impl FnMut(u64, Rule),
) {
    let mut rows = Vec::new();
    let add = &mut |offset, rule| rows.push((offset, rule));
    let outcome = match &function.section {
        Section::Eh(section) => Converter {
            arch,
            section,
            function,
        }
        .run(context, add),
        Section::Debug(section) => Converter {
            arch,
            section,
            function,
        }
        .run(context, add),
    };
    if !arch.call_pushes {
        repair_lazy_binding(arch, &mut rows);
    }
    rows.into_iter()
        .for_each(|(offset, rule)| emit(offset, rule));
    if let Err(offset) = outcome {
        emit(offset, Rule::of(Kind::UNKNOWN));
    }
}

/// On arm64, glibc's `_dl_runtime_resolve` leaves out of its CFA the 16 bytes that the PLT pushed, so
/// its caller's frame would be read at the wrong place. It alone has its return address above its CFA.
fn repair_lazy_binding(arch: &Arch, rows: &mut [(u64, Rule)]) {
    const PUSHED: i32 = 16;
    let is_short = |rule: &Rule| {
        (rule.base, rule.return_register, rule.return_offset) == (arch.sp, Rule::ON_STACK, 8)
    };
    if rows.iter().take(2).any(|(_, rule)| is_short(rule)) {
        for (_, rule) in rows {
            let size = rule.cfa_offset.saturating_add(PUSHED);
            *rule = match rule.kind {
                Kind::OFFSET if rule.base != arch.sp || rule.saved != 0 => Rule::of(Kind::UNKNOWN),
                Kind::OFFSET if size > 0 => Rule {
                    return_register: Rule::ON_STACK,
                    return_offset: 8 - PUSHED,
                    ..at_entry(arch, size)
                },
                Kind::OFFSET => at_entry(arch, 0),
                _ => *rule,
            };
        }
    }
}

/// The rule at a function's first instruction, with `pushed` bytes more on the stack.
pub fn at_entry(arch: &Arch, pushed: i32) -> Rule {
    let rule = Rule {
        base: arch.sp,
        ..Rule::of(Kind::OFFSET)
    };
    if arch.call_pushes {
        Rule {
            cfa_offset: 8 + pushed,
            return_register: Rule::ON_STACK,
            return_offset: -8,
            ..rule
        }
    } else {
        Rule {
            cfa_offset: pushed,
            return_register: 30,
            ..rule
        }
    }
}

struct Converter<'a, 'data, S> {
    arch: &'a Arch,
    section: &'a S,
    function: &'a Description<'data>,
}

impl<'data, S: UnwindSection<Bytes<'data>>> Converter<'_, 'data, S> {
    /// An error is the offset from which the rules could not be read.
    fn run(
        &self,
        context: &mut UnwindContext<usize>,
        emit: &mut impl FnMut(u64, Rule),
    ) -> Result<(), u64> {
        let Description {
            entry,
            bases,
            range,
            ..
        } = self.function;
        let offset = |address: u64| {
            address
                .wrapping_sub(entry.initial_address())
                .saturating_add(range.start)
                .min(range.end)
        };
        let mut table = entry
            .rows(self.section, bases, context)
            .map_err(|_| range.start)?;
        let mut done = range.start;
        while let Some(row) = table.next_row().map_err(|_| done)? {
            let (start, end) = (offset(row.start_address()), offset(row.end_address()));
            match self.plt_threshold(row) {
                Some(threshold) => {
                    super::chunk::plt_entries(self.arch, start..end, threshold, emit)
                }
                None => emit(start, self.rule(row).unwrap_or(Rule::of(Kind::UNKNOWN))),
            }
            done = end;
        }
        Ok(())
    }

    fn rule(&self, row: &UnwindTableRow<usize>) -> Option<Rule> {
        let return_column = self.function.entry.cie().return_address_register();
        let mut rule = Rule::of(Kind::OFFSET);
        (rule.return_register, rule.return_offset) = match row.register(return_column) {
            Some(RegisterRule::Undefined) => return Some(Rule::of(Kind::ROOT)),
            Some(RegisterRule::Offset(offset)) => (Rule::ON_STACK, offset.try_into().ok()?),
            Some(RegisterRule::Register(register)) => (self.word(register)?, 0),
            None | Some(RegisterRule::SameValue) => (self.word(return_column)?, 0),
            Some(_) => return None,
        };
        let (base, offset) = match *row.cfa() {
            CfaRule::RegisterAndOffset { register, offset } => (register, offset),
            CfaRule::Expression(expression) => match self.operations(expression)?[..] {
                [
                    Operation::RegisterOffset {
                        register, offset, ..
                    },
                    Operation::Deref { .. },
                    ref rest @ ..,
                ] => {
                    rule.kind = Kind::INDIRECT;
                    rule.addend = match *rest {
                        [] => 0,
                        [Operation::PlusConstant { value }] => value.try_into().ok()?,
                        _ => return None,
                    };
                    (register, offset)
                }
                _ => return None,
            },
        };
        (rule.base, rule.cfa_offset) = (self.word(base)?, offset.try_into().ok()?);

        let [fp, extra] = [self.arch.fp, self.arch.extra].map(|word| {
            let saved = row
                .registers()
                .find(|(register, _)| self.word(*register) == Some(word));
            saved
                .map_or(Some((Saved::UNCHANGED, 0)), |(_, rule)| self.saved(rule))
                .unwrap_or((Saved::LOST, 0))
        });
        (rule.saved, rule.fp_offset, rule.extra_offset) = (fp.0.0 | extra.0.0 << 4, fp.1, extra.1);
        Some(rule)
    }

    fn saved(&self, rule: &RegisterRule<usize>) -> Option<(Saved, i32)> {
        match *rule {
            RegisterRule::SameValue => Some((Saved::UNCHANGED, 0)),
            RegisterRule::Offset(offset) => Some((Saved::AT_CFA, offset.try_into().ok()?)),
            RegisterRule::Expression(expression) => match self.operations(expression)?[..] {
                [
                    Operation::RegisterOffset {
                        register, offset, ..
                    },
                ] if self.word(register) == Some(self.arch.fp) => {
                    Some((Saved::AT_FP, offset.try_into().ok()?))
                }
                _ => None,
            },
            _ => None,
        }
    }

    /// GNU ld describes all PLT entries with `rsp + 8 + ((rip & 15) >= N) * 8`. Returns N.
    fn plt_threshold(&self, row: &UnwindTableRow<usize>) -> Option<u64> {
        let CfaRule::Expression(expression) = row.cfa() else {
            return None;
        };
        match self.operations(*expression)?[..] {
            [
                Operation::RegisterOffset { offset: 8, .. },
                Operation::RegisterOffset { offset: 0, .. },
                Operation::UnsignedConstant { value: 15 },
                Operation::And,
                Operation::UnsignedConstant {
                    value: threshold @ 1..16,
                },
                Operation::Ge,
                Operation::UnsignedConstant { value: 3 },
                Operation::Shl,
                Operation::Plus,
            ] => Some(threshold),
            _ => None,
        }
    }

    fn operations(
        &self,
        expression: UnwindExpression<usize>,
    ) -> Option<Vec<Operation<Bytes<'data>>>> {
        let operations = expression
            .get(self.section)
            .ok()?
            .operations(self.function.entry.cie().encoding());
        operations.take(10).collect::<Result<_, _>>().ok()
    }

    fn word(&self, Register(number): Register) -> Option<u8> {
        if self.arch.call_pushes {
            X86_WORDS.get(usize::from(number)).copied()
        } else {
            (number <= 31).then_some(number as u8)
        }
    }
}
