//! The probes of each process.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;

use anyhow::{Context, Error, Result, anyhow, ensure};
use foldhash::{HashMap, HashSet};
use profiler_ebpf::trigger::Site as Cookie;

use super::files::{Content, Files};
use crate::capture::lineage;
use crate::capture::timing::Timing;
use crate::image::{FileKey, Image, Images, MappedAt, Source};
use crate::probe::{self, Key, Role, Rule, Site};
use crate::record::{Mmap, mappings};
use crate::sys::Uprobe;

/// The most probes of all triggers in all processes.
const MAX_PROBES: usize = 8192;
/// The most callers that get a probe for the tail calls of one process.
const MAX_CALLERS: usize = 256;

/// The probes that one trigger has in one file.
struct Attached {
    slot: usize,
    file: File,
    content: Content,
    sites: Vec<Site>,
    probes: Vec<Uprobe>,
}

#[derive(Default)]
struct Process {
    /// The thread that its probes are attached through. They go when it ends.
    thread: u32,
    /// The devices and inodes that have been looked at.
    seen: HashSet<((u32, u32), u64)>,
    attached: Vec<Attached>,
    /// The triggers and return addresses that tail calls have told of.
    callers: HashSet<(usize, u64)>,
}

pub struct Probes {
    files: Files,
    /// `None` if no rule needs probes.
    program: Option<OwnedFd>,
    timing: Arc<Timing>,
    processes: HashMap<u32, Process>,
    is_resting: Vec<bool>,
    /// For each trigger, why a probe could not be attached.
    failures: Vec<Option<String>>,
    has_attached: Vec<bool>,
}

impl Probes {
    pub fn new(rules: Vec<Rule>, program: Option<OwnedFd>, timing: Arc<Timing>) -> Self {
        Self {
            is_resting: vec![false; rules.len()],
            failures: vec![None; rules.len()],
            has_attached: vec![false; rules.len()],
            files: Files::new(rules),
            program,
            timing,
            processes: HashMap::default(),
        }
    }

    /// Probes the files that a process has mapped since the last look.
    pub fn look(&mut self, pid: u32) {
        // The agent would time its own work of timing.
        if self.program.is_none() || pid == std::process::id() {
            return;
        }
        self.processes.entry(pid).or_default();
        self.check(pid);
        let Some(process) = self.processes.get_mut(&pid) else {
            return;
        };
        let thread = process.thread;
        let maps = std::fs::read(format!("/proc/{thread}/maps")).unwrap_or_default();
        let is_new =
            |mmap: &Mmap<'_>| mmap.inode != 0 && process.seen.insert((mmap.device, mmap.inode));
        for mmap in mappings(&maps).filter(is_new).collect::<Vec<_>>() {
            self.probe_file(pid, &image_of(thread, &mmap));
        }
    }

    /// Probes a program that the process has yet to run.
    pub fn prepare(&mut self, pid: u32, program: &Path) {
        self.processes.entry(pid).or_default().thread = pid;
        if let Ok(file) = File::open(program) {
            self.probe_file(pid, &Image::of_file(file, program));
        }
    }

    /// Probes the instruction to which a tail call returns.
    pub fn follow(&mut self, pid: u32, slot: usize, address: u64) -> Option<()> {
        let process = self.processes.get_mut(&pid)?;
        (process.callers.len() < MAX_CALLERS && process.callers.insert((slot, address)))
            .then_some(())?;
        let key = process
            .attached
            .iter()
            .find(|each| each.slot == slot)?
            .sites
            .first()?
            .key;
        let maps = std::fs::read(format!("/proc/{}/maps", process.thread)).ok()?;
        let mmap = mappings(&maps).find(|mmap| address.wrapping_sub(mmap.start) < mmap.len)?;
        let image = image_of(process.thread, &mmap);
        let content = Content::of(image.file()?)?;
        let site = probe::after_call(&image, address - mmap.start + mmap.offset, key).ok()?;
        self.add(pid, slot, &image, content, vec![site])
    }

