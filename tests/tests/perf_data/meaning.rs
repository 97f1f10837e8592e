//! Records that mean something only together with others.

use anyhow::Result;
use profiler_agent::record::Record;
use profiler_agent::unwind::End;
use tests::host::{command, folded};

use crate::writer::*;
use crate::{numbers, on_disk, open, records, samples};

const KERNEL: u64 = 0xffff_ffff_8100_0000;

fn in_kernel(time: u64, tid: u64, chain: &[u64]) -> Sample {
    Sample {
        ip: KERNEL,
        tid,
        chain: chain.to_vec(),
        ..Sample::at(time)
    }
}

#[test]
fn deferred_frames_join_the_samples_of_their_stay_in_the_kernel() -> Result<()> {
    let event = Event {
        flags: SAMPLE_ID_ALL | 1 << 38,
        ..Event::default()
    };
    for is_big in [false, true] {
        let mut recording = Recording::of(std::slice::from_ref(&event));
        let out = &mut recording.records;
        out.is_big = is_big;
        for (time, tid, cookie) in [(1, 6, 60), (2, 7, 70), (3, 6, 60), (4, 8, 80), (5, 7, 71)] {
            event.sample(
                out,
                &in_kernel(time, tid, &[IN_KERNEL, KERNEL, -640i64 as u64, cookie]),
            );
            out.record(68, 0, |out| out);
        }
        for (time, tid, cookie) in [(6, 6, 60), (7, 7, 71)] {
            event.record(out, (22, 0), &in_kernel(time, tid, &[]), |out| {
                out.words(&[cookie, 2, cookie, 1])
            });
        }
        let mut found = samples(open(&recording.file())?, |sample| {
            assert_eq!(numbers(sample.kernel_stack), [KERNEL]);
            (
                sample.time,
                numbers(sample.user_stack.frames),
                sample.user_stack.end,
            )
        })?;
        found.sort_by_key(|(time, ..)| *time);
        let (whole, lost) = (
            |time, leaf| (time, vec![leaf, 1], None),
            |time| (time, vec![], Some(End::Unreadable)),
        );
        assert_eq!(
            found,
            [whole(1, 60), lost(2), whole(3, 60), lost(4), whole(5, 71)]
        );
    }
    Ok(())
}

#[test]
fn a_callchain_without_markers_is_split_by_address() -> Result<()> {
    let mut recording = Recording::of(&[Event::default()]);
    let user = Sample {
        chain: vec![0x1000, 0x2000],
        ..Sample::at(2)
    };
    for sample in [in_kernel(1, 6, &[KERNEL, KERNEL + 1, 0x3000]), user] {
        Event::default().sample(&mut recording.records, &sample);
    }
    let found = samples(open(&recording.file())?, |sample| {
        [sample.kernel_stack, sample.user_stack.frames].map(numbers)
    })?;
    assert_eq!(
        found,
        [
            [vec![KERNEL, KERNEL + 1], vec![0x3000]],
            [vec![], vec![0x1000, 0x2000]]
        ]
    );
    Ok(())
}

#[test]
fn each_member_of_a_group_is_weighed_by_what_it_gained() -> Result<()> {
    for read_format in [12, 31] {
        let events = [("leader", 1), ("member", 2)].map(|(name, id)| Event {
            name,
            id,
            sample_type: Event::default().sample_type | READ,
            read_format,
            ..Event::default()
        });
        let mut recording = Recording::of(&events);
        for (time, leader, member) in [(1, 100, 5), (2, 210, 5), (3, 300, 12)] {
            let mut sample = Sample::at(time);
            sample.counters = vec![(1, leader), (2, member)];
            events[0].sample(&mut recording.records, &sample);
        }
        let mut data = open(&recording.file())?;
        data.split_groups();
        let found = samples(data, |sample| {
            format!("{} {}", sample.event.name, sample.period)
        })?;
        assert_eq!(
            found,
            [
                "leader 100",
                "member 5",
                "leader 110",
                "leader 90",
                "member 7"
            ]
        );
    }
    Ok(())
}

