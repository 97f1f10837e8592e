//! The programs that time calls and waits: which are needed, and what they are told.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result, ensure};
use bytemuck::Zeroable;
use profiler_ebpf::trigger::{MAX_TRIGGERS, Settings, Tally, Trigger};
use profiler_ebpf::wait::{Rate, WaitSettings};

use super::Sampling;
use super::btf::Btf;
use crate::probe::{Rule, Subject};
use crate::sys::SharedMemory;

/// What a trigger has seen since the capture began.
#[derive(Clone, Copy, Debug, Default)]
pub struct TriggerStatus {
    /// Its counts.
    pub tally: Tally,
    /// Whether it can fire: it has probes or needs none, and is within its budget.
    pub is_armed: bool,
    /// How often it has been disarmed for going over its budget.
    pub disarmed: u64,
}

/// Which of the programs a capture needs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Needs {
    pub off_cpu: bool,
    pub syscalls: bool,
    pub probes: bool,
}

impl Needs {
    pub fn of(sampling: &Sampling) -> Self {
        Self {
            off_cpu: sampling.off_cpu,
            syscalls: sampling.triggers.iter().any(|rule| syscall(rule).is_some()),
            probes: sampling.triggers.iter().any(|rule| syscall(rule).is_none()),
        }
    }

    pub fn triggers(self) -> bool {
        self.syscalls || self.probes
    }

    pub fn waits(self) -> bool {
        self.off_cpu || self.triggers()
    }

    /// Each program with its tracepoint, and whether it takes stacks. Ends come before starts.
    pub fn tracepoints(self) -> impl Iterator<Item = (&'static str, &'static str, bool)> {
        let all = [
            (
                self.triggers(),
                ("on_calls_end", "sched_process_exit", false),
            ),
            (
                self.triggers(),
                ("on_calls_end", "sched_process_exec", false),
            ),
            (self.off_cpu, ("on_waited", "sys_exit", true)),
            (self.syscalls, ("on_syscall_end", "sys_exit", true)),
            (self.waits(), ("on_wakeup", "sched_wakeup", false)),
            (self.waits(), ("on_wait", "sched_switch", true)),
            (self.syscalls, ("on_syscall", "sys_enter", false)),
        ];
        all.into_iter().filter(|each| each.0).map(|each| each.1)
    }
}

pub fn syscall(rule: &Rule) -> Option<u32> {
    match rule.subject {
        Subject::Syscall { number, .. } => Some(number),
        _ => None,
    }
}

pub fn check(sampling: &Sampling) -> Result<()> {
    let rules = &sampling.triggers;
    ensure!(
        !sampling.times_waits() || sampling.event.counts_time() && sampling.lbr.is_none(),
        "--off-cpu and --when measure time, so they cannot be used with --lbr or another --event"
    );
    ensure!(
        rules.len() <= MAX_TRIGGERS,
        "there are {} triggers, and the limit is {MAX_TRIGGERS}",
        rules.len()
    );
    for (index, rule) in rules.iter().enumerate() {
        ensure!(
            rules[..index]
                .iter()
                .all(|earlier| earlier.subject != rule.subject),
            "there are two triggers for `{}`: keep the one with the lower threshold",
            rule.name()
        );
    }
    Ok(())
}

/// The memory that the programs share with the agent.
pub struct Timing {
    settings: SharedMemory,
    tallies: SharedMemory,
    /// For each trigger, whether it is armed and how often it has been disarmed.
    states: Vec<[AtomicU64; 2]>,
}

impl Timing {
    /// Writes the settings. No trigger is armed yet.
    pub fn new(
        settings: impl AsFd,
        tallies: impl AsFd,
        cpus: usize,
        sampling: &Sampling,
    ) -> Result<Arc<Self>> {
        let needs = Needs::of(sampling);
        let entries = if needs.triggers() {
            cpus * MAX_TRIGGERS
        } else {
            1
        };
        let timing = Self {
            settings: SharedMemory::map(settings, size_of::<Settings>())?,
            tallies: SharedMemory::map(tallies, entries * size_of::<Tally>())?,
            states: sampling
                .triggers
                .iter()
                .map(|_| Default::default())
                .collect(),
        };
        let btf = Btf::read().context("--off-cpu and --when need the kernel's BTF")?;
        let mut values = Settings {
            stepping: needs
                .probes
                .then(|| stepping(&btf).ok())
                .flatten()
                .unwrap_or_default(),
            has_triggers: needs.triggers().into(),
            has_probes: needs.probes.into(),
            waits: wait_settings(&btf, sampling.off_cpu)?,
            ..Zeroable::zeroed()
        };
        let rate = u64::from(sampling.capture_rate.max(1));
        for (slot, rule) in values.triggers.iter_mut().zip(&sampling.triggers) {
            slot.syscall = syscall(rule).map_or(0, |number| u64::from(number) + 1);
            slot.captures = Rate::new(rate, rate.max(5));
        }
        timing.settings.store(0, bytemuck::cast_slice(&[values]));
        Ok(Arc::new(timing))
    }