    /// Drops the probes of a process that is gone and of files that were overwritten, and moves those
    /// of a thread that has ended to another.
    pub fn check(&mut self, pid: u32) {
        let Some(process) = self.processes.get_mut(&pid) else {
            return;
        };
        process.drop_changed();
        if lineage::is_alive(process.thread) {
            return;
        }
        let Some(thread) = lineage::live_thread(pid) else {
            self.processes.remove(&pid);
            return;
        };
        process.thread = thread;
        for mut attached in std::mem::take(&mut process.attached) {
            attached.probes.clear();
            self.keep(pid, attached);
        }
    }

    pub fn sweep(&mut self) {
        for pid in Vec::from_iter(self.processes.keys().copied()) {
            self.check(pid);
        }
    }

    pub fn disarm(&mut self, slot: usize) {
        self.is_resting[slot] = true;
        let all = self
            .processes
            .values_mut()
            .flat_map(|process| &mut process.attached);
        all.filter(|each| each.slot == slot)
            .for_each(|each| each.probes.clear());
    }

    pub fn rearm(&mut self, slot: usize) {
        self.is_resting[slot] = false;
        for pid in Vec::from_iter(self.processes.keys().copied()) {
            let process = self.processes.entry(pid).or_default();
            for attached in
                Vec::from_iter(process.attached.extract_if(.., |each| each.slot == slot))
            {
                self.keep(pid, attached);
            }
        }
    }

    pub fn has_looked(&self) -> bool {
        self.program.is_none() || !self.files.is_empty()
    }

    /// Whether a trigger has probes now.
    pub fn covers(&self, slot: usize) -> bool {
        self.files.is_found(slot)
            && self
                .attached()
                .any(|each| each.slot == slot && !each.probes.is_empty())
    }

    /// Why a trigger has never had probes.
    pub fn absence(&self, slot: usize) -> Option<Error> {
        self.reason(slot).map(|(error, _)| error)
    }

    /// The same unless its file may come later, and whether waiting is of no use.
    pub fn mistake(&self, slot: usize) -> Option<(Error, bool)> {
        self.reason(slot)
            .filter(|(_, is_final)| *is_final || !self.files.awaits_file(slot))
    }

    fn reason(&self, slot: usize) -> Option<(Error, bool)> {
        let failure = self.failures[slot]
            .as_ref()
            .filter(|_| !self.has_attached[slot]);
        failure
            .map(|failure| (anyhow!("{failure}"), true))
            .or_else(|| self.files.absence(slot))
    }

    fn attached(&self) -> impl Iterator<Item = &Attached> {
        self.processes
            .values()
            .flat_map(|process| &process.attached)
    }

    fn probe_file(&mut self, pid: u32, image: &Image) -> Option<()> {
        let content = Content::of(image.file()?).filter(|_| image.elf().is_some())?;
        for (slot, sites) in self.files.sites(image, content).iter().enumerate() {
            let attached = &self.processes.entry(pid).or_default().attached;
            let is_there = attached
                .iter()
                .any(|each| each.content == content && each.slot == slot && each.sites == *sites);
            if !sites.is_empty() && !is_there {
                self.add(pid, slot, image, content, sites.clone());
            }
        }
        Some(())
    }

    fn add(
        &mut self,
        pid: u32,
        slot: usize,
        image: &Image,
        content: Content,
        sites: Vec<Site>,
    ) -> Option<()> {
        let file = image.file()?.try_clone().ok()?;
        self.keep(
            pid,
            Attached {
                slot,
                file,
                content,
                sites,
                probes: Vec::new(),
            },
        );
        Some(())
    }

