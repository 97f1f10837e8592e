//! `top`: the hottest functions of the samples, then those of the trace and of branch stacks.

use std::cmp::Reverse;
use std::io::{self, Write};
use std::time::Duration;

use foldhash::HashMap;

use super::breakdown;
use crate::profile::{Profile, State, Taken, Traced, Weight};

const ROWS: usize = 40;
/// Longer file names push their row out of line.
const FILE_WIDTH: usize = 28;
pub const IN_PPROF: &str = ", which --format pprof lists";

#[derive(Clone, Copy, Default)]
struct Row {
    function: u32,
    own: Weight,
    total: u64,
    /// The last stack that added to `total`, so that recursion counts once.
    last_stack: Option<usize>,
}

pub fn write(profile: &Profile, out: &mut impl Write) -> io::Result<()> {
    if !profile.timeline.slow.is_empty() {
        return breakdown::write_calls(profile, out);
    }
    if profile.traced.is_empty() || !profile.stacks.is_empty() {
        samples(profile, out)?;
        breakdown::write_waits(profile, out)?;
    }
    if !profile.traced.is_empty() {
        out.write_all(if profile.stacks.is_empty() {
            b""
        } else {
            b"\n"
        })?;
        trace(profile, out)?;
    }
    if !profile.operations.is_empty() {
        super::operations::write_table(profile, out)?;
    }
    if !profile.branches.is_empty() {
        branches(profile, out)?;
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
    let running = profile
        .stacks
        .iter()
        .filter(|(stack, _)| stack.state == State::Running);
    for (index, (stack, &weight)) in running.enumerate() {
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
    table(profile, "   SELF   TOTAL   SAMPLES", rows, IN_PPROF, out)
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
    table(
        profile,
        "   SELF  INSTRUCTIONS       CALLS",
        rows,
        IN_PPROF,
        out,
    )
}

/// The functions that branches leave from, then the hottest branches themselves.
fn branches(profile: &Profile, out: &mut impl Write) -> io::Result<()> {
    const HEADING: &str = "  SHARE  BRANCHES  MISPREDICTED";
    let mut all = Taken::default();
    let mut functions = HashMap::<u32, Taken>::default();
    let mut edges = HashMap::<[u32; 2], Taken>::default();
    for (edge, &taken) in &profile.branches {
        all += taken;
        let function = profile.frames[edge.from as usize].function;
        *functions.entry(function).or_default() += taken;
        *edges.entry([edge.from, edge.to]).or_default() += taken;
    }
    let rate = |taken: Taken| match taken.predicted + taken.mispredicted {
        0 => None,
        marked => Some(format!("{:.2}%", percent(taken.mispredicted, marked))),
    };
    let figures = |taken: Taken| {
        let share = percent(taken.count, all.count);
        let rate = rate(taken).unwrap_or_else(|| "-".to_owned());
        format!("{share:6.2}% {:9} {rate:>13}", taken.count)
    };

    write!(out, "\n{} taken branches in branch stacks", all.count)?;
    if let Some(rate) = rate(all) {
        write!(out, ", {rate} mispredicted")?;
    }
    let mut functions = Vec::from_iter(functions);
    functions.sort_by_key(|&(function, taken)| {
        (Reverse(taken.count), profile.function(function).0, function)
    });
    let rows = functions.iter().map(|&(at, taken)| (figures(taken), at));
    table(profile, HEADING, rows, "", out)?;

    let place = |frame: u32| {
        let frame = profile.frames[frame as usize];
        let (name, module) = profile.function(frame.function);
        let (file, offset) = (module.file_name(), frame.offset);
        // A function without a symbol is called after its file.
        match name.strip_prefix(file) {
            Some("") if offset == 0 => file.to_owned(),
            Some(rest) if rest.is_empty() || rest.starts_with("+0x") => {
                format!("{file}+{offset:#x}")
            }
            _ => format!("{name} ({file}+{offset:#x})"),
        }
    };
    let mut edges = Vec::from_iter(edges);
    edges.sort_by_key(|&(ends, taken)| (Reverse(taken.count), ends));
    writeln!(out, "\n{HEADING}  FROM -> TO")?;
    for &([from, to], taken) in edges.iter().take(ROWS) {
        writeln!(out, "{}  {} -> {}", figures(taken), place(from), place(to))?;
    }
    if let more @ 1.. = edges.len().saturating_sub(ROWS) {
        writeln!(out, "... and {more} more branches")?;
    }
    Ok(())
}

pub fn table(
    profile: &Profile,
    heading: &str,
    rows: impl ExactSizeIterator<Item = (String, u32)>,
    rest: &str,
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
        writeln!(out, "... and {more} more functions{rest}")?;
    }
    Ok(())
}

pub fn percent(part: u64, whole: u64) -> f64 {
    100.0 * part as f64 / whole.max(1) as f64
}
