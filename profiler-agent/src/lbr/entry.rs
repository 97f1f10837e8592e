//! `struct perf_branch_entry` of `linux/perf_event.h`.

use perf_event_open_sys::bindings as abi;

use crate::record::Sample;

/// What the branch predictor made of a branch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Prediction {
    /// The hardware does not say.
    Unknown,
    /// It was predicted.
    Right,
    /// It was mispredicted.
    Wrong,
}

/// A taken branch.
#[derive(Clone, Copy, Debug)]
pub struct Branch {
    /// The address of its instruction.
    pub from: u64,
    /// Its target.
    pub to: u64,
    /// Whether it was predicted.
    pub prediction: Prediction,
}

fn has(sample: &Sample<'_>, bits: u32) -> bool {
    sample.event.layout.branch_sample_type & u64::from(bits) != 0
}

pub(super) fn is_call_stack(sample: &Sample<'_>) -> bool {
    has(sample, abi::PERF_SAMPLE_BRANCH_CALL_STACK)
}

/// The entries of a sample, newest first.
pub(super) fn entries<'a>(sample: &Sample<'a>) -> impl Iterator<Item = Branch> + use<'a> {
    // The kernel wants a class of branches. An event without one was made from trace by `perf inject`,
    // which marks every branch as predicted.
    let modifiers = abi::PERF_SAMPLE_BRANCH_USER
        | abi::PERF_SAMPLE_BRANCH_KERNEL
        | abi::PERF_SAMPLE_BRANCH_HV
        | abi::PERF_SAMPLE_BRANCH_HW_INDEX;
    let has_flags = has(sample, !modifiers) && !has(sample, abi::PERF_SAMPLE_BRANCH_NO_FLAGS);
    sample.branch_stack.entries.iter().map(move |entry| {
        let [from, to, flags] = entry.map(u64::from_le_bytes);
        let prediction = match flags & 0b11 {
            0b01 if has_flags => Prediction::Wrong,
            0b10 if has_flags => Prediction::Right,
            _ => Prediction::Unknown,
        };
        Branch {
            from,
            to,
            prediction,
        }
    })
}

/// The branches that led up to `sample`, newest first. A call stack has none.
pub fn taken_branches<'a>(sample: &Sample<'a>) -> impl Iterator<Item = Branch> + use<'a> {
    let are_taken = !is_call_stack(sample);
    // Slots that have not been used since a wipe are zero.
    entries(sample).filter(move |branch| are_taken && (branch.from, branch.to) != (0, 0))
}
