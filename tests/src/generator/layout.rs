//! The ways in which `perf record` lays Intel PT out in a file, each with what it should decode to.

use super::perf_data::{CPUS, Origin, Scope, Writer};
use super::pt::{Cpu, Options, Position, Thread, Until};
use super::{Branch, Calls, Log};

/// The process of the first log in every file. A second log has the next number.
pub const PID: u32 = 4242;

/// A perf.data file and its meaning.
#[derive(Default)]
pub struct Capture {
    /// The contents of the file.
    pub file: Vec<u8>,
    /// The branches that it decodes to, oldest first.
    pub branches: Vec<Branch>,
    /// The number of instructions that it decodes to.
    pub instructions: u64,
    /// Which they are, by their numbers in their CPU's trace.
    pub traced: Vec<std::ops::Range<u64>>,
    /// The number of overflows in the part that can be decoded.
    pub overflows: usize,
    /// The trace in each AUX sample.
    pub samples: Vec<Vec<u8>>,
}

impl Capture {
    /// Writes the file to a temporary path.
    pub fn save(&self) -> std::io::Result<tempfile::TempPath> {
        let path = tempfile::NamedTempFile::new()?.into_temp_path();
        std::fs::write(&path, &self.file)?;
        Ok(path)
    }

    /// Expects what `cpu` has traced since `from`.
    pub(super) fn expect(&mut self, cpu: &Cpu, from: Position) {
        let trace = cpu.trace();
        self.branches.extend(&trace.branches[from.branches..]);
        self.traced.push(from.instructions..trace.instructions);
        self.instructions += trace.instructions - from.instructions;
        self.overflows += trace.lost.len() - from.overflows;
    }
}

/// How far apart AUX samples are.
#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Spacing {
    /// Each sample repeats the end of the one before.
    Overlapping,
    /// Each sample begins where the one before ended, unless a burst of packets leaves a small gap.
    Adjacent,
    /// Trace between samples is lost.
    Gaps,
    /// Any of those, at random.
    Mixed,
}

/// The size and the spacing of AUX samples.
#[derive(Clone, Copy, Debug)]
pub struct Sampling {
    /// The bytes of trace in a sample: a multiple of 8, from 256 to 60 KiB.
    pub size: usize,
    /// How far apart they are.
    pub spacing: Spacing,
}

impl Sampling {
    /// Consecutive seeds go through every spacing, at sizes around perf's default.
    pub fn seeded(seed: u64) -> Self {
        let spacings = <Spacing as clap::ValueEnum>::value_variants();
        Self {
            size: [4096, 2048, 8192][seed as usize % 3],
            spacing: spacings[seed as usize % spacings.len()],
        }
    }
}

/// Takes the AUX samples of one CPU, and works out which parts of them decode.
struct Sampler {
    cpu: Cpu,
    sampling: Sampling,
    random: fastrand::Rng,
    /// The end of the last sample that could be decoded.
    decoded: Position,
}

impl Sampler {
    fn new(options: &Options, sampling: Sampling) -> Self {
        let random = fastrand::Rng::with_seed(!options.seed);
        Self {
            cpu: Cpu::new(options),
            sampling,
            random,
            decoded: Position::default(),
        }
    }

    /// Runs `thread` up to the interrupt that takes the next sample.
    fn run(&mut self, thread: &mut Thread) {
        /// Room for the packets that an interrupt flushes.
        const MARGIN: usize = 64;
        let (size, offset) = (self.sampling.size, self.cpu.position().offset);
        let spacing = match self.sampling.spacing {
            // The ring is not yet full, so the first sample begins with zeros.
            _ if offset == 0 => Spacing::Overlapping,
            Spacing::Mixed => {
                [Spacing::Overlapping, Spacing::Adjacent, Spacing::Gaps][self.random.usize(..3)]
            }
            spacing => spacing,
        };
        let distance = match spacing {
            Spacing::Adjacent => size - MARGIN,
            Spacing::Gaps => size + self.random.usize(1..2 * size),
            _ => self.random.usize(1..size - MARGIN),
        };
        self.cpu.run(thread, Until::Offset(offset + distance));
        if matches!(spacing, Spacing::Adjacent) {
            self.cpu.pad_to(offset + size);
        }
    }

    /// Takes a sample of a thread whose own trace begins at offset `switched_in`.
    fn sample(&mut self, switched_in: usize, capture: &mut Capture) -> Vec<u8> {
        let (trace, size) = (self.cpu.trace(), self.sampling.size);
        let start = trace.bytes.len().saturating_sub(size);
        let mut window = vec![0; size.saturating_sub(trace.bytes.len())];
        window.extend(&trace.bytes[start..]);
        let usable = trace
            .psbs
            .partition_point(|psb| psb.at.offset < start.max(switched_in));
        if let Some(psb) = trace.psbs.get(usable) {
            // A PSB that the last sample also held joins the two.
            let from = if psb.at.offset < self.decoded.offset {
                self.decoded
            } else {
                psb.at
            };
            capture.expect(&self.cpu, from);
            self.decoded = self.cpu.position();
        }
        capture.samples.push(window.clone());
        window
    }
}

