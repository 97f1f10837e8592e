//! The thread that puts probes into the processes of the scope, and keeps them within their budget.
//!
//! A probe is attached to one process, so others that run the same file are never slowed.

mod budget;
mod files;
mod probes;

use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use foldhash::HashSet;

use super::timing::{Timing, syscall};
use super::{Sampling, Scope, lineage};
use crate::probe::Rule;
use crate::record::{Occasion, Record};
use crate::sys::PerfEvent;
use budget::{Budget, Verdict};
use probes::Probes;

/// How often budgets are checked.
const PERIOD: Duration = Duration::from_secs(1);
/// How long a process that was named gets to load its libraries, before a rule is called wrong.
const PATIENCE: Duration = Duration::from_secs(1);
/// When a trigger that has found nothing to probe says so.
const EXPLAIN_AFTER: Duration = Duration::from_secs(3);

enum News {
    /// A process of the scope may map files that have not been looked at.
    Look(u32),
    /// Its main thread has ended.
    Exit(u32),
    /// A call of this trigger will return to an address.
    TailCall(u32, usize, u64),
    /// A process is about to run this program, and waits until the sender is dropped.
    Launch(u32, PathBuf, mpsc::Sender<()>),
}

/// Tells the thread what the records say. Dropping it removes the probes.
pub struct Arming {
    news: mpsc::Sender<News>,
    thread: std::thread::JoinHandle<()>,
    /// The processes that have passed the filter.
    known: HashSet<u32>,
    changed: HashSet<u32>,
}

impl Arming {
    /// Probes the processes that `scope` names outright, and fails if a rule fits none of them.
    /// `clocks` run only while a trigger is armed.
    pub fn start(
        scope: &Scope,
        sampling: &Sampling,
        timing: Arc<Timing>,
        program: Option<OwnedFd>,
        clocks: Vec<PerfEvent>,
    ) -> Result<Self> {
        let (news, received) = mpsc::channel();
        let (started, outcome) = mpsc::channel();
        let (rules, percent, scope) = (
            sampling.triggers.clone(),
            sampling.probe_budget,
            scope.clone(),
        );
        // An agent outlives the builds of what it watches, so it only warns.
        let is_strict = sampling.is_attended && !scope.command;
        let work = move || {
            let mut armer = Armer {
                probes: Probes::new(rules.clone(), program, Arc::clone(&timing)),
                budgets: rules.iter().map(|_| Budget::new(percent)).collect(),
                rules,
                timing,
                clocks,
                is_ticking: false,
            };
            let first = armer.first(&scope, is_strict);
            let is_ok = first.is_ok();
            if started.send(first).is_ok() && is_ok {
                armer.run(&received);
            }
        };
        let thread = std::thread::Builder::new()
            .name("probes".into())
            .spawn(work)?;
        let known: HashSet<u32> = outcome
            .recv()
            .context("the thread that attaches probes ended")??;
        Ok(Self {
            news,
            thread,
            changed: known.clone(),
            known,
        })
    }

    /// A function that probes `program` in a process which is about to run it.
    pub fn preparer(&self, program: PathBuf) -> impl FnOnce(u32) + Send + use<> {
        let news = self.news.clone();
        move |pid| {
            let (done, wait) = mpsc::channel();
            let _ = news.send(News::Launch(pid, program, done));
            let _ = wait.recv();
        }
    }

    /// Takes any record.
    pub fn observe(&mut self, record: &Record<'_>) {
        match *record {
            Record::Sample(ref sample)
            | Record::Marked {
                ref sample,
                occasion: Occasion::ProcessRan,
                ..
            } if sample.task.pid != 0 && self.known.insert(sample.task.pid) => {
                self.changed.insert(sample.task.pid);
            }
            Record::Marked {
                ref sample,
                occasion: Occasion::TailCall,
                mark,
                ..
            } => {
                let _ = self.news.send(News::TailCall(
                    sample.task.pid,
                    mark.trigger.into(),
                    mark.strand,
                ));
            }
            Record::Mmap(mmap) if mmap.inode != 0 => {
                self.changed
                    .extend(mmap.pid.filter(|pid| self.known.contains(pid)));
            }
            Record::Exit(task) if task.pid == task.tid && self.known.remove(&task.pid) => {
                self.changed.remove(&task.pid);
                let _ = self.news.send(News::Exit(task.pid));
            }
            // Each that still runs will be announced again.
            Record::SidebandLost => self.known.clear(),
            _ => {}
        }
    }

    /// Has the processes looked at that the last records were about.
    pub fn flush(&mut self) {
        for pid in self.changed.drain() {
            let _ = self.news.send(News::Look(pid));
        }
    }

