//! Round trips, and the random profiles that other tests use too.

use std::collections::BTreeSet;
use std::io::Read;
use std::sync::Arc;

use fastrand::Rng;

use super::*;
use crate::image::Module;
use crate::profile::{Edge, Frame, Function, Measure, Owner, Stack, State, Taken, Traced, Weight};
use crate::trace::{Skip, TraceError};

fn name(random: &mut Rng) -> Arc<str> {
    let names = ["main", "[truncated]", "<b>\"a;b\"", "é", "cpu", "pid"];
    random.choice(names).unwrap().into()
}

/// A profile of `event` with up to `stacks` of everything that pprof holds.
pub fn random_profile(random: &mut Rng, event: &str, stacks: usize) -> Profile {
    let mut profile = Profile::default();
    profile.measures.insert(Measure {
        name: event.into(),
        counts_time: event.ends_with("clock"),
    });
    for _ in 0..random.usize(1..=stacks) {
        let owner = Owner {
            pid: random.u32(..3),
            comm: name(random),
            process: name(random),
            workload: name(random),
            cgroup: random.bool().then(|| name(random)),
            uid: random.bool().then(|| random.u32(..2)),
            labels: (["namespace", "pod"].into_iter().take(random.usize(..3)))
                .map(|key| (key.into(), name(random)))
                .collect(),
        };
        let owner = profile.owners.insert_full(owner).0 as u32;
        let mut frames = Vec::new();
        for _ in 0..random.usize(1..5) {
            let module = Module {
                path: name(random),
                build_id: ["", "ab12"][random.usize(..2)].into(),
                is_kernel: random.bool(),
                code_offset: random.u64(..2) << 12,
            };
            let (module, offset) = (
                profile.modules.insert_full(module).0 as u32,
                random.u64(..3),
            );
            for inlined in (0..random.usize(1..3)).rev() {
                let function = Function {
                    name: name(random),
                    module,
                    source: random.bool().then(|| name(random)),
                };
                let frame = Frame {
                    function: profile.functions.insert_full(function).0 as u32,
                    offset,
                    line: random.u32(..3),
                    is_inlined: inlined != 0,
                };
                frames.push(profile.frames.insert_full(frame).0 as u32);
            }
        }
        let root = frames[frames.len() - 1];
        if random.u8(..4) == 0 {
            let key = (owner, profile.frames[root as usize].function);
            *profile.traced.entry(key).or_default() += Traced {
                calls: random.u64(..3),
                instructions: random.u64(1..999),
            };
            *profile.traced_ns.entry(owner).or_default() += random.u64(1..999);
        }
        if random.u8(..4) == 0 {
            let called = |&&at: &&u32| !profile.frames[at as usize].is_inlined;
            let edge = Edge {
                measure: 0,
                owner,
                from: root,
                to: *frames.iter().find(called).unwrap(),
            };
            *profile.branches.entry(edge).or_default() += Taken {
                count: random.u64(4..9),
                predicted: random.u64(..3),
                mispredicted: random.u64(..3),
            };
        }
        let stack = Stack {
            owner,
            frames,
            truncated: random.bool(),
            state: State::ALL[random.usize(..8).saturating_sub(4)],
            ..Stack::default()
        };
        *profile.stacks.entry(stack).or_default() += Weight {
            samples: random.u64(1..9),
            period: random.u64(..1 << 40),
        };
    }
    profile.totals.lost = random.u64(..3);
    profile.totals.truncated[1] = random.u64(..3);
    profile.totals.trace.skip(Skip::ALL[0], random.usize(..3));
    (profile.totals.trace).add_errors(TraceError::ALL[1], random.u64(..3));
    profile
}

/// What a profile says, without its indices.
pub fn meaning(profile: &Profile) -> BTreeSet<String> {
    let owner = |at: u32| &profile.owners[at as usize];
    let function = |at: u32| (profile.function(at), &profile.functions[at as usize].source);
    let frame = |&at: &u32| {
        let frame = profile.frames[at as usize];
        let place = (frame.offset, frame.line, frame.is_inlined);
        (function(frame.function), place)
    };
    let stacks = profile.stacks.iter().map(|(stack, weight)| {
        let frames = Vec::from_iter(stack.frames.iter().map(frame));
        let of = (
            &profile.measures[stack.measure as usize],
            owner(stack.owner),
        );
        format!("{:?}", (of, frames, stack.truncated, stack.state, weight))
    });
    let traced = (profile.traced.iter())
        .map(|(key, traced)| format!("{:?}", (owner(key.0), function(key.1), traced)));
    let times = (profile.traced_ns.iter()).map(|(&of, time)| format!("{:?}", (owner(of), time)));
    let branches = profile.branches.iter().map(|(edge, taken)| {
        let ends = [&edge.from, &edge.to].map(frame);
        format!("{:?}", (owner(edge.owner), ends, taken))
    });
    let all = stacks.chain(traced).chain(times).chain(branches);
    all.chain([format!("{:?}", profile.totals)]).collect()
}

