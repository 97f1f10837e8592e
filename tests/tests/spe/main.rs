//! Arm SPE: the decoder against public records and perf, and `decode` of made-up recordings.

mod decoder;
mod files;

use profiler_agent::record::spe::{Decoder, Fields, Losses};

/// The records of a stream that comes in these pieces.
fn decode<'a>(pieces: impl IntoIterator<Item = &'a [u8]>) -> (Vec<Fields>, Losses) {
    let (mut decoder, mut records) = (Decoder::default(), Vec::new());
    for piece in pieces {
        decoder.push(piece, |fields| records.push(*fields));
    }
    decoder.finish(|fields| records.push(*fields));
    (records, decoder.losses)
}
