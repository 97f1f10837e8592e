//! Makes up what `perf record -e arm_spe/ts_enable=1/` writes, on two CPUs.

use std::path::PathBuf;

use anyhow::{Context, Result};
use fastrand::Rng;
use object::{Object, ObjectSymbol};
use profiler_agent::record::spe::Fields;
use tempfile::NamedTempFile;

use super::cut;
use super::encoder::{encode, operation};
use crate::writer::{self, Event, Out, Recording, SAMPLE_ID_ALL, Sample};

/// The type of the recorded PMU.
pub const PMU_TYPE: u64 = 8;
const ANY: u64 = u32::MAX as u64;
/// A 25 MHz timer, as TIME_CONV has it.
const CLOCK: [u64; 3] = [21, 40 << 21, 1_000_000_000];
/// Where the program's file begins in memory, unless it is moved.
const BASE: u64 = 0x40_0000;

/// What tells whose a record is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Owners {
    /// Each record has its thread.
    Contexts,
    /// The switches of both CPUs were recorded.
    Switches,
    /// Each thread has a buffer.
    Queues,
    /// The buffers are those of CPUs, and that is all.
    Nothing,
}

/// What a recording is to be like.
#[derive(Clone, Copy, Debug)]
pub struct Plan {
    /// How many times a thread gets a CPU, for about 17 records.
    pub turns: u64,
    /// What tells whose they are.
    pub owners: Owners,
    /// The words of `AUXTRACE_INFO`.
    pub info: &'static [u64],
    /// Whether pieces are cut anywhere, and come many rounds after the records around them.
    pub is_awkward: bool,
    /// Whether each piece repeats the end of the last, from within a record.
    pub is_snapshots: bool,
}

impl Plan {
    /// One that perf reads too.
    pub const PLAIN: Self = Self {
        turns: 60,
        owners: Owners::Contexts,
        info: &[PMU_TYPE, 1],
        is_awkward: false,
        is_snapshots: false,
    };
}

/// A record, and the truth about it.
pub struct Known {
    /// What it says.
    pub fields: Fields,
    /// Its thread, CPU and time.
    pub at: Sample,
    /// The thread's name then.
    pub comm: &'static str,
    /// The function of its instruction.
    pub function: String,
}