/// The traced process on CPU 0, at the time that `cpu` has reached.
fn now(cpu: &Cpu) -> Origin {
    Origin {
        pid: PID,
        cpu: 0,
        tsc: cpu.position().tsc,
    }
}

/// Begins the file of one thread, which `cpu` is about to run.
fn thread_file(log: &Log, options: &Options, sample_size: Option<usize>, cpu: &mut Cpu) -> Writer {
    let mut writer = Writer::new(Scope::Thread(PID), options, sample_size);
    start_thread(&mut writer, log, cpu);
    writer
}

fn start_thread(writer: &mut Writer, log: &Log, cpu: &mut Cpu) {
    writer.exec(now(cpu), log);
    writer.itrace_start(now(cpu));
    cpu.switch_on(now(cpu).tsc + SWITCH_CYCLES);
}

/// The time from a sideband record to the trace that follows it.
const SWITCH_CYCLES: u64 = 1000;

/// `perf record --per-thread -e intel_pt//u`: the whole trace, in several AUXTRACE records.
/// They end between any two packets, since the kernel stops the hardware before it publishes trace.
pub fn per_thread(log: &Log, options: &Options) -> Capture {
    whole_thread(log, options, false)
}

/// [`per_thread`] with records that end inside packets. perf on a 64-bit
/// machine reports each such packet as bad.
pub fn per_thread_split_packets(log: &Log, options: &Options) -> Capture {
    whole_thread(log, options, true)
}

fn whole_thread(log: &Log, options: &Options, split_packets: bool) -> Capture {
    let (mut cpu, mut capture) = (Cpu::new(options), Capture::default());
    let mut writer = thread_file(log, options, None, &mut cpu);
    cpu.run(&mut Thread::new(log), Until::End);
    capture.expect(&cpu, Position::default());

    let (trace, at) = (cpu.trace(), now(&cpu));
    let mut random = fastrand::Rng::with_seed(!options.seed);
    let mut start = 0;
    while start < trace.bytes.len() {
        let wanted = start + 8 * random.usize(1..=trace.bytes.len() / 32 + 1);
        // Padding would break a packet in two, so a cut within one leaves a multiple of 8 bytes.
        let boundary = trace
            .packets
            .get(trace.packets.partition_point(|at| *at <= wanted));
        let end = boundary.map_or(
            trace.bytes.len(),
            |at| if split_packets { wanted } else { *at },
        );
        writer.aux(at, start, end - start);
        writer.auxtrace(at, start, &trace.bytes[start..end]);
        writer.finished_round();
        start = end;
    }
    writer.exit(Origin {
        tsc: at.tsc + SWITCH_CYCLES,
        ..at
    });
    Capture {
        file: writer.finish(),
        ..capture
    }
}

/// `perf record --per-thread --aux-sample`: each sample decodes from its first PSB, or goes on from
/// the sample before if they share one.
pub fn thread_samples(log: &Log, options: &Options, sampling: Sampling) -> Capture {
    sampled_thread(log, options, sampling, false)
}

/// [`thread_samples`] with `-g`. Every return in `log` must match its call.
pub fn thread_samples_with_stacks(log: &Log, options: &Options, sampling: Sampling) -> Capture {
    sampled_thread(log, options, sampling, true)
}

/// `perf record --per-thread --snapshot`: the same windows as [`thread_samples`], in AUXTRACE records.
pub fn thread_snapshots(log: &Log, options: &Options, sampling: Sampling) -> Capture {
    let (mut sampler, mut capture) = (Sampler::new(options, sampling), Capture::default());
    let mut writer = Writer::new(Scope::Thread(PID), options, None);
    writer.set_snapshot_mode();
    start_thread(&mut writer, log, &mut sampler.cpu);
    let mut thread = Thread::new(log);
    while !thread.finished() {
        sampler.run(&mut thread);
        let window = sampler.sample(0, &mut capture);
        let start = sampler.cpu.position().offset.saturating_sub(sampling.size);
        writer.auxtrace(now(&sampler.cpu), start, &window);
        writer.finished_round();
    }
    Capture {
        file: writer.finish(),
        samples: Vec::new(),
        ..capture
    }
}

fn sampled_thread(log: &Log, options: &Options, sampling: Sampling, stacks: bool) -> Capture {
    let (mut sampler, mut capture) = (Sampler::new(options, sampling), Capture::default());
    let mut writer = thread_file(log, options, Some(sampling.size), &mut sampler.cpu);
    let (mut thread, mut calls) = (Thread::new(log), Calls::new(log));
    if stacks {
        writer.set_callchains();
    }
    while !thread.finished() {
        sampler.run(&mut thread);
        let window = sampler.sample(0, &mut capture);
        let callers =
            stacks.then(|| Vec::from_iter(calls.at(thread.executed()).iter().rev().copied()));
        writer.sample(now(&sampler.cpu), thread.ip(), callers.as_deref(), &window);
        if sampler.random.u8(..4) == 0 {
            writer.finished_round();
        }
    }
    writer.exit(Origin {
        tsc: now(&sampler.cpu).tsc + SWITCH_CYCLES,
        ..now(&sampler.cpu)
    });
    Capture {
        file: writer.finish(),
        ..capture
    }
}