#[test]
fn a_loss_is_counted_once() -> Result<()> {
    let event = Event {
        read_format: 4 | 16,
        ..Event::default()
    };
    for (total, expected) in [(10, 13), (15, 18)] {
        let mut recording = Recording::of(std::slice::from_ref(&event));
        let out = &mut recording.records;
        event.record(out, (2, 0), &Sample::at(1), |out| {
            out.words(&[event.id, 10])
        });
        // The hardware's, then perf's total for the event, then what its filter rejected.
        for (misc, time, count) in [(0, 2, 3), (0, 0, total), (1 << 15, 0, 100)] {
            event.record(out, (13, misc), &Sample::at(time), |out| {
                out.words(&[count])
            });
        }
        let (lost, _) = records(open(&recording.file())?, |record| match record {
            Record::Lost(count) => Some(count),
            _ => None,
        })?;
        assert_eq!(lost.iter().sum::<u64>(), expected);
    }
    Ok(())
}

#[test]
fn both_forms_of_id_index_route_a_sample_to_its_queue() -> Result<()> {
    const NONE: u64 = u64::MAX;
    let events = [1, 2].map(|id| Event {
        id,
        sample_type: IDENTIFIER | TIME | AUX,
        ..Event::default()
    });
    let (per_cpu, per_thread) = (Some((4, Some(3), None)), Some((5, None, Some(9))));
    for (machines, expected) in [
        (&[][..], [per_cpu, per_thread]),
        (&[0, NONE, 0, NONE], [per_cpu, per_thread]),
        (&[0, NONE, 1234, 0], [per_cpu, None]),
    ] {
        let (mut recording, mut sample) = (Recording::of(&events), Sample::at(1));
        sample.aux = vec![1; 8];
        let out = &mut recording.records;
        out.record(69, 0, |out| {
            out.words(&[2, 1, 4, 3, NONE, 2, 5, NONE, 9])
                .words(machines)
        });
        events.iter().for_each(|event| event.sample(out, &sample));
        let found = samples(open(&recording.file())?, |sample| {
            sample
                .snapshot?
                .queue
                .map(|queue| (queue.index, queue.cpu, queue.tid))
        })?;
        assert_eq!(found, expected);
    }
    Ok(())
}

/// The first event has one sample, the second two, and so on.
fn named(names: &[&'static str]) -> Recording {
    let events = names.iter().zip(1..).map(|(name, id)| Event {
        name,
        id,
        config: (0, id),
        ..Event::default()
    });
    let mut recording = Recording::of(&Vec::from_iter(events));
    for event in &recording.events {
        (0..event.id).for_each(|time| event.sample(&mut recording.records, &Sample::at(time)));
    }
    recording
}

#[test]
fn every_event_has_a_name_of_its_own() -> Result<()> {
    let mut recording = named(&["same", "same", "", "old"]);
    recording
        .records
        .record(78, 0, |out| out.words(&[2, 4]).text("new"));
    for bytes in [recording.file(), recording.pipe()] {
        let mut names = samples(open(&bytes)?, |sample| sample.event.name.to_string())?;
        names.truncate(4);
        assert_eq!(names, ["same", "same#2", "cache-misses", "new"]);
    }
    Ok(())
}

#[test]
fn events_are_never_mixed_or_left_out_in_silence() -> Result<()> {
    let file = on_disk(
        &named(&[
            "faults:u",
            "faults:k",
            "cpu_atom/cycles/",
            "cpu_core/cycles/",
        ])
        .file(),
    )?;
    let decode = |flags: &str| {
        let mut decode = command(&format!("decode -f folded {flags}"));
        decode.arg(file.path());
        decode
    };
    for (flags, count, message) in [
        (
            "",
            4,
            "cpu_atom/cycles/ (3), cpu_core/cycles/ (4), and --event cycles adds up",
        ),
        (
            "--event cycles",
            7,
            "adding up cpu_atom/cycles/ (3), cpu_core/cycles/ (4)",
        ),
        ("--event cpu_atom/cycles/", 3, ""),
        ("--event faults:k", 2, ""),
    ] {
        assert_eq!(folded(&mut decode(flags))?.with(""), count);
        let errors = String::from_utf8(decode(flags).output()?.stderr)?;
        assert!(errors.contains(message), "{errors}");
    }
    let error = folded(&mut decode("--event faults")).err().unwrap();
    assert!(
        error
            .to_string()
            .contains("could be any of faults:u (1), faults:k (2)")
    );
    Ok(())
}
