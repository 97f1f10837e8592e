//! Our CoreSight decoder beside OpenCSD's C interface, on a real trace of a compiler.
//!
//! Both start each run with nothing cached, and have the trace and the code in memory. OpenCSD
//! only adds up instructions; ours also attributes them.

use std::hint::black_box;

use anyhow::{Context, Result, ensure};
use profiler_agent::trace::{BlockCounts, BlockGraph, Counted};

use super::{Settings, cpu_time, median};
use crate::reference::opencsd::{self, Buffer, Code, Snapshot};
use crate::rig::corpus;

const CAPTURE: &str = "coresight/opencsd-etm4-bugfix-exact-match";

pub fn run(settings: &Settings) -> Result<()> {
    let Some(folder) = corpus(CAPTURE) else {
        return Ok(());
    };
    let Snapshot { buffers, code } = Snapshot::open(&folder)?;
    let buffer = buffers.first().context("the capture has no trace")?;
    let (mut times, mut instructions) = (Vec::new(), 0);
    for _ in 0..settings.rounds.get() {
        let (by_opencsd, theirs) = cpu_time(|| opencsd::count_instructions(buffer, &code));
        let (by_us, ours) = cpu_time(|| with_ours(buffer, &code));
        instructions = by_opencsd?;
        let by_us = by_us?;
        ensure!(
            by_us == instructions,
            "OpenCSD counted {instructions} instructions and we counted {by_us}"
        );
        times.push((theirs.as_secs_f64(), ours.as_secs_f64()));
    }
    println!("| KiB | M instr. | OpenCSD, ms | Ours, ms | Ratio |");
    println!("|--:|--:|--:|--:|--:|");
    println!(
        "| {} | {:.1} | {:.1} | {:.1} | {:.1}× |",
        buffer.bytes.len() / 1024,
        instructions as f64 / 1e6,
        median(times.iter().map(|(theirs, _)| theirs * 1e3)),
        median(times.iter().map(|(_, ours)| ours * 1e3)),
        median(times.iter().map(|(theirs, ours)| theirs / ours)),
    );
    Ok(())
}

fn with_ours(buffer: &Buffer, mut code: &Code) -> Result<u64> {
    let (mut graph, mut counts) = (BlockGraph::default(), BlockCounts::default());
    buffer.queue()?.stream(&buffer.bytes, |turn| {
        turn.decode(&mut graph, &mut code, &mut counts);
    });
    let mut instructions = 0;
    counts.drain(&graph, |counted| {
        if let Counted::Instructions { count, .. } = black_box(&counted) {
            instructions += count;
        }
    });
    Ok(instructions)
}
