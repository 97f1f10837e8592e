//! Decodes the copies of live CoreSight trace.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use perf_event_open_sys::bindings as abi;

use super::Stages;
use super::admissions::{Admission, Admissions};
use super::units::Units;
use crate::image::Images;
use crate::process::{Process, Processes};
use crate::profile::SampleListener;
use crate::record::{AuxFragment, TaskId, TraceCopy, TraceUnit, TscClock};
use crate::trace::Skip;
use crate::trace::etm::{Queue, Transcript, Turn};

/// A TRBE flags each wrap of an overwrite buffer as a collision, so that is no loss.
const LOSSES: u32 = abi::PERF_AUX_FLAG_TRUNCATED | abi::PERF_AUX_FLAG_PARTIAL;

/// The bit of TRCCONFIGR that is set where the kernel runs at EL2.
const VMID_OPTION: u32 = 1 << 15;

/// Some live CoreSight trace of a thread in the scope, and of no other.
pub struct ThreadTrace<'a> {
    /// The thread.
    pub task: TaskId,
    /// Its name.
    pub comm: &'a Option<Arc<str>>,
    /// Its process.
    pub process: &'a Process,
    /// A time before the trace.
    pub since: u64,
    /// A time after it.
    pub until: u64,
    /// The conversion of its timestamps. Without one, it has one timestamp, which is `until`.
    pub clock: Option<TscClock>,
    /// The trace.
    pub transcript: &'a Transcript,
}

/// A copy, with all that is needed to say whose its trace is.
pub struct Snapshot<'a> {
    copy: &'a TraceCopy,
    units: Units,
    admissions: &'a Admissions,
    processes: &'a Processes,
    /// The threads that the copy shows running a virtual machine.
    vcpus: BTreeSet<u32>,
}

impl<'a> Snapshot<'a> {
    pub fn new(copy: &'a TraceCopy, admissions: &'a Admissions, processes: &'a Processes) -> Self {
        let mut snapshot = Self {
            copy,
            units: Units::live(&copy.units),
            admissions,
            processes,
            vcpus: BTreeSet::new(),
        };
        // A core with the kernel's timestamps has FEAT_TRF, which keeps guests out of the trace.
        if copy.clock.is_none() && copy.units.iter().any(|it| it.configr & VMID_OPTION != 0) {
            snapshot.vcpus = snapshot.threads_at_el1();
        }
        snapshot
    }

    /// Under a kernel at EL2, only a guest runs at EL1. Its programs have the host thread's ID too.
    fn threads_at_el1(&self) -> BTreeSet<u32> {
        let mut threads = BTreeSet::new();
        for (fragment, bytes) in &self.copy.fragments {
            let Some(mut queue) = self.queue(fragment) else {
                continue;
            };
            queue.snapshot(bytes, bytes.len() as u64, |turn| {
                if turn.context().is_some_and(|it| it.exception_level == 1) {
                    let last = || Some(self.unit(&turn, fragment)?.last_thread?.0);
                    threads.extend(turn.thread().filter(|&tid| tid != 0).or_else(last));
                }
            });
        }
        threads
    }

    /// Credits the trace of the threads in the scope, and counts the rest.
    pub fn decode(&self, stages: &mut Stages<'_, '_>) {
        let totals = &mut stages.namer.profile.totals;
        totals.aux_samples += 1;
        totals.trace_bytes += self.copy.size() as u64;
        for (fragment, bytes) in &self.copy.fragments {
            let Some(mut queue) = self.queue(fragment) else {
                let totals = &mut stages.namer.profile.totals;
                totals.trace.skip(Skip::UnknownSource, bytes.len());
                continue;
            };
            // The thread of the last turn, while the next may continue it.
            let mut last = None;
            let mut outcome = queue.snapshot(bytes, bytes.len() as u64, |turn| {
                let before = last.take();
                let Some((turn, cpu, admission, process)) = self.admit(turn, fragment) else {
                    return;
                };
                let key = (cpu, admission.task);
                let before = before.filter(|(before, _)| *before == key);
                let (_, thread) = last.insert(before.unwrap_or_else(|| {
                    let owners = &mut stages.namer.profile.owners;
                    let owner = owners.insert_full(admission.owner.clone()).0 as u32;
                    let thread = (stages.owners).thread(key.1, owner, process.space.clone());
                    stages.consumers.interrupt(Some(&thread), cpu, false);
                    (key, thread)
                }));
                let (mut ticks, clock) = (0, self.copy.clock);
                stages.credit(turn.timed(&mut ticks), thread, cpu, fragment.time, clock);
                if let Some(clock) = clock.filter(|_| ticks > 0) {
                    let traced_ns = stages.namer.profile.traced_ns.entry(thread.owner);
                    *traced_ns.or_default() += clock.time(ticks).wrapping_sub(clock.time(0));
                }
            });
            if fragment.flags & u64::from(LOSSES) != 0 {
                outcome += queue.loss();
            }
            stages.namer.profile.totals.trace += outcome;
        }
    }