/// `perf record -a --aux-sample`: two processes take turns on one CPU, so samples begin in the
/// other's trace. Each is expected from the first PSB after its thread's last switch-in. perf does
/// not follow that rule. Timestamps are always on.
pub fn shared_cpu_samples(logs: [&Log; 2], options: &Options, sampling: Sampling) -> Capture {
    let options = &Options {
        tsc: true,
        ..options.clone()
    };
    let (mut sampler, mut capture) = (Sampler::new(options, sampling), Capture::default());
    let mut writer = Writer::new(Scope::Cpus, options, Some(sampling.size));
    let mut threads = logs.map(Thread::new);
    let mut at = now(&sampler.cpu);
    for (pid, log) in (PID..).zip(logs) {
        writer.exec(Origin { pid, ..at }, log);
    }
    // The CPU is idle when tracing begins.
    at.pid = 0;
    writer.itrace_start(at);
    for turn in (0..2).cycle() {
        let (thread, pid) = (&mut threads[turn], PID + turn as u32);
        if thread.finished() {
            break;
        }
        sampler.cpu.wait();
        writer.switch_cpu_wide(
            Origin {
                tsc: now(&sampler.cpu).tsc,
                ..at
            },
            pid,
        );
        let switched_in = sampler.cpu.position().offset;
        sampler.cpu.wait();
        for _ in 0..sampler.random.u8(..4) {
            if thread.finished() {
                break;
            }
            sampler.run(thread);
            let window = sampler.sample(switched_in, &mut capture);
            writer.sample(
                Origin {
                    pid,
                    ..now(&sampler.cpu)
                },
                thread.ip(),
                None,
                &window,
            );
        }
        sampler
            .cpu
            .run(thread, Until::Instructions(sampler.random.u64(1..5000)));
        writer.finished_round();
        at.pid = pid;
    }
    Capture {
        file: writer.finish(),
        ..capture
    }
}

/// `perf record -e intel_pt//u COMMAND`: the whole trace of a thread that sleeps and migrates, in
/// one queue for each CPU. Timestamps are always on.
pub fn per_cpu(log: &Log, options: &Options) -> Capture {
    /// A CPU with its two rings, which perf reads once a round.
    struct Queue {
        cpu: Cpu,
        /// The turns that the thread had here since the last round: switch-in, and the trace's extent.
        turns: Vec<(u64, Position, Position)>,
    }

    let options = &Options {
        tsc: true,
        ..options.clone()
    };
    let mut writer = Writer::new(Scope::ThreadOnCpus(PID), options, None);
    let queue = |cpu| {
        let seed = options.seed.wrapping_add(u64::from(cpu));
        Queue {
            cpu: Cpu::new(&Options {
                seed,
                ..options.clone()
            }),
            turns: Vec::new(),
        }
    };
    let mut queues: Vec<_> = (0..CPUS).map(queue).collect();
    let (mut thread, mut capture) = (Thread::new(log), Capture::default());
    let mut random = fastrand::Rng::with_seed(!options.seed);
    let longest_turn = log.instructions() / 20 + 1;
    let mut tsc = now(&queues[0].cpu).tsc;
    writer.exec(now(&queues[0].cpu), log);
    while !thread.finished() {
        for _ in 0..random.u8(1..8) {
            if thread.finished() {
                break;
            }
            let queue = &mut queues[random.usize(..CPUS as usize)];
            let switch_in = tsc + random.u64(2 * SWITCH_CYCLES..2_000_000);
            let from = queue.cpu.position();
            queue.cpu.switch_on(switch_in + SWITCH_CYCLES);
            let longest = if random.u8(..4) == 0 {
                20
            } else {
                longest_turn
            };
            queue
                .cpu
                .run(&mut thread, Until::Instructions(random.u64(1..=longest)));
            capture.expect(&queue.cpu, from);
            queue.turns.push((switch_in, from, queue.cpu.position()));
            tsc = queue.cpu.position().tsc + SWITCH_CYCLES;
        }
        for (cpu, queue) in (0..).zip(&mut queues) {
            let at = |tsc| Origin { pid: PID, cpu, tsc };
            for (switch_in, from, to) in &queue.turns {
                if from.offset == 0 {
                    writer.itrace_start(at(*switch_in));
                }
                writer.switch(at(*switch_in), false);
                writer.switch(at(to.tsc + SWITCH_CYCLES / 2), true);
                writer.aux(
                    at(to.tsc + SWITCH_CYCLES),
                    from.offset,
                    to.offset - from.offset,
                );
            }
            if let Some((_, from, _)) = queue.turns.first() {
                writer.auxtrace(
                    at(tsc),
                    from.offset,
                    &queue.cpu.trace().bytes[from.offset..],
                );
            }
            queue.turns.clear();
        }
        writer.finished_round();
    }
    writer.exit(Origin {
        pid: PID,
        cpu: 0,
        tsc: tsc + SWITCH_CYCLES,
    });
    Capture {
        file: writer.finish(),
        ..capture
    }
}
