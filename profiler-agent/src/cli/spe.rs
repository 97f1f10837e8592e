//! What the user is told of SPE records that were left out.

use crate::profile::Totals;
use crate::record::spe::Loss;

pub fn warn_of_losses(totals: &Totals) {
    let Some(losses) = totals.spe_losses else {
        return;
    };
    // A few at the edges of a capture, and before each exec, are to be expected.
    let unowned = Some(losses[Loss::Unowned]).filter(|count| *count > totals.samples / 20);
    let damaged = losses[Loss::BadPacket] + losses[Loss::BadRecord] + losses[Loss::CutShort];
    let gaps = losses[Loss::BufferFull] + losses[Loss::QueueFull];
    if let Some(count) = unowned {
        log::warn!(
            "{count} SPE records are left out, because they cannot be credited to one thread"
        );
    }
    if damaged != 0 {
        log::warn!("skipped {damaged} damaged stretches of SPE records");
    }
    if gaps != 0 {
        log::warn!(
            "SPE records came faster than they were read, which left {gaps} gaps: a longer period avoids that"
        );
    }
    if losses[Loss::Collision] != 0 {
        log::warn!(
            "SPE skipped operations while it followed slow ones, which biases the profile: a longer period avoids that"
        );
    }
}
