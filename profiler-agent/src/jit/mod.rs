//! Names the code that runtimes generate, from their perf maps and jitdump files.

mod format;
mod listing;
mod table;

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::rc::Weak;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use foldhash::HashMap;

use crate::image::{Images, Root, STAMP_LAG, Source};
use crate::process::{Account, Process, wall_time};
use crate::record::Sample;
use format::Format;
use listing::{Listing, Trust};
use table::Table;

/// The most functions of all processes together.
const MAX_FUNCTIONS: usize = 2 * Table::MAX_LEN;
/// After reading a process's files, the next read waits this many times as long as that took.
const REST_FACTOR: u32 = 20;
/// A shorter wait than this gives way when names are needed at once.
const SHORT_REST: Duration = Duration::from_secs(5);

/// The path of the perf map of the process that knows itself as `own_pid`.
pub fn map_path(own_pid: u32) -> PathBuf {
    format!("/tmp/perf-{own_pid}.map").into()
}

/// The generated code of one process.
#[derive(Debug)]
pub struct Runtime {
    pid: u32,
    /// The thread that was last sampled. The main one may have exited.
    tid: u32,
    life: Weak<()>,
    /// That of a process in another pid namespace is never assumed: its ID is someone else's here.
    root: Option<Root>,
    trust: Trust,
    /// The perf map comes first: it is written line by line, and a dump in large pieces.
    files: [(Option<PathBuf>, Listing); 2],
    /// What was written before this has been read.
    read_at: Option<SystemTime>,
    rests_until: Instant,
}

impl Runtime {
    /// That of a running process.
    pub fn running(pid: u32, process: &Process, account: Account) -> Self {
        let trust = Trust {
            owner: Some(account.uid),
            since: account.started - STAMP_LAG,
        };
        Self::new(pid, account.own_pid, process, trust)
    }

    fn new(pid: u32, own_pid: u32, process: &Process, trust: Trust) -> Self {
        let mut runtime = Self {
            pid,
            tid: pid,
            life: process.life(),
            root: (own_pid == pid).then(Root::default),
            trust,
            files: [
                (Some(map_path(own_pid)), Listing::new(Format::Map)),
                (None, Listing::new(Format::Dump)),
            ],
            read_at: None,
            rests_until: Instant::now(),
        };
        runtime.note_dump(process);
        runtime
    }

    /// Reads what is new in its files.
    pub fn read(&mut self, images: &mut Images) {
        let began = Instant::now();
        self.read_at = Some(SystemTime::now());
        if let Some(root) = (!self.is_over())
            .then(|| {
                images
                    .root_of(self.tid)
                    .or_else(|| images.root_of(self.pid))
            })
            .flatten()
        {
            self.root = Some(root);
        }
        for (path, listing) in &mut self.files {
            let file = path
                .as_ref()
                .and_then(|path| self.root.as_ref()?.open_no_follow(path));
            listing.update(file, self.trust);
        }
        self.rests_until = Instant::now() + began.elapsed() * REST_FACTOR;
    }

    /// The function that holds `address`, and the offset in it.
    pub fn function(&mut self, address: u64) -> Option<(Arc<str>, u64)> {
        let mut listings = self.files.iter_mut();
        listings.find_map(|(_, listing)| listing.function(address))
    }

    /// Each of its files that names something, and how many functions.
    pub fn files(&self) -> impl Iterator<Item = (&Path, usize)> {
        let files = self.files.iter();
        files
            .filter_map(|(path, listing)| Some((path.as_deref()?, listing.table.len())))
            .filter(|&(_, functions)| functions != 0)
    }

    fn note_dump(&mut self, process: &Process) {
        if let (path @ None, Some(dump)) = (&mut self.files[1].0, &process.jit_dump) {
            (*path, self.read_at) = (Some(OsStr::from_bytes(dump).into()), None);
        }
    }

    fn is_over(&self) -> bool {
        self.life.strong_count() == 0
    }
}

/// A process among [`Runtimes`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RuntimeId(usize);

/// The processes in whose generated code there have been samples.
#[derive(Debug)]
pub struct Runtimes {
    /// That of a recording, which says nothing of its users or its date.
    recorded_trust: Option<Trust>,
    all: HashMap<RuntimeId, Runtime>,
}

