//! Branch stacks: asking the sampled event for them, and joining each to its annotation.
//!
//! A bpf-output event cannot have a branch stack, and eBPF cannot read the hardware's index. So the
//! sampled event writes a record of its own to the same ring, right after the annotation.

use anyhow::anyhow;
use aya::util::KernelVersion;
use foldhash::HashMap;
use perf_event_open_sys::bindings as abi;

use crate::record::{Address, Events, Record, Sample};

/// What the last branch records hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Lbr {
    /// The last taken branches, for hot branches and misprediction rates
    Any,
    /// The calls that have not returned, for stacks through code that cannot be unwound
    CallStack,
}

impl Lbr {
    /// The size of a record with 64 entries, the most that any hardware has.
    pub(super) const RECORD_BYTES: usize = 56 + 64 * 24;

    /// Its `PERF_SAMPLE_BRANCH_*` bits.
    pub(super) fn sample_type(self) -> u64 {
        u64::from(match self {
            Self::Any => {
                abi::PERF_SAMPLE_BRANCH_ANY
                    | abi::PERF_SAMPLE_BRANCH_USER
                    | abi::PERF_SAMPLE_BRANCH_KERNEL
            }
            Self::CallStack => {
                abi::PERF_SAMPLE_BRANCH_CALL_STACK
                    | abi::PERF_SAMPLE_BRANCH_USER
                    | abi::PERF_SAMPLE_BRANCH_NO_FLAGS
                    | abi::PERF_SAMPLE_BRANCH_NO_CYCLES
                    | abi::PERF_SAMPLE_BRANCH_HW_INDEX
            }
        })
    }

    /// Whether each context switch empties a CPU's call stack. Linux 6.15 saves it with the task.
    pub(super) fn is_wiped_at_switches(self) -> bool {
        self == Self::CallStack
            && !KernelVersion::current().is_ok_and(|now| now >= KernelVersion::new(6, 15, 0))
    }

    /// Explains why the sampled event would not open with it, if `error` is about the hardware.
    pub(super) fn refusal(self, error: &std::io::Error) -> Option<anyhow::Error> {
        let (flag, what) = match self {
            Self::Any => ("any", "branch records"),
            Self::CallStack => ("call-stack", "call-stack mode of branch records"),
        };
        Some(match error.raw_os_error()? {
            libc::ENOENT | libc::ENODEV | libc::EOPNOTSUPP | libc::EINVAL => {
                anyhow!("--lbr {flag}: this CPU has no {what} (virtual machines often have none)")
            }
            libc::EBUSY => anyhow!(
                "--lbr {flag}: Intel PT is in use, and this CPU cannot record branches beside it"
            ),
            _ => return None,
        })
    }
}

/// A sample's thread and time.
type Key = (u32, u64);

#[derive(Default)]
struct Held {
    entries: Vec<[Address; 3]>,
    hardware_index: Option<u64>,
}

/// Keeps branch stacks until their samples are released.
#[derive(Default)]
pub struct Join {
    /// The annotation that is last in each CPU's ring.
    waiting: HashMap<Option<u32>, Key>,
    /// The stacks of this batch and of the last. No sample is held longer.
    held: [HashMap<Key, Held>; 2],
    /// The stack of the sample that is being consumed.
    current: Held,
    /// The time of the newest annotation.
    newest: u64,
    /// No sample after this time follows one that was lost.
    lost_until: u64,
}

