use std::io::Read;

use prost::Message;

use super::*;
use crate::image::Module;
use crate::profile::{Frame, Function, Measure, Owner, Stack, Weight};
use crate::text::printable;

/// A profile of one thread, from stacks that are given root first. `sys_` functions are the kernel's.
fn profile(comm: &[u8], stacks: &[(&[&[u8]], bool, u64)]) -> Profile {
    let mut profile = Profile::default();
    profile.measures.insert(Measure {
        name: "cpu-clock".into(),
        counts_time: true,
    });
    profile.owners.insert(Owner {
        pid: 7,
        comm: printable(comm),
        workload: printable(comm),
        labels: [("unit".into(), "a.service".into())].into(),
        ..Default::default()
    });
    profile.modules.insert(Module {
        path: "/bin/app".into(),
        build_id: "abcd".into(),
        is_kernel: false,
        code_offset: 0,
    });
    profile.modules.insert(Module {
        path: "[kernel]".into(),
        build_id: "".into(),
        is_kernel: true,
        code_offset: 0,
    });
    for &(names, truncated, samples) in stacks {
        let frames = names.iter().rev().map(|name| {
            let function = Function {
                name: printable(name),
                module: name.starts_with(b"sys_").into(),
                ..Function::default()
            };
            let function = profile.functions.insert_full(function).0 as u32;
            profile
                .frames
                .insert_full(Frame {
                    function,
                    offset: 0x100 + u64::from(function),
                    ..Frame::default()
                })
                .0 as u32
        });
        let stack = Stack {
            measure: 0,
            owner: 0,
            frames: frames.collect(),
            truncated,
            ..Default::default()
        };
        profile.stacks.insert(
            stack,
            Weight {
                samples,
                period: samples * 10_000_000,
            },
        );
    }
    profile
}

fn recursive() -> Profile {
    profile(
        b"app",
        &[
            (&[b"main", b"walk", b"walk"], false, 3),
            (&[b"read", b"sys_read"], true, 1),
        ],
    )
}

fn written(format: Format, profile: &Profile) -> Vec<u8> {
    let mut out = Vec::new();
    format.write(profile, &About::default(), &mut out).unwrap();
    out
}

fn text(format: Format, profile: &Profile) -> String {
    String::from_utf8(written(format, profile)).unwrap()
}

#[test]
fn folded_marks_kernel_frames_and_cut_stacks() {
    assert_eq!(
        text(Format::Folded, &recursive()),
        "app;[truncated];read;sys_read_[k] 1\napp;main;walk;walk 3\n"
    );
}

#[test]
fn top_counts_a_recursive_function_once() {
    let expected = "4 samples of cpu-clock, 40.00ms of CPU time

   SELF   TOTAL   SAMPLES  FILE      FUNCTION
 75.00%  75.00%         3  app       walk
 25.00%  25.00%         1  [kernel]  sys_read
  0.00%  75.00%         0  app       main
  0.00%  25.00%         0  app       read
";
    assert_eq!(text(Format::Top, &recursive()), expected);
}

#[test]
fn pprof_has_leaf_first_stacks_with_build_ids_and_labels() {
    let mut bytes = Vec::new();
    flate2::read::GzDecoder::new(&written(Format::Pprof, &recursive())[..])
        .read_to_end(&mut bytes)
        .unwrap();
    let message = pprof::Encoded::decode(&bytes[..]).unwrap();
    let string = |index: i64| message.string_table[index as usize].as_str();
    let sample = &message.sample[1];
    let locations = sample
        .location_id
        .iter()
        .map(|&id| &message.location[id as usize - 1]);
    let names = locations
        .map(|location| string(message.function[location.line[0].function_id as usize - 1].name));
    assert_eq!(names.collect::<Vec<_>>(), ["sys_read", "read", TRUNCATED]);
    assert_eq!(sample.value, [1, 10_000_000]);
    for (key, text) in [("unit", "a.service"), ("workload", "app")] {
        let label = sample.label.iter().find(|label| string(label.key) == key);
        assert_eq!(string(label.unwrap().str), text);
    }
    assert_eq!(
        (string(sample.label[0].key), string(sample.label[0].str)),
        ("comm", "app")
    );
    assert_eq!(
        (string(message.mapping[0].build_id), message.period),
        ("abcd", 10_000_000)
    );
}

#[test]
fn any_name_stays_one_frame_of_text() {
    let pieces: [&[u8]; 12] = [
        b";",
        b"\n",
        b" ",
        b"7",
        b"#",
        b"<script>",
        b"&",
        b"\"",
        b"\xff",
        b"\x1b",
        b"a",
        b"]]>",
    ];
    let mut random = fastrand::Rng::with_seed(3);
    for _ in 0..200 {
        let mut name = || {
            (0..random.usize(1..5))
                .flat_map(|_| random.choice(pieces).unwrap())
                .copied()
                .collect::<Vec<_>>()
        };
        let profile = profile(&name(), &[(&[&name(), &name()], false, 5)]);
        let folded = text(Format::Folded, &profile);
        assert_eq!(
            (folded.lines().count(), folded.split(';').count()),
            (1, 3),
            "{folded}"
        );
        let svg = text(Format::Svg, &profile);
        assert_eq!(
            svg.matches("(5 samples, 100.00%)</title>").count(),
            3,
            "{folded}"
        );
        assert!(!svg.contains("<script>"), "{folded}");
    }
}

#[test]
fn the_extension_picks_the_format() {
    for (name, format) in [
        ("a.SVG", Format::Svg),
        ("a.b/cpu.pb.gz", Format::Pprof),
        ("a.b/out", Format::Top),
        ("x.folded", Format::Folded),
    ] {
        assert_eq!(Format::of(name.as_ref()).unwrap(), format);
    }
    assert!(Format::of("out.folded.gz".as_ref()).is_err());
}
