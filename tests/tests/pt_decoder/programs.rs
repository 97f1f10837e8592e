//! Traces of real programs, whole, in pieces, in samples and damaged.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use fastrand::Rng;
use profiler_agent::trace::pt::Queue;
use profiler_agent::trace::{BlockCounts, BlockGraph, Counted, Location, TraceError};
use tests::bench::code::FileCode;
use tests::generator::layout::{self, Capture, Sampling, Spacing};
use tests::generator::programs::check_each;
use tests::generator::pt::{self, Options};
use tests::generator::{Exit, Log};
use tests::reference::{libipt, perf, same};
use tests::rig;

use crate::Decoding;
use crate::handmade::{Code, assemble};

fn decoding(log: &Log) -> Result<Decoding<FileCode>> {
    FileCode::open(&log.mappings).map(Decoding::new)
}

/// Cuts `bytes` at random, into pieces from one byte to thousands.
fn pieces<'a>(mut bytes: &'a [u8], random: &mut Rng) -> Vec<&'a [u8]> {
    let next = || {
        let longest = 1 << random.u8(..13);
        let piece = bytes.split_off(..random.usize(1..=longest).min(bytes.len()))?;
        (!piece.is_empty()).then_some(piece)
    };
    std::iter::from_fn(next).collect()
}

fn with_overflows(options: Options) -> Options {
    Options {
        overflow_period: (options.seed % 2 == 1).then_some(20_000),
        ..options
    }
}

#[test]
fn a_trace_decodes_to_the_log_however_it_is_cut() -> Result<()> {
    check_each(|log, options| {
        let mut random = Rng::with_seed(options.seed);
        let options = Options {
            compress_after_psb: random.bool(),
            ..with_overflows(options)
        };
        let trace = pt::encode(log, &options);
        for pieces in [vec![&trace.bytes[..]], pieces(&trace.bytes, &mut random)] {
            let mut decoding = decoding(log)?;
            for piece in pieces {
                decoding.stream(piece);
            }
            same(&decoding.branches, &trace.branches)?;
            ensure!(decoding.total.instructions == trace.instructions);
            ensure!(decoding.errors() == vec![TraceError::Overflow; trace.lost.len()]);
        }
        if rig::require(libipt::available(), "libipt") {
            let by_libipt = libipt::Image::new(&log.mappings)?.count_instructions(&trace.bytes)?;
            ensure!(by_libipt == trace.instructions);
        }
        Ok(())
    })
}

#[test]
fn samples_decode_as_in_perf() -> Result<()> {
    check_each(|log, options| {
        let sampling = Sampling {
            size: 4096,
            spacing: Spacing::Mixed,
        };
        let Capture {
            file,
            samples,
            instructions,
            ..
        } = layout::thread_samples(log, &with_overflows(options), sampling);
        let mut decoding = decoding(log)?;
        for sample in &samples {
            decoding.sample(sample, None);
        }
        let data = tempfile::NamedTempFile::new()?;
        std::fs::write(&data, file)?;
        same(&decoding.branches, &perf::branches(data.path())?)?;
        ensure!(decoding.total.instructions == instructions);
        Ok(())
    })
}

#[test]
fn overlapping_windows_decode_to_the_whole() -> Result<()> {
    check_each(|log, options| {
        let mut random = Rng::with_seed(options.seed);
        let trace = pt::encode(log, &options);
        let (mut decoding, mut end) = (decoding(log)?, 0);
        while end < trace.bytes.len() {
            // Each window has the last whole PSB+ of the one before, and may end inside a packet.
            let whole = trace.psbs.partition_point(|psb| psb.at.offset + 64 <= end);
            let shared = trace.psbs[whole.saturating_sub(1)].at.offset;
            let start = shared.saturating_sub(random.usize(..200));
            end = trace.bytes.len().min(end + random.usize(64..3000));
            let since_tsc = options.tsc.then_some(trace.psbs[0].at.tsc);
            decoding.sample(&trace.bytes[start..end], since_tsc);
        }
        ensure!(decoding.errors().is_empty(), "{:?}", decoding.total);
        same(&decoding.branches, &trace.branches)
    })
}

/// Counts of instructions, of calls and of jumps, by runtime address.
type Totals = [BTreeMap<u64, u64>; 3];

