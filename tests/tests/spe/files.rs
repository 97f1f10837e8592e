//! Recordings against perf, and in each format.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};
use profiler_agent::perf_data::PerfData;
use profiler_agent::record::Record;
use profiler_agent::record::spe::Outcome;
use serde_json::Value;
use tests::folded::Folded;
use tests::host::command;
use tests::rig::{output, require_programs};
use tests::spe::listing;
use tests::spe::recording::{Known, Owners, PMU_TYPE, Plan, record};
use tests::writer::Event;

fn perf(arguments: &str, file: &Path) -> Result<String> {
    let mut perf = Command::new("perf");
    let perf = perf.args(arguments.split(' ')).args(["--force", "-i"]);
    output(perf.arg(file).env("PERF_CONFIG", "/dev/null"))
}

fn agent(format: &str, file: &Path) -> Result<String> {
    output(command("decode --format").arg(format).arg(file))
}

fn summary(file: &Path) -> Result<Value> {
    Ok(serde_json::from_str(&agent("summary", file)?)?)
}

/// By CPU.
type Periods = BTreeMap<Option<u32>, u64>;

/// A line for each sample and each of its misses, as `perf script` has them, and the periods.
fn samples(file: &Path) -> Result<(Vec<String>, Periods)> {
    let (mut lines, mut periods) = (Vec::new(), BTreeMap::new());
    PerfData::open_path(file)?.read(|record| {
        let Record::Sample(sample) = record else {
            return;
        };
        let (operation, task) = (sample.operation.unwrap(), sample.task);
        let misses = [
            (Outcome::L1dMiss, "l1d-miss"),
            (Outcome::LlcMiss, "llc-miss"),
            (Outcome::TlbMiss, "tlb-miss"),
            (Outcome::Mispredicted, "branch-miss"),
        ];
        let misses = misses.into_iter().filter(|(miss, _)| operation.had(*miss));
        let address = u64::from_le_bytes(sample.user_stack.frames[0]);
        let time = format!(
            "{}.{:09}",
            sample.time / 1_000_000_000,
            sample.time % 1_000_000_000
        );
        for event in misses.map(|(_, name)| name).chain(["instructions"]) {
            let weight = operation.latency;
            lines.push(format!(
                "{}/{} {time}: {event}: {weight} {address:x}",
                task.pid, task.tid
            ));
        }
        periods.insert(sample.cpu, sample.period);
    })?;
    Ok((lines, periods))
}

/// The samples of each thread name and function.
fn stacks(known: &[Known]) -> BTreeMap<String, u64> {
    let mut stacks = BTreeMap::new();
    for Known { comm, function, .. } in known {
        *stacks.entry(format!("{comm};{function}")).or_default() += 1;
    }
    stacks
}

fn folded(file: &Path) -> Result<BTreeMap<String, u64>> {
    let folded = Folded(agent("folded", file)?);
    let stacks = folded.stacks();
    Ok(stacks.map(|(stack, count)| (stack.into(), count)).collect())
}

#[test]
fn perf_lists_the_same_packets() -> Result<()> {
    if !require_programs(&["gcc", "perf"]) {
        return Ok(());
    }
    let (file, _) = record(Plan::PLAIN)?;
    let dump = perf("report -D", file.path())?;
    // `.  OFFSET:  BYTES  DESCRIPTION`, where the offset has eight digits.
    let lines = dump
        .lines()
        .filter(|line| line.starts_with(".  ") && line.find(':') == Some(11));
    let (mut bytes, mut packets) = (Vec::new(), Vec::new());
    for line in lines {
        let (digits, packet) =
            line[12..].split_at(line[12..].find(char::is_uppercase).context("no name")?);
        for byte in digits.split_whitespace() {
            bytes.push(u8::from_str_radix(byte, 16)?);
        }
        packets.push(packet);
    }
    let listed = listing::records(packets)?;
    assert!(listed.len() > 900, "{dump}");
    assert_eq!(crate::decode([&bytes[..]]).0, listed);
    Ok(())
}

#[test]
fn perf_makes_the_same_samples() -> Result<()> {
    if !require_programs(&["gcc", "perf"]) {
        return Ok(());
    }
    for owners in [Owners::Contexts, Owners::Switches] {
        let (file, known) = record(Plan {
            owners,
            ..Plan::PLAIN
        })?;
        let script = "script --ns --itrace=i1ifmtb -F pid,tid,time,event,weight,ip";
        let script = perf(script, file.path())?;
        let lines = script.lines().filter(|line| !line.contains("-access:"));
        let mut theirs: Vec<_> = lines
            .map(|line| line.split_whitespace().collect::<Vec<_>>().join(" "))
            .collect();
        let mut ours = samples(file.path())?.0;
        theirs.sort();
        ours.sort();
        assert!(ours.len() > known.len());
        assert_eq!(ours, theirs, "{owners:?}");

        let mut named = BTreeMap::new();
        for line in perf("script --itrace=i1i -F comm,ip,sym", file.path())?.lines() {
            let words: Vec<_> = line.split_whitespace().collect();
            *named
                .entry(format!("{};{}", words[0], words[2]))
                .or_default() += 1;
        }
        assert_eq!(folded(file.path())?, named, "{owners:?}");
    }
    Ok(())
}

