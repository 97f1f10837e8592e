//! Shares trace out among workers, and credits what they count to threads and functions.

use std::collections::BTreeMap;
use std::rc::Rc;

use foldhash::HashMap;

use super::code::{self, KERNEL};
use super::owners::Thread;
use super::parallel;
use super::places::kernel_function;
use super::worker::{Conversion, Done, Job, Shared, Worker};
use crate::image::Images;
use crate::profile::Traced;
use crate::profile::namer::Namer;
use crate::trace::etm::Turn;
use crate::trace::{Counted, ImageId, Location, Step};

/// The workers for whole traces. Their number does not follow that of the cores, so neither does
/// any result.
const WORKERS: u32 = 16;

#[derive(Default)]
pub struct Decoder {
    pub shared: Shared,
    workers: BTreeMap<u32, Worker>,
}

impl Decoder {
    /// Decodes an AUX sample. All share one worker, and so one graph.
    pub fn sample(&mut self, job: &Job, thread: &Thread, images: &mut Images) -> Done {
        let mut ask = |_, question| code::answer(question, thread, images, &self.shared.setup);
        let worker = self.workers.entry(WORKERS).or_default();
        worker.run(job, &self.shared, &mut ask)
    }

    /// Decodes a turn of Arm's trace that ended by `time`, and returns its steps.
    pub fn turn(
        &mut self,
        turn: Turn<'_>,
        time: u64,
        conversion: Option<Conversion>,
        thread: &Thread,
        images: &mut Images,
    ) -> Vec<(u64, Step)> {
        let shared = &self.shared;
        let mut ask = |_, question| code::answer(question, thread, images, &shared.setup);
        let version = shared.kcore.as_ref().map_or(0, |kcore| kcore.version(time));
        let (thread, worker) = ((thread.serial, thread.owner), self.workers.entry(WORKERS));
        let done =
            worker
                .or_default()
                .follow(turn, Some(thread), version, conversion, shared, &mut ask);
        done.steps
    }

    /// Runs `jobs`, those of each queue in order, and returns what came of each.
    pub fn run<'a>(
        &mut self,
        jobs: impl Iterator<Item = (&'a Job, Option<&'a Rc<Thread>>)>,
        images: &mut Images,
    ) -> Vec<Done> {
        let (mut shares, mut threads) = (BTreeMap::<u32, Vec<_>>::new(), HashMap::default());
        let mut bytes = 0;
        for (index, (job, thread)) in jobs.enumerate() {
            self.workers.entry(job.queue % WORKERS).or_default();
            shares
                .entry(job.queue % WORKERS)
                .or_default()
                .push((index, job));
            threads.extend(thread.map(|thread| (thread.serial, thread)));
            bytes += job.bytes.len();
        }
        let workers = self.workers.iter_mut();
        let mut tasks: Vec<_> = workers
            .filter_map(|(number, worker)| Some((worker, shares.remove(number)?, Vec::new())))
            .collect();
        let shared = &self.shared;
        parallel::for_each(
            &mut tasks,
            bytes,
            |(worker, jobs, done), ask| {
                let mut ask = |serial, question| ask((serial, question));
                let jobs = jobs.iter();
                done.extend(jobs.map(|(index, job)| (*index, worker.run(job, shared, &mut ask))));
            },
            |(serial, question)| code::answer(question, threads[&serial], images, &shared.setup),
        );
        let mut done: Vec<_> = tasks.into_iter().flat_map(|(_, _, done)| done).collect();
        done.sort_by_key(|(index, _)| *index);
        done.into_iter().map(|(_, done)| done).collect()
    }

    pub fn forget(&mut self, image: u32) {
        for worker in self.workers.values_mut() {
            worker.forget(ImageId(image));
        }
    }

    /// Moves the counts of blocks to their functions.
    pub fn attribute(&mut self, namer: &mut Namer) {
        for (owner, counted) in self.workers.values_mut().flat_map(Worker::drain) {
            let mut function = |at: Location| match at.image {
                KERNEL => Some(kernel_function(at.offset, namer)),
                image => namer.function(image.0, at.offset),
            };
            let (function, calls, instructions) = match counted {
                Counted::Instructions { at, count } => (function(at), 0, count),
                Counted::Call { to, count } => (function(to), count, 0),
                // A jump to the start of another function is a tail call, or the end of a PLT stub.
                Counted::Jump { from, to, count } => {
                    let callee = function(to).filter(|&(callee, is_start)| {
                        is_start
                            && from
                                .and_then(&mut function)
                                .is_none_or(|(caller, _)| caller != callee)
                    });
                    (callee, count, 0)
                }
            };
            if let Some((function, _)) = function {
                *namer.profile.traced.entry((owner, function)).or_default() += Traced {
                    calls,
                    instructions,
                };
            }
        }
    }
}
