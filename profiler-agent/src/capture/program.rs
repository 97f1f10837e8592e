//! The sampler's eBPF object, loaded, with the scope in its maps.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use aya::Ebpf;
use aya::maps::{CgroupArray, HashMap, Map, MapData, RingBuf};
use aya::programs::raw_trace_point::RawTracePointLink;
use aya_log::EbpfLogger;
use profiler_ebpf::annotation::StackPage;
use profiler_ebpf::cpu::{CpuState, Word};
use profiler_ebpf::filter::{Filter, MAX_ALTERNATIVES};
use profiler_ebpf::lineage::{Lineage, Seed};
use profiler_ebpf::runtime::Piece;
use profiler_ebpf::unwind::tables;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::kernel_support::{check_kernel_unwinding, explain_refusal};
use super::object::{Plan, tracepoint};
use super::timing::{Needs, Timing};
use super::verdicts::Verdicts;
use super::{Counts, Sampling, Scope, Unwinding, lineage};
use crate::record::{NATIVE, address_mask};
use crate::sys::{PerfEvent, SharedMemory};

/// A perf event array, which holds a bpf-output event for each CPU.
pub struct Outputs(HashMap<MapData, u32, i32>);

impl Outputs {
    pub fn insert(&mut self, cpu: u32, event: &PerfEvent) -> Result<()> {
        self.0
            .insert(cpu, event.as_fd().as_raw_fd(), 0)
            .context("giving an output event to the eBPF program")
    }

    pub fn remove(&mut self, cpu: u32) {
        // It fails only where there is nothing to remove.
        let _ = self.0.remove(&cpu);
    }
}

pub struct Program {
    ebpf: Ebpf,
    plan: Plan,
    /// Why the agent unwinds every stack, if it was not asked to.
    pub fallback_reason: Option<anyhow::Error>,
    stacks: RingBuf<MapData>,
    logger: EbpfLogger<&'static dyn log::Log>,
    filter: Filter,
    filter_memory: SharedMemory,
    cpus: SharedMemory,
    seeds: HashMap<MapData, [u32; 2], u32>,
    cgroup_slots: CgroupArray<MapData>,
    /// Each cgroup of the scope, with the inode that its slot holds.
    cgroups: Vec<(PathBuf, u64)>,
    _verdicts: Option<Verdicts>,
    pub plain_outputs: Outputs,
    pub trace_outputs: Outputs,
    pub note_outputs: Outputs,
    /// Set if calls or waits are timed.
    pub timing: Option<Arc<Timing>>,
}

impl Program {
    pub fn load(scope: &Scope, sampling: &Sampling) -> Result<Self> {
        let unwinding = sampling.unwinding;
        let cpu_count =
            aya::util::nr_cpus().map_err(|(path, error)| anyhow!(error).context(path))?;
        let mut threads = 0;
        lineage::walk(scope, |_, _| {
            threads += 1;
            Ok(())
        })?;
        let mut plan = Plan {
            cpus: cpu_count as u32,
            seeds: scope.needs_lineage().then_some(threads),
            unwinds: unwinding != Unwinding::Agent,
            by_label: !scope.labels.is_empty(),
            timing: Needs::of(sampling),
        };
        let (mut ebpf, fallback_reason) = match plan
            .unwinds
            .then(check_kernel_unwinding)
            .transpose()
            .and_then(|_| plan.load().map_err(|error| explain_refusal(&plan, error)))
        {
            Err(reason) if unwinding == Unwinding::Auto => {
                plan.unwinds = false;
                (
                    plan.load().map_err(|error| explain_refusal(&plan, error))?,
                    Some(reason),
                )
            }
            loaded => (loaded?, None),
        };

        let logger = EbpfLogger::init(&mut ebpf)?;
        let mut take = |name| {
            ebpf.take_map(name)
                .with_context(|| format!("the eBPF object has no map {name}"))
        };
        let (settings, tallies) = (data(take("SETTINGS")?)?, data(take("TALLIES")?)?);
        let timing = || Timing::new(settings.fd(), tallies.fd(), cpu_count, sampling);
        let mut program = Self {
            timing: sampling.times_waits().then(timing).transpose()?,
            note_outputs: Outputs(Map::HashMap(data(take("NOTE_OUTPUT")?)?).try_into()?),
            logger,
            plan,
            fallback_reason,
            stacks: take("STACKS")?.try_into()?,
            filter: Filter {
                passes_samples: sampling.lbr.is_some().into(),
                ..scope.filter()
            },
            filter_memory: SharedMemory::map(data(take("FILTER")?)?.fd(), size_of::<Filter>())?,
            cpus: SharedMemory::map(data(take("CPUS")?)?.fd(), cpu_count * size_of::<CpuState>())?,
            seeds: take("SEEDS")?.try_into()?,
            cgroup_slots: take("CGROUPS")?.try_into()?,
            cgroups: scope.cgroups.iter().map(|path| (path.clone(), 0)).collect(),
            _verdicts: Verdicts::start(&scope.labels, &data(take("VERDICTS")?)?)?,
            // aya's perf event array opens events of its own. Its hash map sets and deletes any key.
            plain_outputs: Outputs(Map::HashMap(data(take("PLAIN_OUTPUT")?)?).try_into()?),
            trace_outputs: Outputs(Map::HashMap(data(take("TRACE_OUTPUT")?)?).try_into()?),
            ebpf,
        };
        // Before the first sample, whose return addresses would otherwise all be masked to zero.
        if let Some(tables) = program.tables()? {
            let mask = address_mask(&NATIVE, (&raw const tables).addr() as u64);
            tables.store(tables::ADDRESS_MASK as usize, &[mask]);
        }
        program.write_filter();
        program.refresh_cgroups()?;
        program.follow_tasks(scope)?;
        Ok(program)
    }

