//! Cuts a whole trace wherever the running task may have changed, without looking at code.

use super::clock::{Clock, Timing};
use super::framer::{Consumer, Framer};
use super::packet::{Ip, Packet};
use crate::trace::TraceError;

/// Whether `address` is in the kernel's half of the address space.
#[inline]
pub fn is_kernel(address: u64) -> bool {
    (address as i64) < 0
}

/// Trace that reaches to the start of the next run. In user space it is one stay between two
/// entries to the kernel, and so of one task. In the kernel it ends at a timestamp.
///
/// Times are those of the TSC, for [`super::widen_tsc`] to complete.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Run {
    /// The offset of its first packet.
    pub start: usize,
    /// An address that it ran, unless it has no branches.
    pub address: Option<u64>,
    /// Some moment of it was no earlier than this.
    pub earliest: Option<u64>,
    /// That moment was no later than this. `None` if the piece ended first.
    pub latest: Option<u64>,
}

/// Finds the runs in consecutive pieces of a trace. After a gap, start a new one.
pub struct Runs {
    framer: Framer,
    scan: Scan,
}

impl Runs {
    /// Starts before the first PSB.
    pub fn new(timing: Timing) -> Self {
        Self {
            framer: Framer::default(),
            scan: Scan {
                clock: Clock::new(timing),
                ..Scan::default()
            },
        }
    }

    /// Lists the runs of the next piece. The first starts at 0, and is the rest of the last one.
    pub fn scan(&mut self, piece: &[u8]) -> Vec<Run> {
        let scan = &mut self.scan;
        scan.psb = scan.psb.map(|_| 0);
        scan.unbounded = usize::from(scan.last.latest.is_some());
        scan.runs.push(Run {
            start: 0,
            address: scan.address,
            ..scan.last
        });
        self.framer.feed(piece, scan);
        scan.last = scan.runs.last().copied().unwrap_or_default();
        std::mem::take(&mut scan.runs)
    }
}

#[derive(Default)]
struct Scan {
    clock: Clock,
    runs: Vec<Run>,
    /// The index of the first run that has no `latest`.
    unbounded: usize,
    /// The run that the last piece ended in.
    last: Run,
    last_ip: u64,
    /// The last address, while tracing is on.
    address: Option<u64>,
    /// Whether the last packet was a CYC that gave the time.
    is_timed: bool,
    /// Whether the last packet entered or left the kernel. It belongs to the run that it ended.
    has_crossed: bool,
    /// The offset of the PSB whose status packets these are.
    psb: Option<usize>,
}

impl Scan {
    /// Starts a run at the time that the clock has. `is_timed` says that this is its very time.
    fn begin(&mut self, start: usize, is_timed: bool) {
        let start = start.max(self.runs.last().map_or(0, |run| run.start));
        self.runs.push(Run {
            start,
            address: self.address,
            earliest: self.clock.now(),
            latest: None,
        });
        if is_timed && !self.address.is_some_and(is_kernel) {
            self.bound();
        }
    }

    /// Notes that all runs so far began no later than now.
    fn bound(&mut self) {
        for run in &mut self.runs[self.unbounded..] {
            run.latest = self.clock.now();
        }
        self.unbounded = self.runs.len();
    }

    fn timestamp(&mut self, offset: usize, packet: Packet) {
        /// Keeps the list of runs from outgrowing the trace.
        const LEAST_BYTES: usize = 32;
        match (self.address, self.runs.last_mut()) {
            (Some(address), Some(run))
                if is_kernel(address)
                    && offset < run.start + LEAST_BYTES
                    && !matches!(packet, Packet::Tsc(_)) => {}
            (Some(address), _) if is_kernel(address) => {
                self.bound();
                self.begin(self.psb.unwrap_or(offset), false);
            }
            (Some(_), Some(run)) if run.latest.is_none() => {
                run.earliest = self.clock.now();
                self.bound();
            }
            _ => self.bound(),
        }
    }

    /// Takes a packet which says that the program is at `ip`.
    fn at(&mut self, ip: Ip, offset: usize, is_timed: bool) {
        self.last_ip = ip.expand(self.last_ip);
        let was_kernel = self.address.replace(self.last_ip).map(is_kernel);
        match was_kernel {
            None => self.begin(offset, is_timed),
            Some(was_kernel) => self.has_crossed = was_kernel != is_kernel(self.last_ip),
        }
    }
}

impl Consumer for Scan {
    #[inline]
    fn skim(&mut self, bytes: &[u8], at: &mut usize) -> Result<(), TraceError> {
        if !self.has_crossed && !self.clock.follows_cyc() {
            let is_short_tnt = |&&header: &&u8| header & 1 == 0 && header > 2;
            *at += bytes[*at..].iter().take_while(is_short_tnt).count();
        }
        Ok(())
    }

    #[inline]
    fn packet(&mut self, packet: Packet, offset: usize) -> Result<(), TraceError> {
        use Packet::*;
        if std::mem::take(&mut self.has_crossed) {
            self.begin(offset, false);
        }
        let is_timed = self.is_timed;
        let is_timestamp = self.clock.take(packet);
        if is_timestamp {
            self.timestamp(offset, packet);
        }
        if packet != Pad {
            self.is_timed = is_timestamp && matches!(packet, Cyc(_));
        }
        match packet {
            Psb => (self.psb, self.last_ip) = (Some(offset), 0),
            PsbEnd => self.psb = None,
            Fup(Some(ip)) if self.psb.is_some() => {
                self.at(ip, self.psb.unwrap_or(offset), true);
            }
            TipPge(Some(ip)) => {
                self.address = None;
                self.at(ip, offset, is_timed);
            }
            Tip(Some(ip)) | Fup(Some(ip)) => self.at(ip, offset, is_timed),
            TipPgd(ip) => {
                self.last_ip = ip.map_or(self.last_ip, |ip| ip.expand(self.last_ip));
                self.address = None;
            }
            Ovf | TraceStop => (self.address, self.psb) = (None, None),
            _ => {}
        }
        Ok(())
    }

    fn fail(&mut self, _: TraceError) {
        (self.address, self.psb) = (None, None);
    }
}
