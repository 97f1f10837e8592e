//! The generator's trace of an A64 program, and transcripts of one thread's trace.

use anyhow::Result;
use fastrand::Rng;
use profiler_agent::trace::BlockGraph;
use profiler_agent::trace::etm::{Event, Registers, Transcript};
use profiler_agent::trace::{Branches, Skip};
use tests::generator::{Log, etm};
use tests::guest::Arch;
use tests::reference::opencsd::{self, Buffer, Code, Snapshot, Unit};
use tests::reference::same;
use tests::rig::{require, require_programs};

use crate::captures::is_range;
use crate::{COMPILER, decode, snapshot};

/// The start of the C library, which has system calls, and then the functions of `mode`.
fn program(mode: &str) -> Result<Option<(Log, Code)>> {
    if !require_programs(&["qemu-aarch64", xtask::arm64::GCC])
        || !require(opencsd::available(), "OpenCSD")
    {
        return Ok(None);
    }
    let program = Arch::Arm64.workload("traced", &["-O1", "-static"])?;
    let log = Log::record(&[&program.to_string_lossy(), mode], Some(100_000))?;
    let code = Code(vec![(log.mappings[0].start, std::fs::read(program)?)]);
    Ok(Some((log, code)))
}

fn raw(bytes: Vec<u8>) -> Buffer {
    let [idr0, idr1, idr2, idr8] = etm::ID_REGISTERS;
    let registers = Registers {
        idr0,
        idr1,
        idr2,
        idr8,
        configr: 1 << 6,
        devarch: 0,
    };
    Buffer {
        name: String::new(),
        is_framed: false,
        units: vec![Unit {
            trace_id: 1,
            registers,
        }],
        bytes,
    }
}

fn addresses<'a>(events: impl IntoIterator<Item = &'a Event>) -> Vec<u64> {
    let ranges = events.into_iter().filter_map(|event| match *event {
        Event::Range { start, end, .. } => Some((start..end).step_by(4)),
        _ => None,
    });
    ranges.flatten().collect()
}

/// Both decoders must find the instructions of `log` in `bytes`.
fn check(bytes: Vec<u8>, log: &Log, code: &Code) -> Result<()> {
    let (buffer, expected) = (raw(bytes), log.addresses().collect::<Vec<_>>());
    let (theirs, ours) = (opencsd::ranges(&buffer, code)?, decode(&buffer, code)?);
    same(&addresses(theirs.values().flatten()), &expected)?;
    same(&addresses(ours.events.values().flatten()), &expected)?;
    assert_eq!(ours.outcome.total_errors(), 0);
    Ok(())
}

#[test]
fn opencsd_and_we_decode_the_generator_s_trace_to_the_log() -> Result<()> {
    let Some((log, code)) = program("alpha")? else {
        return Ok(());
    };
    for (seed, bytes) in (0..).zip([20, 300, usize::MAX]) {
        let stays = etm::stays(&log, bytes, seed);
        let stays = stays.iter().flat_map(|stay| stay.of(7));
        check(etm::SYNC.into_iter().chain(stays).collect(), &log, &code)?;
    }
    Ok(())
}

/// The transcripts of `thread`, one after the other.
fn transcribe(buffer: &Buffer, thread: u32) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    buffer.queue()?.stream(&buffer.bytes, |turn| {
        if turn.thread() == Some(thread) {
            let mut transcript = turn.begin_transcript(thread, 1);
            turn.transcribe(&mut transcript);
            bytes.extend(transcript.bytes());
        }
    });
    Ok(bytes)
}