/// The file, and its records in time order. Two threads of one process and the one of another take
/// turns. Halfway, the second process runs exec, and gets the program at another address.
pub fn record(plan: Plan) -> Result<(NamedTempFile, Vec<Known>)> {
    let random = &mut Rng::with_seed(1);
    let (program, functions) = program()?;
    let has_switches = plan.owners == Owners::Switches;
    let spe = Event {
        name: "arm_spe_0/ts_enable=1/",
        config: (PMU_TYPE, 1),
        sample_type: Event::default().sample_type & !writer::CALLCHAIN | writer::WEIGHT,
        flags: SAMPLE_ID_ALL | u64::from(has_switches) << 26,
        ..Event::default()
    };
    let mut file = Recording::of(std::slice::from_ref(&spe));
    file.arch = Some("aarch64");
    let out = &mut file.records;
    out.record(79, 0, |out| out.words(&CLOCK));
    out.record(70, 0, |out| out.words(&[4]).words(plan.info));
    let exec = |out: &mut Out, at: &Sample, name: &str, base: u64| {
        let task = [at.pid, at.tid];
        spe.record(out, (3, 1 << 13), at, |out| {
            out.numbers(4, &task).text(name)
        });
        spe.record(out, (1, 2), at, |out| {
            let out = out.numbers(4, &task).words(&[base, 1 << 20, 0]);
            out.text(&program.to_string_lossy())
        });
    };
    let place = |(pid, tid), cpu, ticks: u64| Sample {
        pid,
        tid,
        cpu,
        ..Sample::at(CLOCK[2] + 40 * ticks)
    };
    let mut threads = [(100, 100), (100, 101), (200, 200)].map(|task| (task, "alpha", BASE));
    threads[2].1 = "beta";
    exec(out, &place(threads[0].0, 0, 1), "alpha", BASE);
    exec(out, &place(threads[2].0, 1, 2), "beta", BASE);
    let forked = place(threads[0].0, 0, 3);
    spe.record(out, (7, 0), &forked, |out| {
        out.numbers(4, &[100, 100, 101, 100]).words(&[forked.time])
    });

    let (mut known, mut streams) = (Vec::new(), [(); 3].map(|()| (Vec::new(), vec![0])));
    let mut running = [(0, 0); 2];
    for turn in 1..=plan.turns {
        let (thread, cpu, start) = (random.usize(..3), random.u64(..2), turn << 20);
        if turn == plan.turns / 2 {
            threads[2] = (threads[2].0, "gamma", 2 * BASE);
            exec(out, &place(threads[2].0, cpu, start - 9), "gamma", 2 * BASE);
        }
        let (task, comm, base) = threads[thread];
        let left = std::mem::replace(&mut running[cpu as usize], task);
        for (misc, at, other) in [(1 << 13, left, task), (0, task, left)] {
            if has_switches {
                let at = place(at, cpu, start);
                spe.record(out, (15, misc), &at, |out| {
                    out.numbers(4, &[other.0, other.1])
                });
            }
        }
        let per_thread = plan.owners == Owners::Queues;
        let (stream, ends) = &mut streams[if per_thread { thread } else { cpu as usize }];
        let own = functions.iter();
        let own: Vec<_> = own
            .filter(|(name, _)| name.starts_with("alpha") == (thread < 2))
            .collect();
        for ticks in (start + 1..).step_by(7).take(random.usize(5..30)) {
            let (function, offset) = own[random.usize(..own.len())];
            let context = (plan.owners == Owners::Contexts).then_some(task.1 as u32);
            let fields = Fields {
                contexts: [None, context],
                timestamp: Some(ticks),
                ..operation(base + offset, random)
            };
            encode(&fields, false, random, stream);
            known.push(Known {
                fields,
                at: place(task, cpu, ticks),
                comm,
                function: function.clone(),
            });
        }
        ends.push(stream.len());
        if plan.is_awkward {
            out.record(68, 0, |out| out);
        }
    }
    for (index, (stream, ends)) in (0..).zip(&streams) {
        let queue = match plan.owners {
            Owners::Queues => [index, threads[index as usize].0.1, ANY, 0],
            _ => [index, ANY, index, 0],
        };
        let pieces = match plan.is_awkward {
            true => cut(stream, 200, random),
            false => ends
                .windows(2)
                .map(|ends| &stream[ends[0]..ends[1]])
                .collect(),
        };
        let mut end = 0;
        for piece in pieces {
            let repeated = if plan.is_snapshots {
                random.usize(8..300)
            } else {
                0
            };
            let start = usize::saturating_sub(end, repeated);
            end += piece.len();
            let size = (end - start).next_multiple_of(8);
            out.record(71, 0, |out| {
                out.words(&[size as u64, start as u64, 0])
                    .numbers(4, &queue)
            });
            out.raw(&stream[start..end])
                .raw(&[0; 7][..size - (end - start)]);
        }
    }
    let on_disk = NamedTempFile::new()?;
    std::fs::write(&on_disk, file.file())?;
    Ok((on_disk, known))
}

/// A program, with an offset within each of its own functions that an Arm instruction could have.
fn program() -> Result<(PathBuf, Vec<(String, u64)>)> {
    let path = crate::host::workload("traced", &["-O1", "-static", "-no-pie"])?;
    let bytes = std::fs::read(&path)?;
    let file = object::File::parse(&bytes[..])?;
    let functions = [
        "alpha_leaf",
        "alpha_step",
        "alpha_round",
        "beta_leaf",
        "beta_step",
    ];
    let functions = functions.into_iter().map(|name| {
        let address = file.symbol_by_name(name).context(name)?.address();
        Ok((name.to_owned(), address.next_multiple_of(4) - BASE))
    });
    Ok((path, functions.collect::<Result<_>>()?))
}
