//! Our Intel PT decoder beside libipt's block decoder.
//!
//! Both start each run with nothing cached, open the program's files, and keep what they learn
//! from one sample to the next. libipt only adds up instructions; ours also attributes them.

use std::hint::black_box;

use anyhow::{Result, ensure};
use profiler_agent::trace::pt::Queue;
use profiler_agent::trace::{BlockCounts, BlockGraph, Counted};

use super::code::FileCode;
use super::{Settings, cpu_time, median};
use crate::generator::layout::{self, Sampling, Spacing};
use crate::generator::programs::{GZIP, PYTHON, SORT};
use crate::generator::pt::{self, Options};
use crate::generator::{Log, Mapping};
use crate::reference::libipt;

const INSTRUCTIONS: u64 = 16_000_000;

/// Samples that share no trace, since libipt would decode the shared part twice.
const SAMPLING: Sampling = Sampling {
    size: 4096,
    spacing: Spacing::Adjacent,
};

struct Input {
    name: &'static str,
    pieces: Vec<Vec<u8>>,
    are_samples: bool,
    instructions: u64,
}

pub fn run(settings: &Settings) -> Result<()> {
    println!(
        "| Program | Input | KiB | M instr. | libipt, M instr./s | Ours, M instr./s | Ratio |"
    );
    println!("|---|---|--:|--:|--:|--:|--:|");
    for command in [GZIP, PYTHON, SORT] {
        let log = Log::record(command, Some(INSTRUCTIONS))?;
        for input in inputs(&log) {
            let times = (0..settings.rounds.get()).map(|_| round(&log.mappings, &input));
            let times = times.collect::<Result<Vec<_>>>()?;
            let millions = input.instructions as f64 / 1e6;
            println!(
                "| {} | {} | {} | {millions:.1} | {:.0} | {:.0} | {:.1}× |",
                log.comm(),
                input.name,
                input.pieces.iter().map(Vec::len).sum::<usize>() / 1024,
                millions / median(times.iter().map(|[theirs, _]| *theirs)),
                millions / median(times.iter().map(|[_, ours]| *ours)),
                median(times.iter().map(|[theirs, ours]| theirs / ours)),
            );
        }
    }
    Ok(())
}

fn inputs(log: &Log) -> [Input; 3] {
    let whole = |name, options| {
        let trace = pt::encode(log, &options);
        Input {
            name,
            pieces: vec![trace.bytes],
            are_samples: false,
            instructions: trace.instructions,
        }
    };
    let timed = Options {
        mtc: true,
        cyc: true,
        ..Options::default()
    };
    let capture = layout::thread_samples(log, &Options::default(), SAMPLING);
    [
        whole("one trace", Options::default()),
        whole("one trace with MTC and CYC", timed),
        Input {
            name: "4 KiB samples",
            pieces: capture.samples,
            are_samples: true,
            instructions: capture.instructions,
        },
    ]
}

/// Returns the seconds that libipt took, and that we did.
fn round(mappings: &[Mapping], input: &Input) -> Result<[f64; 2]> {
    let (by_libipt, theirs) = cpu_time(|| with_libipt(mappings, input));
    let (by_us, ours) = cpu_time(|| with_ours(mappings, input));
    let (by_libipt, by_us, traced) = (by_libipt?, by_us?, input.instructions);
    ensure!(
        by_libipt == traced && by_us == traced,
        "of {traced} instructions in {}, libipt counted {by_libipt} and we counted {by_us}",
        input.name
    );
    Ok([theirs.as_secs_f64(), ours.as_secs_f64()])
}

fn with_libipt(mappings: &[Mapping], input: &Input) -> Result<u64> {
    let mut image = libipt::Image::new(mappings)?;
    let pieces = input.pieces.iter();
    pieces.map(|piece| image.count_instructions(piece)).sum()
}

fn with_ours(mappings: &[Mapping], input: &Input) -> Result<u64> {
    let mut code = FileCode::open(mappings)?;
    let (mut queue, mut graph) = (Queue::default(), BlockGraph::default());
    let (mut counts, mut instructions) = (BlockCounts::default(), 0);
    for piece in &input.pieces {
        let outcome = match input.are_samples {
            true => queue.sample(piece, None, &mut graph, &mut code, &mut counts),
            false => queue.stream(piece, &mut graph, &mut code, &mut counts),
        };
        ensure!(outcome.total_errors() == 0, "{outcome:?}");
        counts.drain(&graph, |counted| {
            if let Counted::Instructions { count, .. } = black_box(&counted) {
                instructions += count;
            }
        });
    }
    Ok(instructions)
}
