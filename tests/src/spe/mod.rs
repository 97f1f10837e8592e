//! Made-up Arm SPE, and perf's listing of it. Nothing here uses the agent's decoder.

pub mod encoder;
pub mod listing;
pub mod recording;

/// Cuts `bytes` anywhere, into pieces of up to `most`.
pub fn cut<'a>(mut bytes: &'a [u8], most: usize, random: &mut fastrand::Rng) -> Vec<&'a [u8]> {
    let mut pieces = Vec::new();
    while !bytes.is_empty() {
        pieces.extend(bytes.split_off(..random.usize(1..=most).min(bytes.len())));
    }
    pieces
}
