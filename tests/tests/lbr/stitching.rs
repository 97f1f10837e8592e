//! Call stacks of real programs from a simulated LBR, judged against the true ones.

use std::process::Command;

use anyhow::Result;
use profiler_agent::profile::Builder;
use profiler_agent::record::Record;
use tempfile::NamedTempFile;
use tests::folded::Folded;
use tests::generator::Log;
use tests::generator::lbr::{self, DEPTH, Options};
use tests::rig::{agent, output, require_programs};

use crate::stacks::{self, Score, Stack};

const INDEXED: Options = Options {
    is_architectural: false,
    period: 1000,
    wipe_every: None,
    seed: 7,
};

/// A recursive shell function. Each of its calls takes several frames of the shell.
fn shell(program: &str, condition: &str, depth: u32) -> Result<Log> {
    let function = format!("f() {{ if {condition}; then f $(($1 - 1)); x=$x$1; fi; }}");
    let script = format!("{function}; for i in 1 2 3 4; do f {depth}; done");
    Log::record(&[program, "-c", &script], None)
}

fn dash() -> Result<Log> {
    shell("dash", "[ $1 -gt 0 ]", 60)
}

fn python(script: &str) -> Result<Log> {
    Log::record(&["/usr/bin/python3", "-S", "-E", "-c", script], None)
}

/// Programs whose stacks go well beyond 100 frames. The last three had no part in setting the
/// stitcher's thresholds.
fn programs() -> Result<Vec<(&'static str, Log)>> {
    let types = (0..60).map(|depth| ["1aI", "P1bIi", "K1cIl"][depth * depth % 7 % 3]);
    let symbol = format!("_Z1f{}i{}", String::from_iter(types), "E".repeat(60));
    let demangle = [&["c++filt"][..], &[symbol.as_str(); 31]].concat();
    let regex = format!("/{}x{}/p", "(a[b-f]|c".repeat(100), ")d".repeat(100));
    let parse = "s = '1'\n\
        for i in range(40): s = ['f(a,%s)', '[b*2,%s]', '(c+%s)'][i*i%7%3] % s\n\
        for i in range(4): compile(s, '', 'eval')";

    let sum = format!("{}1{}", "(2*3+".repeat(80), ")".repeat(80));
    let assembly = tests::rig::cache("lbr")?.join("nested.s");
    if !assembly.exists() {
        std::fs::write(&assembly, format!(".quad {sum}\n").repeat(20))?;
    }
    let assemble = ["as", "-o", "/dev/null", &assembly.to_string_lossy()].map(String::from);
    let mut find = vec!["find", "/usr/bin", "-maxdepth", "1"];
    find.extend(["(", "-name", "*q*", "-o"].repeat(80));
    find.extend(["-true"].into_iter().chain([")"; 80]));
    let mut expr = vec!["expr"];
    expr.extend(["(", "7", "*", "9", "+"].repeat(60));
    expr.extend(["1"].into_iter().chain([")"; 60]));
    Ok(vec![
        ("bash", shell("bash", "(($1 > 0))", 30)?),
        ("dash", dash()?),
        ("c++filt", Log::record(&demangle, None)?),
        (
            "sed",
            Log::record(&["sed", "-E", &regex, "/dev/null"], None)?,
        ),
        ("python3", python(parse)?),
        (
            "as",
            Log::record(&assemble.each_ref().map(String::as_str), None)?,
        ),
        ("find", Log::record(&find, Some(5_000_000))?),
        ("expr", Log::record(&expr, None)?),
    ])
}

fn record(log: &Log, options: Options) -> Result<(NamedTempFile, Vec<Vec<u64>>)> {
    let (recording, file) = (lbr::record(log, options)?, NamedTempFile::new()?);
    std::fs::write(&file, recording.file)?;
    Ok((file, recording.stacks))
}

fn add(builder: &mut Builder<'_>, record: Record<'_>) {
    builder.add(record);
}