#[test]
fn counts_are_those_of_the_log_whatever_the_budget() -> Result<()> {
    check_each(|log, options| {
        let mut expected = Totals::default();
        for (block, next) in log.steps() {
            for address in &block.addresses {
                *expected[0].entry(*address).or_default() += 1;
            }
            let kind = match block.exit {
                Exit::Call(_) | Exit::IndirectCall if next != block.end => 1,
                Exit::Jump(_) | Exit::IndirectJump => 2,
                _ => continue,
            };
            *expected[kind].entry(next).or_default() += 1;
        }

        let mut random = Rng::with_seed(options.seed);
        let budget = [BlockGraph::DEFAULT_BUDGET_BYTES, 50_000][options.seed as usize % 2];
        let (mut queue, mut graph) = (Queue::default(), BlockGraph::with_budget(budget));
        let (mut code, mut counts) = (FileCode::open(&log.mappings)?, BlockCounts::default());
        let (mut counted, mut flushes) = (Vec::new(), 0);
        for piece in pieces(&pt::encode(log, &options).bytes, &mut random) {
            flushes += queue
                .stream(piece, &mut graph, &mut code, &mut counts)
                .graph_flushes;
            ensure!(graph.used_bytes() < budget + 8192);
            if random.u8(..8) == 0 {
                counts.drain(&graph, |item| counted.push(item));
            }
        }
        counts.drain(&graph, |item| counted.push(item));
        ensure!((flushes > 0) == (budget < BlockGraph::DEFAULT_BUDGET_BYTES));

        let address = |at: Location| {
            let mapping = code.mappings[at.image.0 as usize];
            mapping.start + at.offset - mapping.offset
        };
        let mut totals = Totals::default();
        for item in counted {
            let (kind, at, count) = match item {
                Counted::Instructions { at, count } => (0, at, count),
                Counted::Call { to, count } => (1, to, count),
                Counted::Jump { to, count, .. } => (2, to, count),
            };
            *totals[kind].entry(address(at)).or_default() += count;
        }
        // A block is counted at its first instruction, and never spans pages.
        let by_page = |counts: &BTreeMap<u64, u64>| {
            let mut pages = BTreeMap::<u64, u64>::new();
            for (address, count) in counts {
                *pages.entry(address >> 12).or_default() += count;
            }
            pages
        };
        (totals[0], expected[0]) = (by_page(&totals[0]), by_page(&expected[0]));
        for (totals, expected) in totals.iter().zip(&expected) {
            same(&Vec::from_iter(totals), &Vec::from_iter(expected))?;
        }
        Ok(())
    })
}

#[test]
fn damage_costs_no_more_than_the_way_to_the_next_psb() -> Result<()> {
    check_each(|log, options| {
        let mut random = Rng::with_seed(options.seed);
        let options = Options {
            psb_period: 256,
            ..options
        };
        let trace = pt::encode(log, &options);
        let mut decoding = decoding(log)?;
        for _ in 0..200 {
            let first = random.usize(..trace.psbs.len() - 2);
            let [start, next, end] = [0, 1, 2].map(|n| trace.psbs[first + n].at);
            let mut damaged = trace.bytes[start.offset..next.offset].to_vec();
            for _ in 0..random.u8(1..5) {
                let at = random.usize(..damaged.len());
                let noise: Vec<_> = (0..random.u8(..4)).map(|_| random.u8(..)).collect();
                damaged.splice(at..damaged.len().min(at + random.usize(..4)), noise);
            }
            damaged.extend(&trace.bytes[next.offset..end.offset]);
            decoding.gap();
            let before = decoding.branches.len();
            decoding.stream(&trace.bytes[next.offset..end.offset]);
            let intact = decoding.branches[before..].to_vec();
            decoding.gap();
            let before = decoding.branches.len();
            decoding.stream(&damaged);
            ensure!(
                decoding.branches[before..].ends_with(&intact),
                "{damaged:02x?}"
            );
        }
        ensure!(decoding.total.total_errors() > 100);
        Ok(())
    })
}

#[test]
fn random_packets_over_random_code_never_panic_or_spin() {
    let mut errors = Vec::new();
    for seed in 0..300 {
        let mut random = Rng::with_seed(seed);
        let mut code = Code::new(&[]);
        let branches = [0x74, 0xeb, 0xe8, 0xc3, 0xff, 0xd0, 0x00, 0x00, 0x90, 0xf8];
        code.bytes.fill_with(|| match random.u8(..8) {
            0 => random.u8(..),
            _ => branches[random.usize(..branches.len())],
        });
        code.mappings.push(Code::mapped_at(0x2000));
        let mut decoding = Decoding::new(code);
        decoding.graph = BlockGraph::with_budget(1 << random.u8(12..20));
        let mut trace = Vec::new();
        for _ in 0..600 {
            let address = random.u64(0xff0..0x3010);
            trace.extend(assemble(&match random.u8(..16) {
                0..3 => format!("sync {address:x} {:x}", trace.len() / 200),
                3 => format!("raw{}", format!(" {:x}", random.u8(0x80..) & !1).repeat(12)),
                4..8 => format!("raw {:x}", random.u8(2..) & !1),
                8..10 => format!("tip {address:04x}"),
                10 => format!("fup {address:04x}"),
                11 => format!("pgd, pge {address:04x}"),
                12 => format!("ovf, fup {address:04x}"),
                13 => format!("mode {}", 16 << random.u8(..3)),
                _ => format!("raw {:x}", random.u8(..)),
            }));
        }
        for piece in pieces(&trace, &mut random) {
            decoding.stream(piece);
        }
        for start in (0..trace.len()).step_by(100) {
            let end = trace.len().min(start + random.usize(..400));
            let sample = [&trace[start..end], &vec![0; random.usize(..8)]].concat();
            decoding.sample(&sample, random.bool().then(|| random.u64(..30)));
        }
        errors.extend(decoding.errors());
    }
    let of_arm = ["aarch32", "unknown_path", "unknown_source"];
    for cause in TraceError::ALL
        .into_iter()
        .filter(|cause| !of_arm.contains(&cause.name()))
    {
        assert!(errors.contains(&cause), "no case had {cause:?}");
    }
}
