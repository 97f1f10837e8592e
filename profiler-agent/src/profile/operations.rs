//! What SPE says of the operations of a stack.

use std::ops::{AddAssign, SubAssign};

use foldhash::HashMap;

use super::{Profile, Stack, Weight};
use crate::record::Sample;
use crate::record::spe::{Class, Outcome};

/// Sums over sampled operations.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Operations {
    /// One for each of [`Self::COUNTS`].
    pub counts: [u64; Self::COUNTS.len()],
    /// The operations that the sampled ones stand for.
    pub period: u64,
}

impl Operations {
    /// The name and the meaning of each count.
    pub const COUNTS: [(&str, &str); 9] = [
        (
            "latency_cycles",
            "Cycles from dispatch to completion of operations",
        ),
        ("operations", "Operations"),
        ("accesses", "Loads and stores"),
        (
            "access_latency_cycles",
            "Cycles from dispatch to completion of loads and stores",
        ),
        (
            "l1d_misses",
            "Operations that missed the first level of data cache",
        ),
        (
            "llc_misses",
            "Operations that missed the last level of cache",
        ),
        (
            "tlb_misses",
            "Operations that caused a walk of the page tables",
        ),
        ("branches", "Branches"),
        ("mispredictions", "Mispredicted branches"),
    ];

    /// Those of a sample, if it is one of SPE's.
    pub fn of(sample: &Sample<'_>) -> Option<Self> {
        let (operation, period) = (sample.operation?, sample.period);
        let (is_access, latency) = (operation.is(Class::Access), operation.latency.into());
        let counts = [
            latency,
            1,
            is_access.into(),
            if is_access { latency } else { 0 },
            operation.had(Outcome::L1dMiss).into(),
            operation.had(Outcome::LlcMiss).into(),
            operation.had(Outcome::TlbMiss).into(),
            operation.is(Class::Branch).into(),
            operation.had(Outcome::Mispredicted).into(),
        ];
        Some(Self { counts, period })
    }

    /// The counts of all operations, as estimated from the sampled ones.
    pub fn estimates(&self) -> [u64; Self::COUNTS.len()] {
        let [_, sampled, ..] = self.counts;
        let period = self.period / sampled.max(1);
        self.counts.map(|count| count.saturating_mul(period))
    }

    /// The way back, for a stack of this `weight`.
    pub fn from_estimates(estimates: &[u64], weight: Weight) -> Self {
        let each = (weight.period / weight.samples.max(1)).max(1);
        Self {
            counts: std::array::from_fn(|at| estimates[at] / each),
            period: weight.period,
        }
    }
}

impl AddAssign for Operations {
    fn add_assign(&mut self, other: Self) {
        std::iter::zip(&mut self.counts, other.counts).for_each(|(sum, count)| *sum += count);
        self.period = self.period.saturating_add(other.period);
    }
}

impl SubAssign for Operations {
    fn sub_assign(&mut self, other: Self) {
        std::iter::zip(&mut self.counts, other.counts).for_each(|(sum, count)| *sum -= count);
        self.period = self.period.saturating_sub(other.period);
    }
}

impl Profile {
    /// The operations of all functions, and those of each, the highest total latency first.
    pub fn operations_by_function(&self) -> (Operations, Vec<(u32, Operations)>) {
        let (mut all, mut functions) = (Operations::default(), HashMap::default());
        for (stack, &operations) in &self.operations {
            all += operations;
            if let Some(function) = self.functions_of(stack).next() {
                *functions.entry(function).or_default() += operations;
            }
        }
        let mut functions: Vec<(u32, Operations)> = Vec::from_iter(functions);
        functions.sort_by_key(|&(function, operations)| {
            let name = self.function(function).0;
            (std::cmp::Reverse(operations.counts), name, function)
        });
        (all, functions)
    }

    /// Moves some of the operations of a stack to another.
    pub(super) fn move_operations(&mut self, moved: Operations, from: &Stack, to: Stack) {
        if let Some(left) = self.operations.get_mut(from) {
            *left -= moved;
            if left.counts == [0; _] {
                self.operations.swap_remove(from);
            }
            *self.operations.entry(to).or_default() += moved;
        }
    }

    /// Gives the operations of each stack the frames that `replace` makes of its own.
    pub(super) fn reframe_operations(&mut self, replace: impl Fn(&u32) -> Vec<u32>) {
        for (stack, operations) in std::mem::take(&mut self.operations) {
            let frames = stack.frames.iter().flat_map(&replace).collect();
            *self
                .operations
                .entry(Stack { frames, ..stack })
                .or_default() += operations;
        }
    }
}