    /// Lets a trigger time calls, or with no `rule` stops it.
    pub fn set_rule(&self, slot: usize, rule: Option<&Rule>) {
        let offset = std::mem::offset_of!(Settings, triggers)
            + slot * size_of::<Trigger>()
            + std::mem::offset_of!(Trigger, threshold_ns);
        let threshold = rule.map_or(0, |rule| {
            rule.threshold.as_nanos().clamp(1, u64::MAX.into())
        });
        self.settings.store(offset / 8, &[threshold as u64]);
    }

    /// Says that the register of a goroutine is worth a look.
    pub fn expect_goroutines(&self) {
        self.settings
            .store(std::mem::offset_of!(Settings, has_goroutines) / 8, &[1]);
    }

    /// Publishes what [`Self::statuses`] says beside the counts.
    pub fn set_state(&self, slot: usize, is_armed: bool, disarmed: u64) {
        self.states[slot][0].store(is_armed.into(), Ordering::Relaxed);
        self.states[slot][1].store(disarmed, Ordering::Relaxed);
    }

    /// The number of captures that each CPU has written.
    pub fn captures_by_cpu(&self) -> impl Iterator<Item = u64> {
        self.by_cpu()
            .map(|tallies| tallies.map(|tally| tally.captured).sum())
    }

    /// The status of each trigger, and then defaults.
    pub fn statuses(&self) -> [TriggerStatus; MAX_TRIGGERS] {
        let mut statuses = [TriggerStatus::default(); MAX_TRIGGERS];
        for tallies in self.by_cpu() {
            for (status, part) in statuses.iter_mut().zip(tallies) {
                let longest_ns = status.tally.longest_ns.max(part.longest_ns);
                let sums: &mut [u64] =
                    bytemuck::cast_slice_mut(std::slice::from_mut(&mut status.tally));
                let part = [part];
                sums.iter_mut()
                    .zip(bytemuck::cast_slice::<_, u64>(&part))
                    .for_each(|(sum, part)| *sum += part);
                status.tally.longest_ns = longest_ns;
            }
        }
        for (status, [is_armed, disarmed]) in statuses.iter_mut().zip(&self.states) {
            status.is_armed = is_armed.load(Ordering::Relaxed) != 0;
            status.disarmed = disarmed.load(Ordering::Relaxed);
        }
        statuses
    }

    fn by_cpu(&self) -> impl Iterator<Item = impl Iterator<Item = Tally>> {
        const WORDS: usize = size_of::<Tally>() / 8;
        let read = |words: &[AtomicU64; WORDS]| {
            bytemuck::cast(words.each_ref().map(|word| word.load(Ordering::Relaxed)))
        };
        let cpus = self
            .tallies
            .words()
            .as_chunks()
            .0
            .chunks_exact(MAX_TRIGGERS);
        cpus.map(move |tallies| tallies[..self.states.len()].iter().map(read))
    }
}

fn stepping(btf: &Btf) -> Result<[u32; 4]> {
    let state = |member| btf.offset("uprobe_task", &[member]);
    Ok([
        btf.offset("task_struct", &["utask"])?,
        state("xol_vaddr")?,
        state("vaddr")?,
        0,
    ])
}

fn wait_settings(btf: &Btf, is_profiled: bool) -> Result<WaitSettings> {
    // A kernel without CPU quotas lacks these two.
    let quota = btf
        .offset("task_struct", &["se", "cfs_rq"])
        .and_then(|run_queue| Ok((run_queue, btf.offset("cfs_rq", &["throttle_count"])?)));
    let (run_queue, throttle_count) = quota.unwrap_or_default();
    Ok(WaitSettings {
        is_profiled: is_profiled.into(),
        state: btf.offset("task_struct", &["__state"])?,
        run_queue,
        throttle_count,
    })
}