#[test]
fn each_record_finds_its_thread_and_its_code_however_late_and_cut_up() -> Result<()> {
    if !require_programs(&["gcc"]) {
        return Ok(());
    }
    for owners in [Owners::Contexts, Owners::Switches, Owners::Queues] {
        for (is_awkward, is_snapshots) in [(true, false), (false, true)] {
            let plan = Plan {
                owners,
                is_awkward,
                is_snapshots,
                ..Plan::PLAIN
            };
            let (file, known) = record(plan)?;
            assert_eq!(folded(file.path())?, stacks(&known), "{plan:?}");
            let mut lines = samples(file.path())?.0;
            lines.retain(|line| line.contains("instructions"));
            for (line, Known { at, .. }) in lines.iter().zip(&known) {
                let start = format!("{}/{} ", at.pid, at.tid);
                let time = format!(".{:09}:", at.time % 1_000_000_000);
                assert!(
                    line.starts_with(&start) && line.contains(&time),
                    "{plan:?}: {line}"
                );
            }
        }
    }
    Ok(())
}

#[test]
fn a_thread_is_never_guessed() -> Result<()> {
    if !require_programs(&["gcc"]) {
        return Ok(());
    }
    let (file, known) = record(Plan {
        owners: Owners::Nothing,
        ..Plan::PLAIN
    })?;
    let summary = summary(file.path())?;
    assert_eq!(summary["samples"], 0);
    assert_eq!(summary["spe"]["left_out_by_cause"]["unowned"], known.len());
    let errors = String::from_utf8(command("decode").arg(file.path()).output()?.stderr)?;
    let warning = format!("{} SPE records are left out", known.len());
    assert!(errors.contains(&warning), "{errors}");
    Ok(())
}

#[test]
fn both_versions_of_the_description_give_the_period() -> Result<()> {
    if !require_programs(&["gcc"]) {
        return Ok(());
    }
    const MAGIC: u64 = 0x1010_1010_1010_1010;
    #[rustfmt::skip]
    const SECOND: [u64; 18] = [
        2, 4, PMU_TYPE, 2,
        MAGIC, 0, 4, 0x410f_d0c0, PMU_TYPE, 256, 0,
        MAGIC, 1, 4, 0x410f_d400, PMU_TYPE, 4096, 0,
    ];
    let asked = Event::PERIOD;
    for (info, periods) in [(Plan::PLAIN.info, [asked; 2]), (&SECOND, [asked, 4096])] {
        let (file, _) = record(Plan {
            info,
            ..Plan::PLAIN
        })?;
        assert!(samples(file.path())?.1.into_values().eq(periods));
    }
    for len in 0..SECOND.len() {
        let (file, _) = record(Plan {
            info: &SECOND[..len],
            ..Plan::PLAIN
        })?;
        assert_eq!(samples(file.path())?.1.len(), 2);
    }
    Ok(())
}

/// The counts of the records of `function`, by their names in a summary.
fn counts(known: &[Known], function: &str) -> [(&'static str, u64); 9] {
    let sum = |value: fn(u8, u64, u64) -> u64| {
        let own = known.iter().filter(|known| known.function == function);
        own.map(|Known { fields, .. }| {
            let (class, latency) = (fields.operation.unwrap().0, fields.total_latency.unwrap());
            value(class, fields.events.unwrap(), latency.into())
        })
        .sum()
    };
    [
        ("operations", sum(|_, _, _| 1)),
        ("latency_cycles", sum(|_, _, latency| latency)),
        ("accesses", sum(|class, _, _| (class == 1).into())),
        (
            "access_latency_cycles",
            sum(|class, _, latency| latency * u64::from(class == 1)),
        ),
        ("l1d_misses", sum(|_, events, _| events >> 3 & 1)),
        ("llc_misses", sum(|_, events, _| events >> 9 & 1)),
        ("tlb_misses", sum(|_, events, _| events >> 5 & 1)),
        ("branches", sum(|class, _, _| (class == 2).into())),
        ("mispredictions", sum(|_, events, _| events >> 7 & 1)),
    ]
}

#[test]
fn latency_and_misses_are_shown_by_function() -> Result<()> {
    if !require_programs(&["gcc"]) {
        return Ok(());
    }
    let (file, known) = record(Plan::PLAIN)?;
    let (summary, top) = (summary(file.path())?, agent("top", file.path())?);
    println!("{top}");
    assert_eq!(summary["samples"], known.len());
    let functions = summary["spe"]["functions"]
        .as_array()
        .context("no functions")?;
    assert_eq!(functions.len(), 5);
    for function in functions {
        let name = function["function"].as_str().context("no name")?;
        let counts = counts(&known, name);
        for (key, count) in counts {
            assert_eq!(function[key], count, "{key} of {name}");
        }
        let [
            all,
            latency,
            accesses,
            access_latency,
            l1d,
            llc,
            tlb,
            branches,
            wrong,
        ] = counts.map(|(_, count)| count as f64);
        let [l1d, llc, tlb] = [l1d, llc, tlb].map(|misses| 100.0 * misses / accesses);
        let expected = format!(
            "{all} {:.1} {accesses} {:.1} {l1d:.1}% {llc:.1}% {tlb:.1}% {branches} {:.1}% traced {name}",
            latency / all,
            access_latency / accesses,
            100.0 * wrong / branches
        );
        let row = top
            .lines()
            .rfind(|line| line.ends_with(name))
            .context("no row")?;
        let row: Vec<_> = row.split_whitespace().skip(1).collect();
        assert_eq!(row.join(" "), expected);
    }
    Ok(())
}
