//! What SPE adds to `top` and `summary`.

use std::io::{self, Write};

use serde_json::{Map, Value};

use super::top::{IN_PPROF, percent, table};
use crate::profile::{Operations, Profile};

const HEADING: &str = "LATENCY   SAMPLES  CYCLES/OP  ACCESSES  CYCLES/ACCESS  L1D-MISS  LLC-MISS  TLB-MISS  BRANCHES  MISPREDICTED";

/// The functions by their share of all latency, with the rates of their misses.
pub fn write_table(profile: &Profile, out: &mut impl Write) -> io::Result<()> {
    let (all, functions) = profile.operations_by_function();
    let [all_latency, ..] = all.counts;
    let figures = |operations: &Operations| {
        let [
            latency,
            samples,
            accesses,
            access_latency,
            l1d,
            llc,
            tlb,
            branches,
            wrong,
        ] = operations.counts;
        let per = |count: u64, whole: u64, unit: &str| {
            let scale = if unit == "%" { 100.0 } else { 1.0 };
            match whole {
                0 => "-".to_owned(),
                _ => format!("{:.1}{unit}", scale * count as f64 / whole as f64),
            }
        };
        let [l1d, llc, tlb] = [l1d, llc, tlb].map(|misses| per(misses, accesses, "%"));
        format!(
            "{:6.2}% {samples:9} {:>10} {accesses:9} {:>14} {l1d:>9} {llc:>9} {tlb:>9} {branches:9} {:>13}",
            percent(latency, all_latency),
            per(latency, samples, ""),
            per(access_latency, accesses, ""),
            per(wrong, branches, "%"),
        )
    };
    write!(
        out,
        "\n{all_latency} cycles of latency in the sampled operations"
    )?;
    let rows = functions.iter();
    let rows = rows.map(|(function, operations)| (figures(operations), *function));
    table(profile, HEADING, rows, IN_PPROF, out)
}

/// The sums, the losses and the functions, if there was any SPE.
pub fn json(profile: &Profile) -> Option<Value> {
    let losses = profile.totals.spe_losses?;
    let (all, functions) = profile.operations_by_function();
    let counts = |operations: &Operations| {
        let names = Operations::COUNTS.map(|(name, _)| name.to_owned());
        names.into_iter().zip(operations.counts.map(Value::from))
    };
    let functions = functions.iter().map(|(function, operations)| {
        let (name, module) = profile.function(*function);
        let names = [("function", &**name), ("file", module.file_name())];
        let names = names.map(|(key, text)| (key.to_owned(), Value::from(text)));
        Value::from_iter(names.into_iter().chain(counts(operations)))
    });
    let mut summary = Map::from_iter(counts(&all));
    summary.insert(
        "left_out_by_cause".into(),
        Value::from_iter(losses.by_cause()),
    );
    summary.insert("functions".into(), functions.collect());
    Some(summary.into())
}
