//! `decode --format folded` beside `perf script`, on generated recordings of Arm SPE.

use anyhow::Result;

use super::Settings;
use super::perf_data::compare;
use crate::spe::recording::{Plan, record};

pub(super) fn run(settings: &Settings) -> Result<()> {
    println!("| Records | MiB | perf, s | Ours, s | Ratio | perf, MiB | Ours, MiB |");
    println!("|--:|--:|--:|--:|--:|--:|--:|");
    for turns in [6_000, 60_000] {
        let (file, _) = record(Plan {
            turns,
            ..Plan::PLAIN
        })?;
        // One sample for each record, as we make.
        println!("| {} |", compare(file.path(), &["--itrace=i1i"], settings)?);
    }
    Ok(())
}