impl Join {
    /// Takes the samples of a round in ring order, and returns those that are annotations.
    /// `is_lossy` says that records may be missing before or among them.
    pub fn pair<'a>(
        &mut self,
        records: impl Iterator<Item = &'a [u8]>,
        events: &Events,
        is_lossy: bool,
    ) -> Vec<&'a [u8]> {
        if is_lossy {
            self.waiting.clear();
        }
        let mut is_annotation = |record: &[u8]| {
            let Ok(Some(Record::Sample(sample))) = events.parse(record) else {
                return true;
            };
            if sample.event.annotated {
                self.waiting
                    .insert(sample.cpu, (sample.task.tid, sample.time));
                self.newest = self.newest.max(sample.time);
            } else if let Some(key) = self.waiting.remove(&sample.cpu)
                && key.0 == sample.task.tid
            {
                let held = Held {
                    entries: sample.branch_stack.entries.to_vec(),
                    hardware_index: sample.branch_stack.hardware_index,
                };
                self.held[0].insert(key, held);
            }
            sample.event.annotated
        };
        let annotations = records.filter(|record| is_annotation(record)).collect();
        if is_lossy {
            self.lost_until = self.newest;
        }
        annotations
    }

    /// Gives `sample` its branch stack. Returns false if that was lost.
    pub fn attach<'a>(&'a mut self, sample: &mut Sample<'a>) -> bool {
        let key = (sample.task.tid, sample.time);
        let found = self.held.iter_mut().find_map(|held| held.remove(&key));
        let is_found = found.is_some();
        if !is_found {
            self.lost_until = self.lost_until.max(sample.time);
        }
        self.current = found.unwrap_or_default();
        let stack = &mut sample.branch_stack;
        (stack.entries, stack.hardware_index) =
            (&self.current.entries, self.current.hardware_index);
        stack.unbroken_since = stack.unbroken_since.max(Some(self.lost_until));
        is_found
    }

    /// Drops the stacks that came too late for their samples.
    pub fn end_batch(&mut self) {
        self.held.swap(0, 1);
        self.held[0].clear();
    }
}

#[cfg(test)]
mod tests {
    use profiler_ebpf::annotation::Annotation;

    use super::super::SampledEvent;
    use super::super::format::Format;
    use super::*;

    /// A record of the event `id`, for a sample whose thread and CPU have the same number.
    fn record(id: u64, cpu: u64, time: u64, rest: &[u64]) -> Vec<u8> {
        let header = u64::from(abi::PERF_RECORD_SAMPLE) | (5 + rest.len() as u64) << 51;
        bytemuck::cast_slice(&[&[header, id, cpu << 32, time, cpu], rest].concat()).to_vec()
    }

    /// Records are lost, and rounds end between an annotation and its branch stack.
    #[test]
    fn a_sample_gets_its_own_branch_stack_or_none() {
        let format = Format::samples(&SampledEvent::cycles(), false, Some(Lbr::CallStack));
        let mut events = Events::default();
        for (id, event) in [(1, format.event()), (2, format.branch_event().unwrap())] {
            let index = events.add(event);
            events.bind(id, index);
        }
        let mut annotation = vec![0; size_of::<Annotation>() / 8 + 1];
        annotation[0] = size_of::<Annotation>() as u64 + 4;

        let mut random = fastrand::Rng::with_seed(1);
        let (mut join, mut rings) = (Join::default(), [Vec::new(), Vec::new()]);
        let (mut held, mut joined, mut lost) = (Vec::<Vec<u8>>::new(), 0, Vec::new());
        for time in (10..5000).step_by(10) {
            let cpu = random.usize(..2);
            rings[cpu].push(record(1, cpu as u64, time, &annotation));
            if random.u8(..8) == 0 {
                lost.push(time);
            } else {
                rings[cpu].push(record(2, cpu as u64, time + 1, &[1, 7, time, 0, 0]));
            }
            let mut round: Vec<_> = rings[1 - cpu].drain(..).collect();
            let written =
                rings[cpu].len() - usize::from(random.bool() && lost.last() != Some(&time));
            round.extend(rings[cpu].drain(..written));
            let annotations = join.pair(round.iter().map(|record| &record[..]), &events, false);
            let annotations = annotations.into_iter().map(<[u8]>::to_vec).collect();
            for record in std::mem::replace(&mut held, annotations) {
                let Ok(Some(Record::Sample(mut sample))) = events.parse(&record) else {
                    panic!("an annotation is not a sample");
                };
                let is_joined = join.attach(&mut sample);
                assert_eq!(is_joined, !lost.contains(&sample.time));
                let (time, stack) = (sample.time, sample.branch_stack);
                let last_loss = lost.iter().copied().rfind(|&lost| lost <= time);
                assert!(stack.unbroken_since >= last_loss);
                let sources = stack.entries.iter().map(|entry| entry[0]);
                assert!(sources.eq(is_joined.then_some(time.to_le_bytes())));
                joined += usize::from(is_joined);
            }
            join.end_batch();
        }
        assert!(joined > 400 && !lost.is_empty());
    }
}
