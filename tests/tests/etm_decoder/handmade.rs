//! Short traces of a tiny program, for what the captures do not show.

use anyhow::Result;
use profiler_agent::trace::etm::{Config, Queue, Registers, Turn, Unsupported};
use profiler_agent::trace::{
    BlockCounts, BlockGraph, Branches, Counted, Outcome, Skip, TraceError,
};
use tests::reference::opencsd::Code;

/// A-sync, Trace Info, Trace On, and a context of EL0 in AArch64.
pub const START: [u8; 17] = [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0x80, 1, 0, 4, 0x81, 0x30];
const BARRIER: [[u8; 4]; 4] = [[0xff, 0xff, 0xff, 0x7f]; 4];
const E: &[u8] = &[0xf7];
pub const REGISTERS: Registers = Registers {
    idr0: 0x2800_0ea1,
    idr1: 0x4100_f403,
    idr2: 0x2000_1088,
    idr8: 0,
    configr: 0x41,
    devarch: 0,
};

/// The branches of [`one_call`].
pub const ONE_CALL: [(u64, u64); 3] = [(0, 0x1000), (0x1004, 0x1010), (0x1014, 0x1008)];

pub fn address(address: u64) -> Vec<u8> {
    let low = [
        0x9d,
        (address >> 2) as u8 & 0x7f,
        (address >> 9) as u8 & 0x7f,
    ];
    [&low, &address.to_le_bytes()[2..]].concat()
}

pub fn program() -> Code {
    // nop; bl 1010; svc; b 1000; nop; ret
    let words = [
        0xd503_201f_u32,
        0x9400_0003,
        0xd400_0001,
        0x17ff_fffd,
        0xd503_201f,
        0xd65f_03c0,
    ];
    Code(vec![(0x1000, words.map(u32::to_le_bytes).concat())])
}

pub fn one_call() -> Vec<u8> {
    [&START, &*address(0x1000), E, E, &address(0x1008)].concat()
}

/// Frames that each begin with the ID, and are padded with Ignore packets.
pub fn frames(id: u8, bytes: &[u8]) -> Vec<u8> {
    let frame = |data: &[u8]| {
        let mut frame = [0x70; 16];
        frame[1..=data.len()].copy_from_slice(data);
        (frame[0], frame[15]) = (id << 1 | 1, 0);
        for flag in 1..8 {
            frame[15] |= (frame[2 * flag] & 1) << flag;
            frame[2 * flag] &= !1;
        }
        frame
    };
    bytes.chunks(14).flat_map(frame).collect()
}

