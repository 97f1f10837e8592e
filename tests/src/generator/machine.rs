//! `perf record -a -e intel_pt//`: the whole trace of two CPUs, and all that happens on them.

use super::layout::{Capture, PID};
use super::perf_data::{CPUS, Origin, Scope, Writer};
use super::pt::{Cpu, Options, Thread, Until};
use super::{Branch, Log, Mapping};

/// More instructions than an overflow loses.
const MOST_LOST: u64 = 30_000;

/// A process's time on a CPU.
pub struct Turn {
    /// The CPU.
    pub cpu: usize,
    /// The TSC at the switch.
    pub tsc: u64,
    /// The process.
    pub pid: u32,
    /// Which of its programs it ran.
    pub program: usize,
    /// Its branches.
    pub branches: Vec<Branch>,
}

/// A recording of a machine.
pub struct Machine {
    /// The file. Its branches are in the order of the turns.
    pub capture: Capture,
    /// The turns. Those of one process, and those on one CPU, are oldest first.
    pub turns: Vec<Turn>,
    /// The trace of each CPU.
    pub traces: Vec<Vec<u8>>,
}

struct Process<'a> {
    pid: u32,
    programs: [&'a Log; 2],
    program: usize,
    thread: Thread<'a>,
    /// The mappings still to be made, each with the number of the first instruction in it.
    unmapped: Vec<(u64, &'a Mapping)>,
    /// When it last left a CPU.
    tsc: u64,
}

impl<'a> Process<'a> {
    fn new(pid: u32, programs: [&'a Log; 2], program: usize, tsc: u64) -> Self {
        let log = programs[program];
        let first_use = |mapping: &'a Mapping| {
            let is_within = |address: u64| address.wrapping_sub(mapping.start) < mapping.length;
            let first = log.addresses().position(is_within);
            (first.map_or(u64::MAX, |first| first as u64), mapping)
        };
        Self {
            pid,
            programs,
            program,
            thread: Thread::new(log),
            unmapped: log.mappings.iter().map(first_use).collect(),
            tsc,
        }
    }

    /// Does in the kernel what the next `instructions` need.
    fn prepare(&mut self, instructions: u64, at: Origin, writer: &mut Writer) {
        if self.thread.finished() {
            *self = Self::new(self.pid, self.programs, 1, self.tsc);
        }
        if self.thread.executed() == 0 && (self.program == 0 || self.pid == PID) {
            writer.exec_unmapped(at, self.programs[self.program]);
        }
        let end = self.thread.executed() + instructions + MOST_LOST;
        for (_, mapping) in self.unmapped.extract_if(.., |(first, _)| *first < end) {
            writer.map(at, std::slice::from_ref(mapping));
        }
    }
}

/// Two processes run side by side, take turns and migrate. Each runs two programs, and maps each
/// file shortly before it is needed. Between the two the first process runs exec, and the second
/// only maps the new code over the old. Timestamps are always on.
pub fn two_processes(programs: [[&Log; 2]; 2], options: &Options) -> Machine {
    let options = &Options {
        tsc: true,
        ..options.clone()
    };
    let mut writer = Writer::new(Scope::Cpus, options, None);
    let mut random = fastrand::Rng::with_seed(!options.seed);
    let new_cpu = |_| {
        Cpu::new(&Options {
            seed: random.u64(..),
            ..options.clone()
        })
    };
    let mut cpus: Vec<_> = (0..CPUS).map(new_cpu).collect();
    let (mut current, mut written) = ([0; CPUS as usize], [0; CPUS as usize]);
    let (mut capture, mut turns) = (Capture::default(), Vec::new());
    let at = |pid, number: usize, cpu: &Cpu| Origin {
        pid,
        cpu: number as u32,
        tsc: cpu.position().tsc,
    };
    for (number, cpu) in cpus.iter().enumerate() {
        writer.itrace_start(at(0, number, cpu));
    }
    let mut processes = Vec::from_iter(
        (PID..)
            .zip(programs)
            .map(|(pid, programs)| Process::new(pid, programs, 0, 0)),
    );
    while !processes.is_empty() {
        for _ in 0..random.u8(1..12) {
            let Some(process) = random.choice(&mut processes) else {
                break;
            };
            let number = random.usize(..cpus.len());
            let cpu = &mut cpus[number];
            let longest = [20, process.programs[0].instructions() / 20][random.usize(..4).min(1)];
            let instructions = random.u64(1..=longest);
            cpu.wait_until(process.tsc);
            let switch = at(current[number], number, cpu);
            writer.switch_cpu_wide(switch, process.pid);
            cpu.wait();
            process.prepare(instructions, at(process.pid, number, cpu), &mut writer);

            let from = cpu.position();
            cpu.run(&mut process.thread, Until::Instructions(instructions));
            capture.expect(cpu, from);
            cpu.wait();
            current[number] = process.pid;
            if random.bool() {
                writer.switch_cpu_wide(at(process.pid, number, cpu), 0);
                current[number] = 0;
                cpu.wait();
            }
            process.tsc = cpu.position().tsc;
            turns.push(Turn {
                cpu: number,
                tsc: switch.tsc,
                pid: process.pid,
                program: process.program,
                branches: cpu.trace().branches[from.branches..].to_vec(),
            });
            processes.retain(|process| process.program == 0 || !process.thread.finished());
        }
        let now = cpus.iter().map(|cpu| cpu.position().tsc).max().unwrap_or(0);
        for (number, cpu) in cpus.iter_mut().enumerate() {
            cpu.wait_until(now);
            let start = std::mem::replace(&mut written[number], cpu.position().offset);
            if start < written[number] {
                writer.auxtrace(at(0, number, cpu), start, &cpu.trace().bytes[start..]);
            }
        }
        writer.finished_round();
    }
    capture.file = writer.finish();
    let traces = cpus.into_iter().map(|cpu| cpu.finish().bytes).collect();
    Machine {
        capture,
        turns,
        traces,
    }
}

/// Something that a test has written out, at a value of the TSC.
pub enum Event<'a> {
    /// A process has this code.
    Map(u32, &'a Mapping),
    /// The CPU goes from one process to another.
    Switch(u32, u32),
    /// The kernel replaces its code at an address: old, then new.
    Poke(u64, &'a [u8], &'a [u8]),
}

/// The file of `trace` and `events` on one CPU.
pub fn by_hand(trace: &[u8], events: &[(u64, Event<'_>)]) -> Capture {
    let mut writer = Writer::new(Scope::Cpus, &Options::default(), None);
    let at = |pid, tsc| Origin { pid, cpu: 0, tsc };
    for &(tsc, ref event) in events {
        match *event {
            Event::Map(pid, mapping) => writer.map(at(pid, tsc), std::slice::from_ref(mapping)),
            Event::Switch(from, to) => writer.switch_cpu_wide(at(from, tsc), to),
            Event::Poke(address, old, new) => writer.text_poke(at(0, tsc), address, old, new),
        }
    }
    writer.auxtrace(at(0, u64::from(u32::MAX)), 0, trace);
    Capture {
        file: writer.finish(),
        ..Capture::default()
    }
}