/// With `--nocapture`, this prints the figures of docs/lbr.md.
#[test]
fn more_stacks_are_whole_than_with_perf_and_fewer_are_wrong() -> Result<()> {
    if !require_programs(&["qemu-x86_64", "perf", "python3", "as", "c++filt"]) {
        return Ok(());
    }
    let programs = programs()?;
    for is_architectural in [false, true] {
        let mut all = [Score::default(); 2];
        for (name, log) in &programs {
            let address = |path: &str, offset: u64| {
                let mapping = log.mappings.iter().find(|it| it.path == *path)?;
                Some(offset + mapping.start - mapping.offset)
            };
            let (mut own, mut samples, mut deepest) = ([Score::default(); 2], 0, 0);
            for period in [1_000, 10_000, 100_000] {
                let options = Options {
                    is_architectural,
                    period,
                    ..INDEXED
                };
                let (file, truth) = record(log, options)?;
                let found = [
                    stacks::of_agent(file.path(), add)?,
                    stacks::of_perf(file.path(), address)?,
                ];
                for scores in [&mut all, &mut own] {
                    for (score, found) in scores.iter_mut().zip(&found) {
                        score.add(found, &truth);
                    }
                }
                samples += truth.len();
                deepest = truth.iter().map(Vec::len).fold(deepest, usize::max);
            }
            let [ours, perf] = own;
            println!("| {name} | {deepest} | {samples} | {ours} | {perf} |");
            assert!(deepest > 100, "{name} is only {deepest} deep");
        }
        let [ours, perf] = all;
        println!("| architectural: {is_architectural} | | | {ours} | {perf} |");
        assert!(ours.whole >= perf.whole && ours.deep >= perf.deep);
        assert!(ours.wrong < perf.wrong);
    }
    Ok(())
}

fn is_stitched(stack: &Stack) -> bool {
    stack.calls.len() > stack.entries
}

#[test]
fn nothing_is_stitched_across_a_wipe() -> Result<()> {
    const EVERY: usize = 50;
    if !require_programs(&["qemu-x86_64"]) {
        return Ok(());
    }
    let options = Options {
        wipe_every: Some(EVERY),
        ..INDEXED
    };
    let (file, truth) = record(&dash()?, options)?;
    let told = stacks::of_agent(file.path(), add)?;
    assert!(told.iter().any(is_stitched));
    assert!(!told.iter().step_by(EVERY).any(is_stitched));

    // `perf record -a` leaves context switches out unless it is asked for them.
    let untold = stacks::of_agent(file.path(), |builder, record| {
        if !matches!(record, Record::Switch { .. }) {
            builder.add(record);
        }
    })?;
    assert!(untold.iter().any(is_stitched));
    for found in [told, untold] {
        let mut score = Score::default();
        score.add(&found, &truth);
        assert_eq!(score.wrong, 0);
    }
    Ok(())
}

#[test]
fn nothing_is_stitched_across_a_loss_or_a_new_thread() -> Result<()> {
    if !require_programs(&["qemu-x86_64"]) {
        return Ok(());
    }
    let (file, _) = record(&dash()?, INDEXED)?;
    for is_loss in [true, false] {
        let found = stacks::of_agent(file.path(), |builder, record| {
            if let Record::Sample(sample) = &record {
                builder.add(match is_loss {
                    true => Record::Lost(1),
                    false => Record::Exit(sample.task),
                });
            }
            builder.add(record);
        })?;
        assert!(found.iter().any(|stack| stack.entries == DEPTH));
        assert!(!found.iter().any(is_stitched));
    }
    Ok(())
}

#[test]
fn decode_marks_the_stacks_that_lack_their_root() -> Result<()> {
    if !require_programs(&["qemu-x86_64"]) {
        return Ok(());
    }
    let options = Options {
        is_architectural: true,
        ..INDEXED
    };
    let (file, truth) = record(&dash()?, options)?;
    let mut score = Score::default();
    score.add(&stacks::of_agent(file.path(), add)?, &truth);
    let decode = |format| {
        let mut decode = Command::new(agent());
        output(decode.args(["decode", "-f", format]).arg(file.path()))
    };
    let truncated = Folded(decode("folded")?).with("dash;[truncated];") as usize;
    assert!(truncated > 0 && score.whole > 0);
    assert_eq!(truncated + score.whole, truth.len());

    let summary: serde_json::Value = serde_json::from_str(&decode("summary")?)?;
    assert!(summary["lbr_stacks"]["ambiguous"].as_u64() > Some(0));
    assert!(!decode("top")?.contains("taken branches"));
    Ok(())
}