#[test]
fn a_thread_s_transcript_and_branches_have_nothing_of_the_other_thread() -> Result<()> {
    let Some(((alpha, code), (beta, _))) = program("alpha")?.zip(program("beta")?) else {
        return Ok(());
    };
    // The other thread's addresses are nowhere near, and come before its context.
    let beta = beta.moved(0x5a5a_0000_0000);
    let mentions_beta = |bytes: &[u8]| bytes.windows(4).any(|it| it == [0x5a, 0x5a, 0, 0]);
    for seed in 0..4 {
        let (mut bytes, mut random) = (etm::SYNC.to_vec(), Rng::with_seed(seed));
        let others = etm::stays(&beta, 40, seed);
        for stay in etm::stays(&alpha, 100, seed) {
            bytes.extend(stay.of(7));
            let other = others[random.usize(..others.len())].of(8);
            match random.u8(..3) {
                0 => bytes.extend(other),
                // The unit is started again, without context IDs.
                1 => {
                    let at = others[0].context_at;
                    bytes.extend(
                        [&etm::SYNC, &other[..at], &[0x81, 0x30], &other[at + 6..]].concat(),
                    );
                }
                _ => {}
            }
        }
        let buffer = raw(bytes);
        let transcript = transcribe(&buffer, 7)?;
        assert!(mentions_beta(&buffer.bytes) && !mentions_beta(&transcript));
        check(transcript, &alpha, &code)?;

        let (mut graph, mut highest) = (BlockGraph::default(), 0);
        let sink = &mut Branches(|from: u64, to| highest = from.max(to).max(highest));
        let outcome = buffer
            .queue()?
            .stream(&buffer.bytes, |turn| match turn.thread() {
                Some(7) => turn.decode(&mut graph, &mut &code, sink),
                _ => turn.skip(Skip::NotSampled),
            });
        assert!(highest >> 32 == 0, "{highest:#x}");
        assert_eq!(outcome.instructions, alpha.instructions());
        assert!(outcome.skipped_bytes(Skip::NotSampled) > 0);
    }
    Ok(())
}

#[test]
fn a_turn_can_be_skipped_up_to_a_time() -> Result<()> {
    let Some((log, code)) = program("alpha")? else {
        return Ok(());
    };
    let stays = etm::stays(&log, 100, 0);
    let timed = (1..100)
        .zip(&stays)
        .map(|(time, stay)| [stay.of(7), vec![0x02, time]].concat());
    let timed: Vec<_> = timed.collect();
    let buffer = |stays: &[Vec<u8>]| raw([&etm::SYNC[..], &stays.concat()].concat());
    let (whole, mut graph) = (buffer(&timed), BlockGraph::default());
    let outcome = whole
        .queue()?
        .stream(&whole.bytes, |turn| match turn.timestamp() {
            Some(9..) => turn.decode(&mut graph, &mut &code, &mut Branches(|_, _| {})),
            _ => turn.skip_until(Some(9), Skip::NoContext),
        });
    let rest = decode(&buffer(&timed[9..]), &code)?.outcome;
    assert!(rest.instructions > 0 && outcome.instructions == rest.instructions);
    Ok(())
}

#[test]
fn opencsd_finds_the_ranges_of_a_capture_from_silicon_in_its_transcript() -> Result<()> {
    let Some(Snapshot { mut buffers, code }) = snapshot(COMPILER)? else {
        return Ok(());
    };
    if !require(opencsd::available(), "OpenCSD") {
        return Ok(());
    }
    let mut buffer = buffers.remove(0);
    buffer.bytes.truncate(256 << 10);
    let ranges = opencsd::ranges(&buffer, &code)?.into_iter();
    let (id, expected) = ranges
        .max_by_key(|(_, ranges)| ranges.len())
        .unwrap_or_default();
    let mut transcript = None::<Transcript>;
    buffer.queue()?.stream(&buffer.bytes, |turn| {
        if turn.trace_id() == id && turn.context().is_some() {
            let transcript = transcript.get_or_insert_with(|| turn.begin_transcript(7, 1));
            turn.transcribe(transcript);
        }
    });
    let buffer = raw(transcript.map(|it| it.bytes().to_vec()).unwrap_or_default());
    assert!(expected.len() > 100_000);
    for events in [
        opencsd::ranges(&buffer, &code)?,
        decode(&buffer, &code)?.events,
    ] {
        let ranges: Vec<_> = events.into_values().flatten().filter(is_range).collect();
        same(&ranges, &expected)?;
    }
    Ok(())
}