impl Runtimes {
    /// Starts with none.
    pub fn new(source: &Source) -> Self {
        let recorded_trust = match source {
            Source::Live => None,
            Source::Recording { symfs, .. } => Some(Trust {
                owner: symfs.is_none().then(own_uid),
                since: UNIX_EPOCH,
            }),
        };
        Self {
            recorded_trust,
            all: HashMap::default(),
        }
    }

    /// Whether files may still grow.
    pub fn is_live(&self) -> bool {
        self.recorded_trust.is_none()
    }

    /// The runtime of a sample, and whether all that it had written by then has been read.
    pub fn sampled(
        &mut self,
        sample: &Sample<'_>,
        process: &Process,
        images: &mut Images,
    ) -> (RuntimeId, bool) {
        let (id, pid) = (RuntimeId(process.life().as_ptr().addr()), sample.task.pid);
        if !self.is_live() && self.all.len() == self.all.capacity() {
            // A recording has no sweeps.
            self.sweep();
        }
        let runtime = self
            .all
            .entry(id)
            .or_insert_with(|| match self.recorded_trust {
                Some(trust) => {
                    let mut runtime = Runtime::new(pid, pid, process, trust);
                    runtime
                        .files
                        .iter_mut()
                        .for_each(|(_, listing)| listing.table.refuse_reused());
                    runtime
                }
                None => Runtime::running(pid, process, account(sample, process)),
            });
        runtime.tid = sample.task.tid;
        runtime.note_dump(process);
        let mut is_current = runtime.read_at.is_some() && runtime.read_at >= wall_time(sample);
        if !is_current && (self.recorded_trust.is_some() || Instant::now() >= runtime.rests_until) {
            is_current = true;
            self.read(id, images);
        }
        (id, is_current)
    }

    /// Reads what is new in the files of a runtime, unless that has just cost much time.
    pub fn refresh(&mut self, id: RuntimeId, images: &mut Images) {
        let may_read = |runtime: &Runtime| runtime.rests_until < Instant::now() + SHORT_REST;
        if self.all.get(&id).is_some_and(may_read) {
            self.read(id, images);
        }
    }

    /// A runtime that has not been swept.
    pub fn get(&mut self, id: RuntimeId) -> Option<&mut Runtime> {
        self.all.get_mut(&id)
    }

    /// Closes the files of processes that have been forgotten. Their IDs may then be used again.
    pub fn sweep(&mut self) {
        self.all.retain(|_, runtime| !runtime.is_over());
        self.listings().for_each(Listing::forget_names);
    }

    fn read(&mut self, id: RuntimeId, images: &mut Images) -> Option<()> {
        let runtime = self.get(id)?;
        let functions = |runtime: &Runtime| runtime.files().map(|(_, count)| count).sum::<usize>();
        let before = functions(runtime);
        runtime.read(images);
        let has_grown = functions(runtime) > before;
        while has_grown && self.all.values().map(functions).sum::<usize>() > MAX_FUNCTIONS {
            let largest = self.listings().max_by_key(|listing| listing.table.len())?;
            largest.table.halve();
        }
        Some(())
    }

    fn listings(&mut self) -> impl Iterator<Item = &mut Listing> {
        let files = self.all.values_mut().flat_map(|runtime| &mut runtime.files);
        files.map(|(_, listing)| listing)
    }
}

fn own_uid() -> u32 {
    rustix::process::geteuid().as_raw()
}

/// A process that is already gone is taken for one of the agent's own user and namespaces.
fn account(sample: &Sample<'_>, process: &Process) -> Account {
    let now = wall_time(sample).unwrap_or_else(SystemTime::now);
    let age = Duration::from_nanos(sample.time.saturating_sub(process.started));
    // NTP slews the wall clock by up to 1/2000 against the perf clock.
    let exec = (process.started != 0).then(|| now - (age + age / 1024));
    let mut account = Account::read(sample.task.pid).unwrap_or(Account {
        own_pid: sample.task.pid,
        uid: own_uid(),
        started: now,
    });
    account.started = exec.unwrap_or(account.started);
    account
}

#[cfg(test)]
mod tests;
