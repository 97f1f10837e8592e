//! Encodes a [`Log`] as the Intel PT packets of user-only tracing.
//!
//! The reference is the "Intel Processor Trace" chapter of the Intel SDM, volume 3.

mod cpu;
mod packets;

use std::ops::Range;

pub use cpu::{Cpu, Thread, Until};

use super::{Branch, Log};

/// TSC ticks per tick of the crystal clock that MTC packets count.
pub const TSC_PER_CTC: u64 = 100;
/// An MTC packet is due every 2^`MTC_PERIOD` crystal ticks.
pub const MTC_PERIOD: u64 = 3;
/// The core runs at the TSC's rate, which is this multiple of the bus clock.
pub const BUS_RATIO: u8 = 20;

/// How the tracing hardware is set up and how it behaves.
#[derive(Clone, Debug)]
pub struct Options {
    /// Seeds every random choice.
    pub seed: u64,
    /// Bytes from one PSB until the next is due.
    pub psb_period: usize,
    /// A TSC packet in each PSB+ and whenever tracing is switched on.
    pub tsc: bool,
    /// MTC and TMA packets. Needs `tsc`.
    pub mtc: bool,
    /// CYC packets. Needs `tsc`.
    pub cyc: bool,
    /// PAD, PIP, CBR and MODE packets that change nothing, and wider addresses than are needed.
    pub noise: bool,
    /// A return to the address after its call is one TNT bit.
    pub return_compression: bool,
    /// TNT packets hold up to 47 bits instead of 6.
    pub long_tnt: bool,
    /// The TIP of an indirect branch waits until the TNT packet in progress is full.
    pub deferred_tips: bool,
    /// The first address after a PSB is compressed against 0. perf 6.1 misreads that.
    pub compress_after_psb: bool,
    /// The mean number of instructions between interrupts.
    pub interrupt_period: Option<u64>,
    /// The mean number of instructions between overflows, each of which loses some blocks.
    pub overflow_period: Option<u64>,
}

impl Default for Options {
    /// Timestamps, return compression and a PSB every 2 KiB, with no interrupts or overflows.
    fn default() -> Self {
        Self {
            seed: 0,
            psb_period: 2048,
            tsc: true,
            mtc: false,
            cyc: false,
            noise: false,
            return_compression: true,
            long_tnt: false,
            deferred_tips: false,
            compress_after_psb: false,
            interrupt_period: None,
            overflow_period: None,
        }
    }
}

impl Options {
    /// A random choice among the options that lose nothing and that perf reads.
    pub fn seeded(seed: u64) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let tsc = random.u8(..4) > 0;
        Self {
            seed,
            psb_period: 256 << random.u8(..6),
            tsc,
            mtc: tsc && random.bool(),
            cyc: tsc && random.bool(),
            noise: random.bool(),
            return_compression: random.u8(..4) > 0,
            long_tnt: random.bool(),
            deferred_tips: random.bool(),
            interrupt_period: random
                .choice([None, Some(50), Some(1000), Some(20_000)])
                .flatten(),
            ..Self::default()
        }
    }
}

/// A point in a [`Trace`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Position {
    /// The number of bytes before it.
    pub offset: usize,
    /// The number of [`Trace::branches`] before it.
    pub branches: usize,
    /// The number of traced instructions before it.
    pub instructions: u64,
    /// The number of overflows before it.
    pub overflows: usize,
    /// The time.
    pub tsc: u64,
}

/// A point at which a decoder can start.
#[derive(Clone, Copy, Debug)]
pub struct Psb {
    /// Where the PSB packet begins.
    pub at: Position,
    /// The offset of the 7 little-endian payload bytes of the TSC packet in its PSB+.
    pub tsc_offset: Option<usize>,
}

/// The output of one CPU, and what it should decode to.
#[derive(Clone, Debug, Default)]
pub struct Trace {
    /// The packets.
    pub bytes: Vec<u8>,
    /// The offset of every packet.
    pub packets: Vec<usize>,
    /// Every PSB.
    pub psbs: Vec<Psb>,
    /// The taken branches. An interrupt is a stop at the instruction that it delayed, then a start there.
    pub branches: Vec<Branch>,
    /// The number of instructions traced.
    pub instructions: u64,
    /// The instructions of the log, by number, that each overflow lost.
    pub lost: Vec<Range<u64>>,
}

/// The whole of `log` on one CPU. The trace begins with a PSB and ends with tracing stopped, so
/// copies of it can follow one another.
pub fn encode(log: &Log, options: &Options) -> Trace {
    let mut cpu = Cpu::new(options);
    cpu.run(&mut Thread::new(log), Until::End);
    cpu.finish()
}
