//! The tracing unit of one CPU: which packets each event produces, and when.

use std::collections::VecDeque;

use super::packets::{Compression, IpPacket, LONG_TNT_BITS, Packet, SHORT_TNT_BITS};
use super::{BUS_RATIO, MTC_PERIOD, Options, Position, Psb, TSC_PER_CTC, Trace};
use crate::generator::{Block, Exit, Log};

/// Later than the 56 bits of a TSC packet can hold, so that decoders must restore the top byte.
const FIRST_TSC: u64 = 0x0100_1234_0000_0000;
/// perf adds cycles to a time as floating-point numbers, which are exact only below 2^53.
const FIRST_TSC_WITH_CYC: u64 = FIRST_TSC % (1 << 53);
/// perf estimates time at two cycles an instruction, and its estimate must not run ahead.
const CYCLES_PER_INSTRUCTION: u64 = 3;
const KERNEL_CYCLES: u64 = 1000;
const TSC_PER_MTC: u64 = TSC_PER_CTC << MTC_PERIOD;
const RETURN_STACK_DEPTH: usize = 64;
const MOST_BLOCKS_LOST: usize = 200;
const NO_TNT: u64 = 1;

/// How far a log has been run.
pub struct Thread<'a> {
    log: &'a Log,
    step: usize,
    /// The next instruction within the block at `step`.
    within: usize,
    executed: u64,
}

impl<'a> Thread<'a> {
    /// A thread at the start of `log`.
    pub fn new(log: &'a Log) -> Self {
        Self {
            log,
            step: 0,
            within: 0,
            executed: 0,
        }
    }

    /// Whether the whole log has been run.
    pub fn finished(&self) -> bool {
        self.log.step(self.step).is_none()
    }

    /// The instructions that have been run or lost.
    pub fn executed(&self) -> u64 {
        self.executed
    }

    /// The address of the next instruction.
    pub fn ip(&self) -> u64 {
        let step = self.log.step(self.step);
        step.map_or(self.log.next, |(block, _)| block.addresses[self.within])
    }
}

/// When [`Cpu::run`] takes the CPU away from a thread that has not finished.
#[derive(Clone, Copy)]
pub enum Until {
    /// Never.
    End,
    /// After this many instructions.
    Instructions(u64),
    /// Once the trace is this long.
    Offset(usize),
}

/// A CPU that traces user space. Between calls it is in the kernel.
pub struct Cpu {
    options: Options,
    random: fastrand::Rng,
    trace: Trace,
    tsc: u64,
    /// The time up to which CYC packets have accounted.
    cyc_tsc: u64,
    /// PacketEn: the CPU is in user space.
    in_user: bool,
    mode_due: bool,
    bitness: u32,
    /// `None` makes the next address a full one.
    last_ip: Option<u64>,
    tnt: u64,
    deferred: Vec<u64>,
    returns: VecDeque<u64>,
    /// The offset, and the instruction counts, at which each of these is due.
    next_psb: usize,
    next_interrupt: u64,
    next_overflow: u64,
}

impl Cpu {
    /// A CPU that has traced nothing.
    pub fn new(options: &Options) -> Self {
        let tsc = if options.cyc {
            FIRST_TSC_WITH_CYC
        } else {
            FIRST_TSC
        };
        let mut cpu = Self {
            options: Options {
                mtc: options.mtc && options.tsc,
                cyc: options.cyc && options.tsc,
                ..options.clone()
            },
            random: fastrand::Rng::with_seed(options.seed),
            trace: Trace::default(),
            tsc,
            cyc_tsc: tsc,
            in_user: false,
            mode_due: true,
            bitness: 64,
            last_ip: None,
            tnt: NO_TNT,
            deferred: Vec::new(),
            returns: VecDeque::new(),
            next_psb: 0,
            next_interrupt: 0,
            next_overflow: 0,
        };
        cpu.next_interrupt = cpu.schedule(options.interrupt_period);
        cpu.next_overflow = cpu.schedule(options.overflow_period);
        cpu
    }

    /// The end of the trace so far.
    pub fn position(&self) -> Position {
        Position {
            offset: self.trace.bytes.len(),
            branches: self.trace.branches.len(),
            instructions: self.trace.instructions,
            overflows: self.trace.lost.len(),
            tsc: self.tsc,
        }
    }

    /// The trace so far.
    pub fn trace(&self) -> &Trace {
        &self.trace
    }

    /// The whole trace.
    pub fn finish(self) -> Trace {
        self.trace
    }

    /// Switches tracing on at time `tsc`, as a per-task event does when its thread comes back.
    /// The hardware states the time, but sends no PSB before one is due.
    pub fn switch_on(&mut self, tsc: u64) {
        (self.tsc, self.cyc_tsc) = (tsc, tsc);
        (self.last_ip, self.mode_due) = (None, true);
        self.returns.clear();
        if !self.trace.bytes.is_empty() {
            if self.options.cyc {
                self.put(Packet::Cyc(0));
            }
            self.timestamp();
        }
    }

