//! The trace of whole CPUs is split between processes, and timed, as by perf and libipt.

use anyhow::{Context, Result, ensure};
use tests::generator::layout::PID;
use tests::generator::machine::{Machine, two_processes};
use tests::generator::programs::{GZIP, PYTHON, SORT};
use tests::generator::pt::Options;
use tests::generator::{Branch, Log, nanoseconds};
use tests::reference::perf::Timed;
use tests::reference::{libipt, perf, same};
use tests::rig;

use crate::{decode, decoder, timed_branches};

const PIDS: [u32; 2] = [PID, PID + 1];

fn each_machine(
    options: impl IntoIterator<Item = Options>,
    check: impl Fn(&Machine, [[&Log; 2]; 2]) -> Result<()>,
) -> Result<()> {
    if !rig::require_programs(&["qemu-x86_64", "perf", "taskset", PYTHON[0]])
        || !rig::require(libipt::available(), "libipt")
    {
        return Ok(());
    }
    let record =
        |command| Ok::<_, anyhow::Error>(Log::record(command, Some(1_000_000))?.slice(0..400_000));
    let (gzip, python, sort) = (record(GZIP)?, record(PYTHON)?, record(SORT)?);
    // gzip and sort have their code at the same addresses.
    let programs = [[&python, &gzip], [&sort, &gzip]];
    options.into_iter().try_for_each(|options| {
        check(&two_processes(programs, &options), programs)
            .with_context(|| format!("with {options:?}"))
    })
}

fn timed(seed: u64) -> Options {
    let (mtc, cyc) = [(true, false), (true, true), (false, true)][seed as usize % 3];
    Options {
        mtc,
        cyc,
        // Without MTC, the time after an overflow is not certain.
        overflow_period: mtc.then_some(20_000),
        ..Options::seeded(seed)
    }
}

fn of(pid: u32, branches: &[Timed]) -> Vec<Timed> {
    branches
        .iter()
        .copied()
        .filter(|(_, tid, _)| *tid == pid)
        .collect()
}

fn true_branches(machine: &Machine, pid: u32) -> Vec<Branch> {
    let turns = machine.turns.iter().filter(|turn| turn.pid == pid);
    turns.flat_map(|turn| turn.branches.clone()).collect()
}

#[test]
fn two_processes_have_the_branches_and_times_that_perf_gives_them() -> Result<()> {
    each_machine((0..6).map(timed), |machine, _| {
        let file = machine.capture.save()?;
        let (ours, perfs) = (timed_branches(&file)?, perf::timed_branches(&file)?);
        ensure!(ours.is_sorted_by_key(|(_, _, time)| *time));
        ensure!(ours.len() == machine.capture.branches.len());
        for pid in PIDS {
            let branches = Vec::from_iter(of(pid, &ours).iter().map(|(branch, ..)| *branch));
            same(&branches, &true_branches(machine, pid)).context("against the log")?;
            same(&of(pid, &ours), &of(pid, &perfs)).context("against perf")?;
        }
        Ok(())
    })
}

