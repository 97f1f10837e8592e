//! Hot branches and misprediction rates, against `perf report`.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use tests::generator::{Log, lbr};
use tests::host::workload;
use tests::rig::{agent, corpus, output, require_programs};

fn decode(file: &Path, format: &str) -> Result<String> {
    output(
        Command::new(agent())
            .args(["decode", "-f", format])
            .arg(file),
    )
}

/// The branches and the mispredicted ones for each value of `keys`.
fn report(file: &Path, keys: &str) -> Result<BTreeMap<Vec<String>, (u64, u64)>> {
    let mut perf = Command::new("perf");
    perf.args([
        "report", "--force", "--stdio", "-q", "-b", "-n", "-g", "none",
    ]);
    perf.args([
        "--no-children",
        "-t",
        "|",
        "-w",
        "9,9,60,60,60,60,60",
        "--sort",
    ]);
    perf.arg(format!("mispredict,{keys}")).arg("-i").arg(file);
    let mut counts = BTreeMap::<_, (u64, u64)>::new();
    for line in output(perf.env("PERF_CONFIG", "/dev/null"))?.lines() {
        // A symbol comes after its privilege level.
        let last_word = |field: &str| field.split_whitespace().last().map(String::from);
        let fields: Vec<_> = line.split('|').filter_map(last_word).collect();
        if let [_, count, flag, rest @ ..] = &fields[..] {
            let key = rest[..keys.split(',').count()].to_vec();
            let (count, sums) = (count.parse::<u64>()?, counts.entry(key).or_default());
            *sums = (sums.0 + count, sums.1 + count * u64::from(flag == "Y"));
        }
    }
    Ok(counts)
}

/// The words of each row of the table of `top` whose heading ends in `heading`.
fn rows<'a>(top: &'a str, heading: &str) -> Vec<Vec<&'a str>> {
    let is_heading = |line: &&str| line.contains("MISPREDICTED") && line.ends_with(heading);
    let rows = top.lines().skip_while(|line| !is_heading(line)).skip(1);
    let rows = rows.take_while(|row| row.contains('%'));
    rows.map(|row| row.split_whitespace().collect()).collect()
}

fn assert_row(row: &[&str], expected: Option<&(u64, u64)>) {
    let figures = expected.map(|&(count, wrong)| {
        let rate = 100.0 * wrong as f64 / count as f64;
        format!("{count} {rate:.2}%")
    });
    assert_eq!(Some(row[1..3].join(" ")), figures, "{row:?}");
}

#[test]
fn real_branch_stacks_have_perfs_counts_and_rates() -> Result<()> {
    for name in ["branch-4.14", "callgraph_and_branch-3.8"] {
        let file = corpus(&format!("lbr/quipper-{name}/perf.data.{name}"));
        let Some(file) = file.filter(|_| require_programs(&["perf"])) else {
            continue;
        };
        // By symbol, perf 6.1 crashes on the first file.
        let mut edges = report(&file, "dso_from,addr_from,dso_to,addr_to")?;
        // perf counts the slots that the hardware has not used.
        edges.retain(|key, _| key[1] != "0000000000000000");
        let wrong: u64 = edges.values().map(|(_, wrong)| wrong).sum();
        let right: u64 = edges.values().map(|(all, wrong)| all - wrong).sum();
        let summary: serde_json::Value = serde_json::from_str(&decode(&file, "summary")?)?;
        assert_eq!(summary["branch_entries_mispredicted"], wrong);
        assert_eq!(summary["branch_entries_predicted"], right);

        let top = decode(&file, "top")?;
        let mut compared = 0;
        for row in rows(&top, "FROM -> TO") {
            let ends = [row[3], row[5]].map(|end| end.split_once("+0x"));
            // Without the recorded kernel, its addresses are not told apart.
            if let [Some(from), Some(to)] = ends
                && !row[3].starts_with('[')
                && !row[5].starts_with('[')
            {
                let end = |(file, offset): (&str, &str)| [file.into(), format!("0x{offset:0>16}")];
                assert_row(&row, edges.get(&[end(from), end(to)].concat()));
                compared += 1;
            }
        }
        assert!(compared >= 20, "{top}");
    }
    Ok(())
}

/// The public captures come without their programs.
#[test]
fn functions_have_perfs_counts_and_rates() -> Result<()> {
    if !require_programs(&["perf", "gcc", "qemu-x86_64"]) {
        return Ok(());
    }
    let program = workload("traced", &["-O1", "-static"])?;
    let log = Log::record(
        &[program.to_str().context("the path")?, "alpha"],
        Some(1_000_000),
    )?;
    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(
        &file,
        lbr::record_branches(&log.slice(200_000..1_000_000), 331),
    )?;

    let (functions, top) = (
        report(file.path(), "symbol_from")?,
        decode(file.path(), "top")?,
    );
    let rows = rows(&top, "FUNCTION");
    assert_eq!((rows.len(), functions.len()), (4, 4), "{top}");
    for row in rows {
        assert_row(&row, functions.get(&vec![row[4].to_owned()]));
    }
    Ok(())
}

#[test]
fn branches_made_from_trace_have_no_rate() -> Result<()> {
    let name = "lbr/quipper-branch_stack_hw_index/perf.data.branch_stack_hw_index";
    let Some(file) = corpus(name) else {
        return Ok(());
    };
    let top = decode(&file, "top")?;
    let rows = rows(&top, "FUNCTION");
    assert!(
        !rows.is_empty() && rows.iter().all(|row| row[2] == "-"),
        "{top}"
    );
    assert!(!top.contains("mispredicted"), "{top}");
    Ok(())
}

#[test]
fn flags_that_conflict_with_lbr_are_refused() -> Result<()> {
    for (flags, cause) in [
        (["--event", "cpu-clock"], "--lbr needs a hardware event"),
        (
            ["--trace", "on"],
            "--lbr cannot be used with hardware trace",
        ),
    ] {
        let mut snapshot = Command::new(agent());
        snapshot.args(["snapshot", "--lbr", "any"]).args(flags);
        let result = snapshot.args(["--", "true"]).output()?;
        let error = String::from_utf8(result.stderr)?;
        assert!(!result.status.success() && error.contains(cause), "{error}");
        assert_eq!(error.lines().count(), 1, "{error}");
    }
    Ok(())
}