    fn keep(&mut self, pid: u32, mut attached: Attached) {
        let slot = attached.slot;
        if !self.is_resting[slot] {
            let thread = self.processes.entry(pid).or_default().thread;
            match self.attach(thread, &attached) {
                Ok(probes) => (attached.probes, self.has_attached[slot]) = (probes, true),
                Err(_) if !lineage::is_alive(thread) => {}
                Err(error) => {
                    let failure = format!(
                        "cannot probe `{}` in process {pid}: {error:#}",
                        self.files.rules[slot].name()
                    );
                    if self.failures[slot].is_none() && self.has_attached[slot] {
                        log::warn!("{failure}");
                    }
                    self.failures[slot] = Some(failure);
                }
            }
        }
        self.processes
            .entry(pid)
            .or_default()
            .attached
            .push(attached);
    }

    /// All of the sites, or none.
    fn attach(&self, thread: u32, attached: &Attached) -> Result<Vec<Uprobe>> {
        let Attached {
            slot,
            file,
            content,
            sites,
            ..
        } = attached;
        let program = self.program.as_ref().context("there is no program")?;
        let count = sites.len() + self.attached().map(|each| each.probes.len()).sum::<usize>();
        ensure!(
            count <= MAX_PROBES,
            "the scope needs more than {MAX_PROBES} probes"
        );
        ensure!(Content::of(file) == Some(*content), "its file has changed");
        if sites.iter().any(|site| site.key == Key::Goroutine) {
            self.timing.expect_goroutines();
        }
        let mut places: Vec<_> = sites
            .chunk_by(|a, b| (a.offset, a.key) == (b.offset, b.key))
            .collect();
        // No call begins before its end can be seen.
        places.sort_by_key(|place| {
            place
                .iter()
                .any(|site| matches!(site.role, Role::Entry | Role::Begin))
        });
        let attach = |place: &[Site]| {
            let semaphore = place[0].semaphore.unwrap_or(0).try_into()?;
            let cookie = bytemuck::cast(cookie(*slot, place));
            let probe = Uprobe::attach(
                thread,
                (file, place[0].offset, semaphore),
                program.as_fd(),
                cookie,
            );
            probe.map_err(|error| match error.kind() {
                std::io::ErrorKind::PermissionDenied => {
                    anyhow!("this kernel allows uprobes only with CAP_SYS_ADMIN")
                }
                _ => error.into(),
            })
        };
        places.into_iter().map(attach).collect()
    }
}

impl Process {
    fn drop_changed(&mut self) {
        let count = self.attached.len();
        self.attached
            .retain(|each| Content::of(&each.file) == Some(each.content));
        if self.attached.len() != count {
            self.seen.clear();
        }
    }
}

/// Its symbols are dropped with it: they are needed once.
fn image_of(tid: u32, mmap: &Mmap<'_>) -> Rc<Image> {
    let at = MappedAt {
        tid,
        range: mmap.start..mmap.start + mmap.len,
    };
    Images::new(Source::Live).resolve(&FileKey::of(mmap), &at)
}

/// What eBPF is told of the sites at one offset.
fn cookie(slot: usize, place: &[Site]) -> Cookie {
    let bit = |site: &Site| match site.role {
        Role::Entry => Cookie::ENTRY,
        Role::Return => Cookie::RETURN,
        Role::TailCall => Cookie::TAIL_CALL,
        Role::AfterCall => Cookie::AFTER_CALL,
        Role::Reentry => Cookie::REENTRY,
        Role::Begin => Cookie::BEGIN,
        Role::End => Cookie::END,
    };
    let (key, operand) = match place[0].key {
        Key::Thread => (Cookie::BY_THREAD, None),
        Key::Goroutine => (Cookie::BY_GOROUTINE, None),
        Key::Argument(operand) if operand.is_indirect => (Cookie::BY_MEMORY, Some(operand)),
        Key::Argument(operand) => (Cookie::BY_VALUE, Some(operand)),
    };
    Cookie {
        trigger_and_bytes: slot as u8 | operand.map_or(0, |operand| operand.bytes << 4),
        roles: place.iter().map(bit).fold(0, |all, bit| all | bit),
        key,
        base: operand
            .and_then(|operand| operand.base)
            .unwrap_or(Cookie::NO_BASE),
        displacement: operand.map_or(0, |operand| operand.displacement),
    }
}