    /// Waits until every probe is gone.
    pub fn finish(self) {
        drop(self.news);
        let _ = self.thread.join();
    }
}

struct Armer {
    rules: Vec<Rule>,
    probes: Probes,
    budgets: Vec<Budget>,
    timing: Arc<Timing>,
    clocks: Vec<PerfEvent>,
    is_ticking: bool,
}

impl Armer {
    fn first(&mut self, scope: &Scope, is_strict: bool) -> Result<HashSet<u32>> {
        let deadline = Instant::now() + PATIENCE;
        loop {
            let pids = lineage::named_processes(scope);
            pids.iter().for_each(|&pid| self.probes.look(pid));
            self.publish();
            let mut slots = (0..self.rules.len()).filter(|_| is_strict && !pids.is_empty());
            match slots.find_map(|slot| self.probes.mistake(slot)) {
                None => return Ok(pids),
                Some((error, is_final)) if is_final || Instant::now() >= deadline => {
                    return Err(error);
                }
                Some(_) => std::thread::sleep(PATIENCE / 10),
            }
        }
    }

    fn run(mut self, news: &mpsc::Receiver<News>) {
        let (start, mut is_explained) = (Instant::now(), false);
        let mut last_check = start;
        loop {
            let first = match news.recv_timeout(PERIOD.saturating_sub(last_check.elapsed())) {
                Err(RecvTimeoutError::Disconnected) => break,
                first => first.ok(),
            };
            // Under a storm of short processes, most are gone by now and cost one failed open.
            for news in first.into_iter().chain(news.try_iter().take(256)) {
                match news {
                    News::Look(pid) => self.probes.look(pid),
                    News::Exit(pid) => self.probes.check(pid),
                    News::TailCall(pid, slot, address) => {
                        _ = self.probes.follow(pid, slot, address)
                    }
                    News::Launch(pid, program, _done) => {
                        self.probes.prepare(pid, &program);
                        self.publish();
                    }
                }
            }
            if last_check.elapsed() >= PERIOD {
                self.check_budgets(std::mem::replace(&mut last_check, Instant::now()).elapsed());
                self.probes.sweep();
                if !is_explained && start.elapsed() >= EXPLAIN_AFTER {
                    is_explained = self.explain();
                }
            }
            self.publish();
        }
        if !is_explained {
            self.explain();
        }
    }

    fn check_budgets(&mut self, elapsed: Duration) {
        let statuses = self.timing.statuses();
        for (slot, (budget, rule)) in self.budgets.iter_mut().zip(&self.rules).enumerate() {
            let tally = &statuses[slot].tally;
            // A system call is timed without a trap, for a quarter of a hit.
            let syscalls = syscall(rule).map_or(0, |_| tally.buckets.iter().sum());
            match budget.check(tally.hits + syscalls / 4, elapsed) {
                Verdict::Unchanged => {}
                Verdict::Disarm(reason) => {
                    log::warn!("the trigger `{}` is disarmed: {reason}", rule.name());
                    self.timing.set_rule(slot, None);
                    self.probes.disarm(slot);
                }
                Verdict::Rearm => {
                    log::info!("the trigger `{}` is armed again", rule.name());
                    self.probes.rearm(slot);
                }
            }
        }
    }

    /// Says why each trigger that has never had a probe has none. Returns whether anything has run.
    fn explain(&self) -> bool {
        let reasons = (0..self.rules.len()).filter_map(|slot| self.probes.absence(slot));
        reasons.for_each(|reason| log::warn!("a trigger is not armed: {reason:#}"));
        self.probes.has_looked()
    }

    /// Arms the triggers that have their probes. The clocks come first, so no call lacks its samples.
    fn publish(&mut self) {
        let is_armed = |(slot, rule): (usize, &Rule)| {
            self.budgets[slot].is_met() && (syscall(rule).is_some() || self.probes.covers(slot))
        };
        let armed: Vec<_> = self.rules.iter().enumerate().map(is_armed).collect();
        let is_needed = armed.contains(&true);
        if std::mem::replace(&mut self.is_ticking, is_needed) != is_needed {
            let switch = if is_needed {
                PerfEvent::enable
            } else {
                PerfEvent::disable
            };
            if let Err(error) = self.clocks.iter().try_for_each(switch) {
                log::warn!("cannot switch the clock that samples probed calls: {error}");
            }
        }
        for (slot, (rule, is_armed)) in self.rules.iter().zip(armed).enumerate() {
            self.timing.set_rule(slot, is_armed.then_some(rule));
            self.timing
                .set_state(slot, is_armed, self.budgets[slot].overruns);
        }
    }
}