    /// Lets time pass in the kernel.
    pub fn wait(&mut self) {
        self.elapse(KERNEL_CYCLES);
    }

    /// Stays in the kernel until `tsc`, with tracing switched on.
    pub fn wait_until(&mut self, tsc: u64) {
        self.elapse(tsc.saturating_sub(self.tsc));
    }

    /// Appends PAD packets until the trace is `offset` bytes long.
    pub fn pad_to(&mut self, offset: usize) {
        while self.trace.bytes.len() < offset {
            self.put(Packet::Pad);
        }
    }

    /// Returns to `thread`, runs it, and interrupts it unless it is in a system call by then.
    pub fn run(&mut self, thread: &mut Thread, until: Until) {
        let began = thread.executed;
        self.mode_due |= std::mem::replace(&mut self.bitness, thread.log.bitness) != self.bitness;
        while let Some((block, next)) = thread.log.step(thread.step) {
            let ip = block.addresses[thread.within];
            if !self.in_user {
                self.enter_user(ip);
            } else if self.psb_due() && self.random.u8(..3) == 0 {
                // The hardware's PSB comes a little after it is due, so also in mid-block.
                self.psb(ip);
            }
            thread.executed += 1;
            thread.within += 1;
            self.trace.instructions += 1;
            self.elapse(CYCLES_PER_INSTRUCTION);
            if thread.within == block.addresses.len() {
                (thread.step, thread.within) = (thread.step + 1, 0);
                let reported = self.leave(block, next);
                if reported && self.trace.instructions >= self.next_overflow {
                    self.overflow(thread);
                }
            }
            if self.trace.instructions >= self.next_interrupt {
                self.next_interrupt = self.schedule(self.options.interrupt_period);
                self.interrupt(thread.ip());
            }
            match until {
                Until::Instructions(count) if thread.executed - began >= count => break,
                Until::Offset(offset) if self.trace.bytes.len() >= offset => break,
                _ => {}
            }
        }
        self.interrupt(thread.ip());
    }

    /// The instruction count at which an event with this mean period is next due.
    fn schedule(&mut self, period: Option<u64>) -> u64 {
        let now = self.trace.instructions;
        period.map_or(u64::MAX, |period| now + 1 + self.random.u64(..=2 * period))
    }

    /// Retires the last instruction of `block`. Returns whether it made a TNT bit or a TIP.
    fn leave(&mut self, block: &Block, next: u64) -> bool {
        let taken = block.taken(next);
        if taken {
            self.trace.branches.push((block.last(), next));
        }
        // A call of the next instruction only reads the instruction pointer, and is not pushed.
        let calls = block.exit == Exit::IndirectCall
            || matches!(block.exit, Exit::Call(target) if target != block.end);
        if calls && self.options.return_compression {
            if self.returns.len() == RETURN_STACK_DEPTH {
                self.returns.pop_front();
            }
            self.returns.push_back(block.end);
        }
        match block.exit {
            Exit::Fall | Exit::Jump(_) | Exit::Call(_) => return false,
            Exit::Syscall => {
                self.flush();
                self.enter_kernel(block.last());
                return false;
            }
            Exit::Conditional(_) => self.tnt_bit(taken),
            Exit::IndirectJump | Exit::IndirectCall
                if self.options.deferred_tips && self.tnt != NO_TNT =>
            {
                self.deferred.push(next);
            }
            Exit::IndirectJump | Exit::IndirectCall => self.ip_packet(IpPacket::Tip, next),
            Exit::Return if self.returns.pop_back() == Some(next) => self.tnt_bit(true),
            Exit::Return => {
                // perf pops its stack on an uncompressed return and libipt does not. They agree
                // as long as no older entry is used again.
                self.returns.clear();
                self.ip_packet(IpPacket::Tip, next);
            }
        }
        true
    }

    fn enter_user(&mut self, ip: u64) {
        if self.psb_due() {
            self.psb(ip);
        }
        self.wait();
        if std::mem::take(&mut self.mode_due) || self.noise(8) {
            self.put(Packet::Mode(self.bitness));
        }
        self.ip_packet(IpPacket::TipPge, ip);
        self.trace.branches.push((0, ip));
        self.in_user = true;
    }

    fn enter_kernel(&mut self, from: u64) {
        self.cyc();
        self.put(Packet::TipPgd);
        self.trace.branches.push((from, 0));
        self.in_user = false;
        if self.noise(8) {
            self.put(Packet::Cbr(BUS_RATIO));
        }
    }

    fn interrupt(&mut self, ip: u64) {
        if self.in_user {
            self.ip_packet(IpPacket::Fup, ip);
            self.enter_kernel(ip);
        }
    }