fn written(profile: &Profile) -> Vec<u8> {
    let mut file = Vec::new();
    write(profile, &About::default(), &mut file).unwrap();
    file
}

fn unpacked(file: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    (flate2::read::GzDecoder::new(file).read_to_end(&mut bytes)).unwrap();
    bytes
}

#[test]
fn reading_files_is_as_absorbing_their_profiles() {
    let mut random = Rng::with_seed(1);
    for round in 0..200 {
        let (mut expected, mut found) = (Profile::default(), Profile::default());
        let keep = |owner: &Owner| round % 2 == 0 || owner.pid == 1;
        let selection = Selection {
            owner: &|owner| keep(&owner).then_some(owner),
            addresses: true,
        };
        for event in ["cpu-clock", "cycles", "cpu-clock"] {
            let profile = random_profile(&mut random, event, 20);
            expected.absorb(&profile, false, keep);
            read(&written(&profile), selection, &mut found).unwrap();
        }
        assert_eq!(meaning(&found), meaning(&expected));
        assert_eq!(found.functions.len(), expected.functions.len());
    }
}

#[test]
fn waits_are_never_cpu_time() {
    let profile = random_profile(&mut Rng::with_seed(2), "cpu-clock", 200);
    let message = Encoded::decode(&unpacked(&written(&profile))[..]).unwrap();
    let string = |index: i64| message.string_table[index as usize].as_str();
    for state in State::ALL {
        let has_state = |label: &schema::Label| {
            (string(label.key), string(label.str)) == ("state", state.name())
        };
        let sum = |kind: &str| {
            let mut types = message.sample_type.iter();
            let column = types.position(|at| string(at.r#type) == kind).unwrap();
            let samples = message.sample.iter();
            let samples = samples.filter(|sample| sample.label.iter().any(has_state));
            samples.map(|sample| sample.value[column]).sum::<i64>() as u64
        };
        let stacks = profile.stacks.iter().filter(|(at, _)| at.state == state);
        let time: u64 = stacks.map(|(_, weight)| weight.period).sum();
        assert_ne!(time, 0);
        let expected = match state {
            State::Running => (time, 0),
            _ => (0, time),
        };
        assert_eq!((sum("cpu"), sum("off_cpu")), expected);
    }
}

#[test]
fn a_damaged_file_adds_all_or_nothing() {
    let mut random = Rng::with_seed(3);
    let mut refused = 0;
    for _ in 0..1000 {
        let mut bytes = unpacked(&written(&random_profile(&mut random, "cpu-clock", 4)));
        let at = random.usize(..bytes.len());
        bytes[at] = random.u8(..);
        let mut gzip = GzEncoder::new(Vec::new(), Compression::none());
        gzip.write_all(&bytes).unwrap();
        let mut profile = Profile::default();
        if read(&gzip.finish().unwrap(), Selection::ALL, &mut profile).is_err() {
            refused += 1;
            assert_eq!(meaning(&profile), meaning(&Profile::default()));
        }
        // Every index must be good.
        meaning(&profile);
    }
    assert!(refused > 300, "{refused}");
}

#[test]
fn spe_counts_are_scaled_by_the_period_and_come_back() {
    let mut profile = random_profile(&mut Rng::with_seed(3), "spe", 1);
    let (mut stack, _) = profile.stacks.pop().unwrap();
    stack.state = State::Running;
    let (counts, period) = ([900, 9, 7, 800, 5, 4, 3, 2, 1], 9 * 4096);
    let operations = crate::profile::Operations { counts, period };
    profile.operations.insert(stack.clone(), operations);
    profile.stacks.insert(stack, Weight { samples: 9, period });
    profile.totals.spe_losses.get_or_insert_default()[crate::record::spe::Loss::Unowned] = 6;

    let file = written(&profile);
    let message = Encoded::decode(&unpacked(&file)[..]).unwrap();
    let types = message.sample_type.iter();
    let types = types.map(|kind| &message.string_table[kind.r#type as usize]);
    let values = Vec::from_iter(types.zip(&message.sample[0].value));
    for ((name, _), count) in crate::profile::Operations::COUNTS.iter().zip(counts) {
        assert!(values.contains(&(&format!("spe_{name}"), &(count as i64 * 4096))));
    }
    let mut found = Profile::default();
    read(&file, Selection::ALL, &mut found).unwrap();
    assert!(found.operations.values().eq([&operations]));
    assert_eq!(meaning(&found), meaning(&profile));
}
