//! The slices of a busy node, made up: for histories that would take hours to record.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use fastrand::Rng;
use profiler_agent::image::Module;
use profiler_agent::profile::{
    Frame, Function, Importer, Measure, Owner, Profile, Slice, Stack, Weight,
};

const PROGRAMS: usize = 40;
const FUNCTIONS: usize = 1500;
/// The call paths of each program. Each is sampled at one of [`PLACES`] instructions.
const PATHS: usize = 2000;
const PLACES: u64 = 4;
const FREQUENCY: u64 = 97;
const SLICE: Duration = Duration::from_secs(5);
/// How long a workload lives, on average, in slices.
const LIFE: usize = 120;
const VERBS: [&str; 8] = [
    "parse", "lookup", "encode", "flush", "route", "merge", "poll", "hash",
];
const NOUNS: [&str; 6] = ["request", "index", "page", "header", "batch", "session"];

/// Workloads that come and go. As in real profiles, a few workloads and paths have most samples.
pub struct Fleet {
    random: Rng,
    /// All the code.
    code: Profile,
    /// For each program, the callers of each path, leaf first, and its leaf function.
    paths: Vec<Vec<(Vec<u32>, u32)>>,
    running: Vec<(Owner, usize)>,
    started: u32,
    busy_cpus: u64,
    now: SystemTime,
}

/// An index below `count`, with a likelihood of about one over itself.
fn zipf(random: &mut Rng, count: usize) -> usize {
    ((count as f64 + 1.0).powf(random.f64()) as usize - 1).min(count - 1)
}

fn frame(code: &mut Profile, function: u32, place: u64) -> u32 {
    let frame = Frame {
        function,
        offset: u64::from(function) * 0x400 + place * 12,
        ..Frame::default()
    };
    code.frames.insert_full(frame).0 as u32
}

impl Fleet {
    /// Keeps `busy_cpus` at work with `workloads` at a time, from `start` on.
    pub fn new(workloads: usize, busy_cpus: u64, start: SystemTime) -> Self {
        let mut fleet = Self {
            random: Rng::with_seed(1),
            code: Profile::default(),
            paths: Vec::new(),
            running: Vec::new(),
            started: 0,
            busy_cpus,
            now: start,
        };
        fleet.code.measures.insert(Measure {
            name: "cpu-clock".into(),
            counts_time: true,
        });
        (0..PROGRAMS.min(workloads)).for_each(|_| fleet.add_program());
        fleet.running = (0..workloads).map(|_| fleet.start_workload()).collect();
        fleet
    }

    fn add_program(&mut self) {
        let (code, random, number) = (&mut self.code, &mut self.random, self.paths.len());
        code.modules.insert(Module {
            path: format!("/usr/bin/app{number}").into(),
            build_id: format!("{:040x}", random.u128(..)).into(),
            is_kernel: false,
            code_offset: 0x1000,
        });
        let first = code.functions.len() as u32;
        code.functions.extend((0..FUNCTIONS).map(|at| {
            Function {
                name: format!(
                    "app{number}::part{}::{}_{}",
                    at / 48,
                    VERBS[at % 8],
                    NOUNS[at / 8 % 6]
                )
                .into(),
                module: number as u32,
                source: None,
            }
        }));
        // A path branches off an earlier one, near its leaf.
        let mut paths = vec![(
            Vec::from_iter((0..12).map(|at| frame(code, first + at, 9))),
            first,
        )];
        while paths.len() < PATHS {
            let callers = &paths[random.usize(..paths.len())].0;
            let mut callers = callers[random.usize(..4).min(callers.len() - 1)..].to_vec();
            let function = |random: &mut Rng| first + random.u32(..FUNCTIONS as u32);
            for _ in 0..random.usize(1..5) {
                callers.insert(0, frame(code, function(random), 9));
            }
            paths.push((callers, function(random)));
        }
        self.paths.push(paths);
    }

    fn start_workload(&mut self) -> (Owner, usize) {
        self.started += 1;
        let program = self.random.usize(..self.paths.len());
        let comm = Arc::<str>::from(format!("app{program}"));
        let pod = format!("{comm}-{:05x}", self.started);
        let (namespace, id) = (format!("team{}", program % 5), self.random.u128(..));
        let owner = Owner {
            pid: 1000 + self.started,
            workload: format!("{namespace}/{pod}/main").into(),
            cgroup: Some(format!("/kubepods/burstable/pod{id:032x}/{:064x}", !id).into()),
            uid: Some(1000),
            labels: [
                ("container", "main"),
                ("namespace", &namespace),
                ("pod", &pod),
            ]
            .map(|(key, value)| (key.into(), value.into()))
            .into(),
            process: comm.clone(),
            comm,
        };
        (owner, program)
    }
}

impl Iterator for Fleet {
    type Item = Slice;

    fn next(&mut self) -> Option<Slice> {
        for at in 0..self.running.len() {
            if self.random.usize(..LIFE) == 0 {
                self.running[at] = self.start_workload();
            }
        }
        let samples = self.busy_cpus * FREQUENCY * SLICE.as_secs();
        let stacks = Vec::from_iter((0..samples).map(|_| {
            let (owner, program) = &self.running[zipf(&mut self.random, self.running.len())];
            let (callers, leaf) = &self.paths[*program][zipf(&mut self.random, PATHS)];
            let leaf = frame(&mut self.code, *leaf, self.random.u64(..PLACES));
            Stack {
                owner: self.code.owners.insert_full(owner.clone()).0 as u32,
                frames: [&[leaf], &callers[..]].concat(),
                ..Stack::default()
            }
        }));
        let mut profile = Profile::default();
        profile.totals.samples = samples;
        let mut copy = Importer::new(&mut profile, &self.code);
        for stack in &stacks {
            let stack = copy.stack(stack);
            *copy.into.stacks.entry(stack).or_default() += Weight {
                samples: 1,
                period: 1_000_000_000 / FREQUENCY,
            };
        }
        self.now += SLICE;
        Some(Slice {
            profile,
            start: self.now - SLICE,
            end: self.now,
            captures: Vec::new(),
        })
    }
}
