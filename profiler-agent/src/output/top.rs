//! `top`: the hottest functions of the samples, then those of the trace.

use std::cmp::Reverse;
use std::io::{self, Write};
use std::time::Duration;

use crate::profile::{Profile, Traced, Weight};

const ROWS: usize = 40;
/// Longer file names push their row out of line.
const FILE_WIDTH: usize = 28;

#[derive(Clone, Copy, Default)]
struct Row {
    function: u32,
    own: Weight,
    total: u64,
    /// The last stack that added to `total`, so that recursion counts once.
    last_stack: Option<usize>,
}

pub fn write(profile: &Profile, out: &mut impl Write) -> io::Result<()> {
    if profile.traced.is_empty() || !profile.stacks.is_empty() {
        samples(profile, out)?;
    }
    if !profile.traced.is_empty() {
        out.write_all(if profile.stacks.is_empty() {
            b""
        } else {
            b"\n"
        })?;
        trace(profile, out)?;
    }
    Ok(())
}

fn samples(profile: &Profile, out: &mut impl Write) -> io::Result<()> {
    let Some(measure) = profile.measure() else {
        return writeln!(out, "No samples.");
    };
    let mut rows: Vec<_> = (0..profile.functions.len() as u32)
        .map(|function| Row {
            function,
            ..Row::default()
        })
        .collect();
    let mut all = Weight::default();
    for (index, (stack, &weight)) in profile.stacks.iter().enumerate() {
        all += weight;
        for (depth, function) in profile.functions_of(stack).enumerate() {
            let row = &mut rows[function as usize];
            if depth == 0 {
                row.own += weight;
            }
            if row.last_stack.replace(index) != Some(index) {
                row.total = row.total.saturating_add(weight.period);
            }
        }
    }
    rows.retain(|row| row.last_stack.is_some());
    rows.sort_by_key(|row| {
        (
            Reverse((row.own.period, row.total)),
            profile.function(row.function).0,
        )
    });

    write!(out, "{} samples of {}", all.samples, measure.name)?;
    if measure.counts_time {
        write!(
            out,
            ", {:.2?} of CPU time",
            Duration::from_nanos(all.period)
        )?;
    }
    let rows = rows.iter().map(|row| {
        let (own, total) = (
            percent(row.own.period, all.period),
            percent(row.total, all.period),
        );
        (
            format!("{own:6.2}% {total:6.2}% {:9}", row.own.samples),
            row.function,
        )
    });
    table(profile, "   SELF   TOTAL   SAMPLES", rows, out)
}

fn trace(profile: &Profile, out: &mut impl Write) -> io::Result<()> {
    let mut rows: Vec<_> = (0..profile.functions.len() as u32)
        .map(|function| (function, Traced::default()))
        .collect();
    profile
        .traced
        .iter()
        .for_each(|(&(_, function), &traced)| rows[function as usize].1 += traced);
    rows.retain(|(_, traced)| *traced != Traced::default());
    rows.sort_by_key(|&(function, traced)| {
        (Reverse(traced.instructions), profile.function(function).0)
    });

    let instructions = profile.totals.trace.instructions;
    write!(out, "{instructions} instructions of hardware trace")?;
    if let nanoseconds @ 1.. = profile.traced_ns.values().sum() {
        write!(
            out,
            ", covering {:.2?} in {} snapshots",
            Duration::from_nanos(nanoseconds),
            profile.totals.aux_samples
        )?;
    }
    let rows = rows.iter().map(
        |(
            function,
            Traced {
                calls,
                instructions: own,
            },
        )| {
            (
                format!("{:6.2}% {own:13} {calls:11}", percent(*own, instructions)),
                *function,
            )
        },
    );
    table(profile, "   SELF  INSTRUCTIONS       CALLS", rows, out)
}

fn table(
    profile: &Profile,
    heading: &str,
    rows: impl ExactSizeIterator<Item = (String, u32)>,
    out: &mut impl Write,
) -> io::Result<()> {
    let more = rows.len().saturating_sub(ROWS);
    let rows: Vec<_> = rows
        .take(ROWS)
        .map(|(figures, function)| (figures, profile.function(function)))
        .collect();
    let width = rows
        .iter()
        .map(|(_, (_, module))| module.file_name().chars().count())
        .fold(4, usize::max)
        .min(FILE_WIDTH);
    writeln!(out, "\n\n{heading}  {:width$}  FUNCTION", "FILE")?;
    for (figures, (name, module)) in rows {
        writeln!(out, "{figures}  {:width$}  {name}", module.file_name())?;
    }
    if more != 0 {
        writeln!(
            out,
            "... and {more} more functions, which --format pprof lists"
        )?;
    }
    Ok(())
}

fn percent(part: u64, whole: u64) -> f64 {
    100.0 * part as f64 / whole.max(1) as f64
}