    /// Loses some blocks. It follows a reported branch, so that all before it can be decoded.
    fn overflow(&mut self, thread: &mut Thread) {
        self.next_overflow = self.schedule(self.options.overflow_period);
        let lost = self.random.usize(1..=MOST_BLOCKS_LOST);
        if thread.log.step(thread.step + lost).is_none() {
            return;
        }
        self.flush();
        let first = thread.executed;
        for (block, _) in (0..lost).filter_map(|index| thread.log.step(thread.step + index)) {
            thread.executed += block.addresses.len() as u64;
        }
        thread.step += lost;
        self.trace.lost.push(first..thread.executed);
        self.tsc += (thread.executed - first) * CYCLES_PER_INSTRUCTION;
        self.cyc();
        self.put(Packet::Overflow);
        self.returns.clear();
        self.last_ip = None;
        self.address(IpPacket::Fup, thread.ip());
        self.trace.branches.push((0, thread.ip()));
    }

    fn psb_due(&self) -> bool {
        self.trace.bytes.len() >= self.next_psb
    }

    fn psb(&mut self, ip: u64) {
        self.flush();
        if !self.trace.bytes.is_empty() {
            self.cyc();
        }
        self.cyc_tsc = self.tsc;
        let at = self.position();
        self.next_psb = at.offset + self.options.psb_period;
        self.put(Packet::Psb);
        self.returns.clear();
        self.last_ip = self.options.compress_after_psb.then_some(0);
        let tsc_offset = self.timestamp();
        self.trace.psbs.push(Psb { at, tsc_offset });
        if self.options.noise {
            self.put(Packet::Pip { cr3: 0x1_2345_6000 });
            self.put(Packet::ModeTsx);
        }
        if self.in_user {
            self.put(Packet::Mode(self.bitness));
            self.address(IpPacket::Fup, ip);
        }
        self.mode_due = !self.in_user;
        self.put(Packet::PsbEnd);
    }

    /// States the time and the clock ratio, and returns the offset of the TSC payload.
    fn timestamp(&mut self) -> Option<usize> {
        let payload = self.options.tsc.then_some(self.trace.bytes.len() + 1);
        if self.options.tsc {
            self.put(Packet::Tsc(self.tsc));
        }
        if self.options.mtc {
            let (ctc, fast_counter) = (self.tsc / TSC_PER_CTC, self.tsc % TSC_PER_CTC);
            self.put(Packet::Tma {
                ctc: ctc as u16,
                fast_counter: fast_counter as u16,
            });
        }
        self.put(Packet::Cbr(BUS_RATIO));
        payload
    }

    fn elapse(&mut self, cycles: u64) {
        let end = self.tsc + cycles;
        if self.options.mtc {
            for tick in self.tsc / TSC_PER_MTC + 1..=end / TSC_PER_MTC {
                self.tsc = tick * TSC_PER_MTC;
                self.cyc();
                self.put(Packet::Mtc(tick as u8));
            }
        }
        self.tsc = end;
    }

    fn cyc(&mut self) {
        if self.options.cyc && self.tsc > self.cyc_tsc {
            self.put(Packet::Cyc(self.tsc - self.cyc_tsc));
            self.cyc_tsc = self.tsc;
        }
    }

    fn tnt_bit(&mut self, taken: bool) {
        self.tnt = self.tnt << 1 | u64::from(taken);
        let capacity = if self.options.long_tnt {
            LONG_TNT_BITS
        } else {
            SHORT_TNT_BITS
        };
        if self.tnt.ilog2() == capacity {
            self.flush();
        }
    }

    /// Sends the TNT packet in progress, and the TIPs that waited for it.
    fn flush(&mut self) {
        if self.tnt != NO_TNT {
            self.cyc();
            self.put(Packet::Tnt(self.tnt));
            self.tnt = NO_TNT;
        }
        for target in std::mem::take(&mut self.deferred) {
            self.address(IpPacket::Tip, target);
        }
    }

    fn ip_packet(&mut self, kind: IpPacket, ip: u64) {
        self.flush();
        self.cyc();
        self.address(kind, ip);
    }

    fn address(&mut self, kind: IpPacket, ip: u64) {
        let wider = if self.noise(4) {
            self.random.usize(..5)
        } else {
            0
        };
        let form = Compression::fitting(ip, self.last_ip).nth(wider);
        self.put(Packet::Ip(kind, form.unwrap_or(Compression::Full), ip));
        self.last_ip = Some(ip);
    }

    /// With the noise option, true once in `period` times.
    fn noise(&mut self, period: u8) -> bool {
        self.options.noise && self.random.u8(..period) == 0
    }

    fn put(&mut self, packet: Packet) {
        self.trace.packets.push(self.trace.bytes.len());
        packet.write(&mut self.trace.bytes);
        if !matches!(packet, Packet::Psb) && self.noise(8) {
            self.put(Packet::Pad);
        }
    }
}
