//! The reference decoders: perf, libipt and OpenCSD.

pub mod libipt;
pub mod opencsd;
pub mod perf;

use std::fmt::Debug;

use anyhow::{Result, bail};

/// Compares two long sequences. The error shows both around the first difference, in hexadecimal.
pub fn same<T: PartialEq + Debug>(actual: &[T], expected: &[T]) -> Result<()> {
    if actual == expected {
        return Ok(());
    }
    let at = actual
        .iter()
        .zip(expected)
        .take_while(|(a, b)| a == b)
        .count();
    let around = |items: &[T]| {
        format!(
            "{:x?}",
            &items[at.saturating_sub(3)..items.len().min(at + 4)]
        )
    };
    bail!(
        "{} items where {} were expected, first different at {at}\n  actual: {}\nexpected: {}",
        actual.len(),
        expected.len(),
        around(actual),
        around(expected)
    )
}
