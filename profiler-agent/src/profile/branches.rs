//! Counts the taken branches of samples by the functions at their two ends.

use super::namer::Namer;
use super::{Edge, Sampled};
use crate::lbr::{Prediction, taken_branches};

/// Adds the branch stack of a sample of the event `measure`.
pub fn count(sampled: &Sampled<'_>, measure: u32, owner: u32, namer: &mut Namer) {
    for branch in taken_branches(sampled.sample) {
        let [from, to] = [branch.from, branch.to].map(|address| {
            // On x86-64 and arm64, the kernel has the upper half of the addresses.
            if address.cast_signed() < 0 {
                return namer.kernel_frame(address);
            }
            let mapping = sampled.process.space.find(address);
            namer.mapped_frame(sampled.sample.task.tid, address, mapping)
        });
        let edge = Edge {
            measure,
            owner,
            from,
            to,
        };
        let taken = namer.profile.branches.entry(edge).or_default();
        taken.count += 1;
        taken.predicted += u64::from(branch.prediction == Prediction::Right);
        taken.mispredicted += u64::from(branch.prediction == Prediction::Wrong);
    }
}