    /// Whether eBPF unwinds, and not the agent.
    pub fn unwinds(&self) -> bool {
        self.plan.unwinds
    }

    /// Maps the unwind tables, if eBPF has any.
    pub fn tables(&self) -> Result<Option<SharedMemory>> {
        let Some(Map::Array(map)) = self.ebpf.map("TABLES").filter(|_| self.unwinds()) else {
            return Ok(None);
        };
        SharedMemory::map(map.fd(), tables::WORDS as usize * 8)
            .context("mapping the unwind tables")
            .map(Some)
    }

    /// The descriptor that becomes readable when a stack has been handed over.
    pub fn stacks_fd(&self) -> BorrowedFd<'_> {
        self.stacks.as_fd()
    }

    /// The pages of the stacks that have been handed over, and the pieces of runtimes' names.
    pub fn drain_stacks(&mut self) -> (Vec<StackPage>, Vec<Piece>) {
        let (mut pages, mut pieces) = (Vec::new(), Vec::new());
        // A page that another CPU is still writing hides those behind it, which may be needed now.
        let deadline = Instant::now() + Duration::from_millis(5);
        loop {
            while let Some(entry) = self.stacks.next() {
                pages.extend(bytemuck::try_pod_read_unaligned::<StackPage>(&entry));
                pieces.extend(bytemuck::try_pod_read_unaligned::<Piece>(&entry));
            }
            let has_more = poll(
                &mut [PollFd::new(&self.stacks, PollFlags::IN)],
                Some(&Timespec::default()),
            );
            if has_more != Ok(1) || Instant::now() > deadline {
                break;
            }
        }
        (pages, pieces)
    }

    /// A program that takes stacks, in the form that was loaded.
    pub fn fd(&self, name: &str) -> Result<BorrowedFd<'_>> {
        let program = self.ebpf.program(&self.plan.form(name));
        let program = program.with_context(|| format!("the eBPF object has no program {name}"))?;
        Ok(program.fd()?.as_fd())
    }

    /// Starts to time calls and waits. The rings must be there.
    pub fn start_timing(&mut self) -> Result<()> {
        for (name, event) in self.plan.timing_programs() {
            self.attach(&name, event)?;
        }
        Ok(())
    }

    fn attach(&mut self, name: &str, event: &str) -> Result<()> {
        let attached = tracepoint(&mut self.ebpf, name)?.attach(event);
        attached
            .map(drop)
            .with_context(|| format!("attaching to the tracepoint {event}"))
    }

    /// Notes the time of each context switch until the link is dropped.
    pub fn watch_switches(&mut self) -> Result<RawTracePointLink> {
        let program = tracepoint(&mut self.ebpf, "on_switch")?;
        let link = program
            .attach("sched_switch")
            .context("attaching to the tracepoint sched_switch")?;
        Ok(program.take_link(link)?)
    }

    /// Follows cgroups that were made anew, as a service's is when it restarts.
    pub fn refresh_cgroups(&mut self) -> Result<()> {
        for (slot, (path, inode)) in self.cgroups.iter_mut().enumerate() {
            if let Ok(folder) = crate::cgroup::open(path)
                && std::mem::replace(inode, folder.metadata()?.ino()) != *inode
            {
                self.cgroup_slots
                    .set(slot as u32, folder, 0)
                    .context("giving a cgroup to the eBPF program")?;
            }
        }
        Ok(())
    }

    /// Calls `launch`. The processes that it starts join the scope when they exec.
    pub fn as_launcher<T>(&mut self, launch: impl FnOnce() -> T) -> Result<T> {
        let tid = rustix::thread::gettid().as_raw_pid() as u32;
        let key = self
            .seed_key(tid)?
            .context("this thread is missing from /proc")?;
        let own = self.seeds.get(&key, 0).unwrap_or(0);
        self.seeds.insert(key, own | Lineage::LAUNCHER.0, 0)?;
        let launched = launch();
        self.seeds.insert(key, own, 0)?;
        Ok(launched)
    }

    /// Passes on what the programs logged.
    pub fn flush_log(&mut self) {
        self.logger.flush();
    }

    /// A word that eBPF keeps for `cpu`.
    pub fn cpu_word(&self, cpu: u32, word: Word) -> u64 {
        let index = cpu as usize * size_of::<CpuState>() / 8 + word as usize;
        self.cpus.words()[index].load(Ordering::Relaxed)
    }

    /// Updates the counts that are kept in the kernel.
    pub fn read_counts(&self, counts: &mut Counts) {
        let cpus = self.cpus.words().chunks(size_of::<CpuState>() / 8);
        let sum = |word: Word| {
            cpus.clone()
                .map(|cpu| cpu[word as usize].load(Ordering::Relaxed))
                .sum()
        };
        *counts = Counts {
            idle: sum(Word::Idle),
            other_pid: sum(Word::OtherPid),
            other_cgroup: sum(Word::OtherCgroup),
            other_comm: sum(Word::OtherComm),
            other_uid: sum(Word::OtherUid),
            other_label: sum(Word::OtherLabel),
            excluded: sum(Word::Excluded),
            unidentified: sum(Word::Unidentified),
            written: sum(Word::Written),
            ring_full: sum(Word::RingFull),
            output_failed: sum(Word::OutputFailed),
            snapshots_dropped: sum(Word::SnapshotDropped),
            tasks_untracked: sum(Word::TaskUntracked),
            marks_lost: sum(Word::MarkDropped),
            waits_untracked: sum(Word::WaitUntracked),
            ..*counts
        };
    }

    fn follow_tasks(&mut self, scope: &Scope) -> Result<()> {
        for (name, event) in self.plan.task_programs() {
            self.attach(name, event)?;
        }
        if !scope.pids.is_empty() && !lineage::can_list_children() {
            log::warn!(
                "this kernel does not list children (CONFIG_PROC_CHILDREN), so --pid covers only those that start from now on"
            );
        }
        lineage::walk(scope, |tid, lineage| {
            let Some(key) = self.seed_key(tid)? else {
                return Ok(());
            };
            self.seeds
                .insert(key, lineage.0, 0)
                .context("the scope gains threads faster than they can be listed")?;
            if !lineage::is_alive(tid) {
                // Its exit came first, so nothing else will keep a later owner of the ID out.
                let _ = self.seeds.remove(&key);
            }
            Ok(())
        })
    }

    /// How eBPF will know the thread, or `None` if it is gone.
    fn seed_key(&mut self, tid: u32) -> Result<Option<[u32; 2]>> {
        if lineage::in_initial_namespace() {
            return Ok(Some(bytemuck::cast(Seed { namespace: 0, tid })));
        }
        let Some((namespace, tid)) = lineage::innermost_id(tid) else {
            return Ok(None);
        };
        let count = self.filter.namespace_count as usize;
        let slot = self.filter.namespaces[..count]
            .iter()
            .position(|known| *known == namespace)
            .unwrap_or(count);
        if slot == count {
            ensure!(
                count < MAX_ALTERNATIVES,
                "the scope spans more than {MAX_ALTERNATIVES} pid namespaces; run the agent in the host's"
            );
            self.filter.namespaces[slot] = namespace;
            self.filter.namespace_count += 1;
            self.write_filter();
        }
        Ok(Some(bytemuck::cast(Seed {
            namespace: slot as u32,
            tid,
        })))
    }

    fn write_filter(&self) {
        self.filter_memory
            .store(0, bytemuck::cast_slice(&[self.filter]));
    }
}

fn data(map: Map) -> Result<MapData> {
    match map {
        Map::Array(data) | Map::PerfEventArray(data) => Ok(data),
        _ => bail!("a map of the eBPF object has an unexpected type"),
    }
}
