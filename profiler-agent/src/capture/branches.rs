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