#[test]
fn two_processes_have_the_branches_and_times_that_libipt_gives_them() -> Result<()> {
    each_machine((6..9).map(timed), |machine, programs| {
        let images = programs.as_flattened().iter();
        let images = images.map(|log| libipt::Image::new(&log.mappings));
        let images = images.collect::<Result<Vec<_>>>()?;
        let mut stays = Vec::new();
        for (cpu, trace) in machine.traces.iter().enumerate() {
            let whole = |tsc| machine.turns[0].tsc >> 56 << 56 | tsc;
            let turn = |tsc| {
                let mut turns = machine.turns.iter();
                let turn = turns.rfind(|turn| turn.cpu == cpu && turn.tsc <= whole(tsc));
                turn.unwrap_or(&machine.turns[0])
            };
            let image = |tsc| 2 * (turn(tsc).pid - PID) as usize + turn(tsc).program;
            for stay in libipt::stays(trace, &images, image)? {
                stays.push((
                    nanoseconds(whole(stay.tsc)),
                    turn(stay.tsc).pid,
                    stay.branches,
                ));
            }
        }
        stays.sort_by_key(|(time, ..)| *time);

        let file = machine.capture.save()?;
        let (ours, perfs) = (timed_branches(&file)?, perf::timed_branches(&file)?);
        let mut disputed = 0;
        for pid in PIDS {
            let (ours, theirs) = (of(pid, &ours), stays.iter().filter(|stay| stay.1 == pid));
            let ours = Vec::from_iter(ours.chunk_by(|_, ((from, _), ..)| *from != 0));
            ensure!(ours.len() == theirs.clone().count());
            for (ours, (time, _, theirs)) in ours.iter().zip(theirs) {
                // Now and then libipt's time is a microsecond behind perf's, and we cannot have both.
                if ours[0].2 != *time {
                    ensure!(
                        perfs.contains(&ours[0]),
                        "{:x?} is neither at libipt's time {time:x} nor at perf's",
                        ours[0]
                    );
                    disputed += 1;
                }
                // libipt shows neither a stop nor the last branch before an overflow.
                ensure!(ours.len().abs_diff(theirs.len()) <= 1);
                let ours = ours.iter().map(|(branch, ..)| *branch).take(theirs.len());
                same(&Vec::from_iter(ours), theirs)?;
            }
        }
        ensure!(
            disputed * 5 <= stays.len(),
            "{disputed} of {} starts differ from libipt's",
            stays.len()
        );
        Ok(())
    })
}

#[test]
fn what_rare_timestamps_leave_in_doubt_is_credited_to_nobody() -> Result<()> {
    let untimed = |seed| Options {
        mtc: false,
        cyc: false,
        psb_period: 512,
        interrupt_period: Some(1000),
        ..Options::seeded(seed)
    };
    each_machine((0..3).map(untimed), |machine, _| {
        let ours = timed_branches(&machine.capture.save()?)?;
        let all = machine.capture.branches.len();
        ensure!(
            (all / 2..all).contains(&ours.len()),
            "{} of {all}",
            ours.len()
        );
        for pid in PIDS {
            // A time that is only a lower bound does not order the turns on two CPUs.
            let mut unseen = std::collections::HashMap::<_, i64>::new();
            for branch in true_branches(machine, pid) {
                *unseen.entry(branch).or_default() += 1;
            }
            for (branch, ..) in of(pid, &ours)
                .into_iter()
                .filter(|((from, _), ..)| *from != 0)
            {
                let count = unseen.entry(branch).or_default();
                *count -= 1;
                ensure!(*count >= 0, "{pid} did not take {branch:x?} so often");
            }
        }
        Ok(())
    })
}

#[test]
fn one_core_gives_what_all_do() -> Result<()> {
    each_machine([timed(1)], |machine, _| {
        let file = machine.capture.save()?;
        let cpu = rustix::thread::sched_getcpu().to_string();
        for format in ["branches", "folded", "top", "summary"] {
            let (agent, mut pinned) = (
                decoder(&file, format),
                std::process::Command::new("taskset"),
            );
            pinned
                .args(["-c", &cpu])
                .arg(agent.get_program())
                .args(agent.get_args());
            ensure!(
                rig::output(&mut pinned)? == decode(&file, format)?,
                "{format} differs"
            );
        }
        Ok(())
    })
}

#[test]
fn trace_has_the_name_that_its_thread_had_then() -> Result<()> {
    let whole = Options {
        overflow_period: None,
        ..timed(0)
    };
    each_machine([whole], |machine, programs| {
        let folded = tests::folded::Folded(decode(&machine.capture.save()?, "folded")?);
        let [python, gzip, sort, unnamed] = [0, 1, 2, 3].map(|at| programs.as_flattened()[at]);
        let named =
            |log: &Log| folded.count(|stack| stack.starts_with(&format!("{};", log.comm())));
        let expected = [
            python.instructions(),
            gzip.instructions(),
            sort.instructions() + unnamed.instructions(),
        ];
        same(&[python, gzip, sort].map(named), &expected)?;
        ensure!(
            folded.with("[truncated]") == 0,
            "stacks follow their thread from CPU to CPU"
        );
        Ok(())
    })
}