type Serve<'a> = &'a mut dyn FnMut(Turn<'_>);

fn branches(run: impl FnOnce(Serve<'_>) -> Outcome) -> (Vec<(u64, u64)>, Outcome) {
    let (code, mut graph, mut branches) = (program(), BlockGraph::default(), Vec::new());
    let sink = &mut Branches(|from, to| branches.push((from, to)));
    let outcome = run(&mut |turn| turn.decode(&mut graph, &mut &code, sink));
    (branches, outcome)
}

fn raw(parts: &[&[u8]]) -> Result<(Vec<(u64, u64)>, Outcome)> {
    let mut queue = Queue::raw(Config::new(REGISTERS)?);
    Ok(branches(|serve| queue.stream(&parts.concat(), serve)))
}

fn framed() -> Result<Queue> {
    let mut queue = Queue::framed();
    queue.set_source(0x10, Config::new(REGISTERS)?);
    Ok(queue)
}

#[test]
fn a_system_call_leaves_from_its_instruction() -> Result<()> {
    let call = [&[0x06, 0x05], &*address(0x100c)].concat();
    let (untraced, _) = raw(&[&one_call(), &call, &[0x04], &address(0x100c), E])?;
    assert_eq!(untraced[3..], [(0x1008, 0), (0, 0x100c), (0x100c, 0x1000)]);
    let (traced, outcome) = raw(&[&one_call(), &call, &address(0xffff_0400)])?;
    assert_eq!(traced[3..], [(0x1008, 0xffff_0400)]);
    assert_eq!((outcome.instructions, outcome.total_errors()), (5, 0));
    Ok(())
}

#[test]
fn decoding_goes_on_at_the_address_after_missing_code() -> Result<()> {
    let (branches, outcome) = raw(&[&START, &address(0x5000), E, E, &address(0x100c), E])?;
    assert_eq!(branches, [(0, 0x5000), (0x100c, 0x1000)]);
    assert_eq!(outcome.errors(TraceError::MissingCode), 1);
    assert_eq!(outcome.total_errors(), 1);
    Ok(())
}

#[test]
fn decoding_goes_on_at_the_sync_after_an_overflow_or_a_bad_packet() -> Result<()> {
    for (packet, error) in [
        (&[0x00, 0x05][..], TraceError::Overflow),
        (&[0x08], TraceError::BadPacket),
        (&[0x00, 0x00, 0x80], TraceError::BadPacket),
    ] {
        let (branches, outcome) = raw(&[&one_call(), packet, E, &one_call()])?;
        assert_eq!(branches, [ONE_CALL; 2].concat());
        assert_eq!((outcome.errors(error), outcome.total_errors()), (1, 1));
        assert!(outcome.skipped_bytes(Skip::AfterError) > 0);
    }
    Ok(())
}

#[test]
fn calls_and_jumps_are_counted_once() -> Result<()> {
    let (code, mut graph, mut counts) = (program(), BlockGraph::default(), BlockCounts::default());
    let lap = [E, E, E, &address(0x1008)].concat();
    Queue::raw(Config::new(REGISTERS)?).stream(&[one_call(), lap.repeat(9)].concat(), |turn| {
        turn.decode(&mut graph, &mut &code, &mut counts);
    });
    let mut found = Vec::new();
    counts.drain(&graph, |counted| match counted {
        Counted::Call { to, count } | Counted::Jump { to, count, .. } => {
            found.push((to.offset, count));
        }
        Counted::Instructions { .. } => {}
    });
    assert_eq!(found, [(0x10, 10), (0, 9)]);
    Ok(())
}

#[test]
fn each_thread_has_its_own_turn() -> Result<()> {
    let thread = |tid: u8| {
        let switch = [0x02, tid, 0x04, 0x81, 0xb0, tid, 0, 0, 0];
        [&switch, &one_call()[START.len()..]].concat()
    };
    let trace = [START[..14].to_vec(), thread(7), thread(8), thread(9)].concat();
    let (mut queue, mut turns) = (Queue::raw(Config::new(REGISTERS)?), Vec::new());
    let (branches, outcome) = branches(|serve| {
        queue.stream(&trace, |turn| {
            turns.extend(turn.thread().zip(turn.timestamp()));
            if turn.thread() != Some(8) {
                serve(turn);
            }
        })
    });
    assert_eq!(turns, [(7, 7), (8, 8), (9, 9)]);
    assert_eq!(branches, [ONE_CALL; 2].concat());
    assert_eq!(
        outcome.skipped_bytes(Skip::BeforeSwitchIn),
        thread(8).len() as u64
    );
    Ok(())
}

#[test]
fn a_barrier_ends_the_trace_and_a_sync_packet_does_not() -> Result<()> {
    for (syncs, expected) in [(1, 4), (4, 3)] {
        let (mut queue, between) = (framed()?, BARRIER[..syncs].concat());
        let trace = [frames(0x10, &one_call()), between, frames(0x10, E)].concat();
        let (branches, outcome) = branches(|serve| queue.stream(&trace, serve));
        assert_eq!((branches.len(), outcome.total_errors()), (expected, 0));
    }
    Ok(())
}

#[test]
fn an_unknown_source_is_counted_and_skipped() -> Result<()> {
    let (mut queue, other) = (framed()?, frames(0x12, &one_call()));
    let trace = [&*other, &frames(0x10, &one_call())].concat();
    let (branches, outcome) = branches(|serve| queue.stream(&trace, serve));
    assert_eq!(branches, ONE_CALL);
    assert_eq!(
        outcome.skipped_bytes(Skip::UnknownSource),
        other.len() as u64 / 16 * 14
    );
    Ok(())
}

#[test]
fn a_snapshot_leaves_out_what_the_last_one_held() -> Result<()> {
    let (mut queue, call) = (framed()?, frames(0x10, &one_call()));
    let (trace, size) = (call.repeat(9), 2 * call.len() + 21);
    // The first has wrapped, the second has one new call, the third none, and the last a gap.
    for (written, calls) in [(4, 2), (5, 1), (5, 0), (9, 2)] {
        let head = written * call.len();
        let copy = &trace[head - size..head];
        let (branches, outcome) = branches(|serve| queue.snapshot(copy, head as u64, serve));
        assert_eq!(branches, ONE_CALL.repeat(calls));
        let skipped = [Skip::Overlap, Skip::BeforeSync].map(|cause| outcome.skipped_bytes(cause));
        assert_eq!(outcome.decoded_bytes + skipped[0] + skipped[1], size as u64);
    }
    Ok(())
}

#[test]
fn other_trace_units_are_refused_by_name() {
    let etm3 = Config::new(Registers {
        idr1: 0x410c_f250,
        ..REGISTERS
    });
    assert!(etm3.is_err_and(|error| error.to_string().contains("ETMv3")));
    assert_eq!(
        Config::new(Registers::default()),
        Err(Unsupported::Architecture)
    );
}