    /// Gives `listener` the trace that [`Self::decode`] credits.
    pub fn transcribe(&self, listener: &mut dyn SampleListener, images: &mut Images) {
        let clock = self.copy.clock;
        for (fragment, bytes) in &self.copy.fragments {
            let Some(mut queue) = self.queue(fragment) else {
                continue;
            };
            let mut hand_over = |(admission, process, transcript): (&Admission, _, Transcript)| {
                let trace = ThreadTrace {
                    task: admission.task,
                    comm: &admission.comm,
                    process,
                    since: self.copy.since,
                    until: fragment.time,
                    clock,
                    transcript: &transcript,
                };
                if !transcript.bytes().is_empty() {
                    listener.trace(&trace, images);
                }
            };
            let ticks = clock.map_or(fragment.time, |clock| clock.tsc(fragment.time));
            // What each source is in the middle of.
            let mut open = BTreeMap::<u8, (&Admission, &Process, Transcript)>::new();
            queue.snapshot(bytes, bytes.len() as u64, |turn| {
                let (id, found) = (turn.trace_id(), self.admit(turn, fragment));
                let task = found.as_ref().map(|(_, _, admission, _)| admission.task);
                if open.get(&id).is_some_and(|it| Some(it.0.task) != task) {
                    open.remove(&id).map(&mut hand_over);
                }
                if let Some((turn, _, admission, process)) = found {
                    let (.., transcript) = open.entry(id).or_insert_with(|| {
                        let transcript = turn.begin_transcript(admission.task.tid, ticks);
                        (admission, process, transcript)
                    });
                    turn.transcribe(transcript);
                }
            });
            open.into_values().for_each(hand_over);
        }
    }

    fn queue(&self, fragment: &AuxFragment) -> Option<Queue> {
        self.units.queue(fragment.format(), Some(self.copy.cpu))
    }

    /// Gives a turn back with its CPU and its thread if it may be used, and else skips it.
    fn admit<'t>(
        &self,
        turn: Turn<'t>,
        fragment: &AuxFragment,
    ) -> Option<(Turn<'t>, u32, &'a Admission, &'a Process)> {
        let (mut cause, mut until) = (Skip::UnknownSource, None);
        if let Some(unit) = self.unit(&turn, fragment) {
            let mut tid = turn.thread().filter(|&tid| tid != 0);
            // The kernel leaves context IDs out if a task in a container ran when the trace started.
            if let (None, Some((last, switched_in))) = (tid, unit.last_thread) {
                let ticks = self.copy.clock.map(|clock| clock.tsc(switched_in));
                match switched_in <= self.copy.since || ticks.is_some() && turn.timestamp() >= ticks
                {
                    true => tid = Some(last),
                    false => until = ticks,
                }
            }
            let is_user = turn.context().is_some_and(|it| it.exception_level == 0);
            let tid = tid.filter(|tid| is_user && !self.vcpus.contains(tid));
            let tid = tid.ok_or(Skip::NoContext);
            match tid.and_then(|tid| self.admissions.find(tid, self.copy.since, self.processes)) {
                Ok((admission, process)) => return Some((turn, unit.cpu, admission, process)),
                Err(refusal) => cause = refusal,
            }
        }
        turn.skip_until(until, cause);
        None
    }

    fn unit(&self, turn: &Turn<'_>, fragment: &AuxFragment) -> Option<&'a TraceUnit> {
        let mut units = self
            .copy
            .units
            .iter()
            .filter(|unit| match fragment.format() {
                AuxFragment::RAW => unit.cpu == self.copy.cpu,
                _ => self.units.trace_id(unit.cpu) == Some(turn.trace_id()),
            });
        // The fixed rule gives two CPUs of a large machine the same ID.
        units.next().filter(|_| units.next().is_none())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The bytes of user-space trace that get as far as the scope's check, where each stay is a
    /// thread at an exception level.
    fn checked_bytes(configr: u32, stays: &[(u32, u8)]) -> u64 {
        // Sync and trace info. Then for each: trace on, an address with a context, and an atom.
        let mut bytes = [&[0; 11][..], &[0x80, 0x01, 0x00]].concat();
        for &(tid, level) in stays {
            bytes.extend([0x04, 0x85, 0, 8, 0, 0, 0, 0, 0, 0, 0xf0 | level]);
            bytes.extend([tid.to_le_bytes(); 2].as_flattened());
            bytes.push(0xf7);
        }
        let size = bytes.len() as u64;
        let fragment = AuxFragment {
            end: size,
            size,
            flags: u64::from(AuxFragment::RAW) << 8,
            time: 1,
            cpu: Some(0),
            task: None,
        };
        let unit = TraceUnit {
            idr: [0, 0x400, 4 << 10 | 4 << 5, 0],
            configr,
            ..TraceUnit::default()
        };
        let copy = TraceCopy {
            cpu: 0,
            units: vec![unit],
            since: 0,
            clock: None,
            is_triggered: false,
            fragments: vec![(fragment, bytes.clone())],
        };
        let (admissions, processes) = (Admissions::default(), Processes::new(false));
        let snapshot = Snapshot::new(&copy, &admissions, &processes);
        let mut queue = snapshot.queue(&fragment).unwrap();
        let outcome = queue.snapshot(&bytes, size, |turn| {
            snapshot.admit(turn, &fragment);
        });
        outcome.skipped_bytes(Skip::NotSampled)
    }

    #[test]
    fn a_thread_that_shows_a_guest_loses_all_its_trace_in_the_copy() {
        let (at_el1, at_el2) = (1 << 6, 1 << 7 | VMID_OPTION);
        let entering = [(7, 0), (7, 1), (7, 0)];
        assert_eq!(checked_bytes(at_el2, &entering), 0);
        assert!(checked_bytes(at_el1, &entering) > 0);
        assert!(checked_bytes(at_el2, &[(8, 0), (7, 1), (7, 0)]) > 0);
    }
}
