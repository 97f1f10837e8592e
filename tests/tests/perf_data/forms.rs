//! Byte orders, sizes of attr, and what cannot be read.

use std::process::Command;

use anyhow::Result;
use fastrand::Rng;
use profiler_agent::record::Record;
use tests::host::command;
use tests::rig::{output, require_programs};

use crate::writer::*;
use crate::{on_disk, open, records, samples};

/// A record of each kind that is read.
pub fn varied(is_big: bool) -> Recording {
    varied_with(is_big, true)
}

fn varied_with(is_big: bool, has_symbols: bool) -> Recording {
    let events = [("first", 7), ("second", 8)].map(|(name, id)| Event {
        name,
        id,
        sample_type: Event::default().sample_type | RAW | BRANCH_STACK | AUX,
        branch_type: 8,
        ..Event::default()
    });
    let (mut recording, random) = (Recording::of(&events), &mut Rng::with_seed(2));
    recording.records.is_big = is_big;
    let out = &mut recording.records;
    out.record(79, 0, |out| out.words(&[31, 1 << 30, 5]));
    out.record(69, 0, |out| out.words(&[2, 7, 0, 0, 6, 8, 1, 1, 6]));
    for time in 1..=20 {
        let (event, at) = (
            &events[time as usize % 2],
            &Sample::random(random, time * 1_000_000),
        );
        let task = [at.pid, at.tid];
        event.record(out, (7, 0), at, |out| {
            out.numbers(4, &[at.pid, 1, at.tid, 2]).words(&[at.time])
        });
        event.comm(out, at, &format!("task{time}"));
        event.record(out, (1, 2), at, |out| {
            out.numbers(4, &task).words(&[16, 32, 48]).text("/old")
        });
        event.record(out, (10, 2), at, |out| {
            out.numbers(4, &task)
                .words(&[at.ip & !0xfff, 0x1000, 0])
                .numbers(4, &[8, 1]);
            out.words(&[77, 3]).numbers(4, &[5, 2]).text("/bin/a")
        });
        event.record(out, (10, 2 | 1 << 14), at, |out| {
            out.numbers(4, &task)
                .words(&[64, 16, 0])
                .raw(&[20, 0, 0, 0])
                .raw(&Recording::BUILD_ID);
            out.numbers(4, &[5, 2]).text("/bin/b")
        });
        event.sample(out, at);
        event.record(out, (15, 1 << 13), at, |out| out.numbers(4, &[3, 4]));
        event.record(out, (2, 0), at, |out| out.words(&[event.id, time]));
        if has_symbols {
            event.record(out, (17, 0), at, |out| {
                out.words(&[!0xfff])
                    .numbers(4, &[64])
                    .numbers(2, &[1, time % 2])
                    .text("bpf")
            });
        }
        event.record(out, (20, 0), at, |out| {
            out.words(&[!0xff]).numbers(2, &[1, 3]).raw(&[1, 2, 3, 4])
        });
        event.record(out, (4, 0), at, |out| {
            out.numbers(4, &[at.pid, 1, at.tid, 2]).words(&[at.time])
        });
        out.record(68, 0, |out| out);
    }
    recording
}

#[test]
fn a_big_endian_file_says_what_its_little_endian_twin_does() -> Result<()> {
    let described = |bytes: &[u8]| -> Result<_> {
        let data = open(bytes)?;
        let origin = format!("{:?}", data.origin());
        let (records, ending) = records(data, |record| Some(format!("{record:?}")))?;
        Ok((origin, records, format!("{ending:?}")))
    };
    let (little, mut big) = (varied(false), varied(true));
    let expected = described(&little.file())?;
    assert!(expected.1.len() == 2 + 20 * 12 && expected.0.contains("x86_64"));
    assert_eq!(described(&big.pipe())?, described(&little.pipe())?);
    for is_32_bit in [false, true] {
        big.is_32_bit = is_32_bit;
        assert_eq!(described(&big.file())?, expected);
    }
    Ok(())
}

#[test]
fn perf_reads_the_same_from_a_big_endian_file() -> Result<()> {
    if !require_programs(&["perf"]) {
        return Ok(());
    }
    for (is_big, is_32_bit) in [(false, false), (true, false), (true, true)] {
        let bytes = Recording {
            is_32_bit,
            // perf does not swap `KSYMBOL` records.
            ..varied_with(is_big, false)
        }
        .file();
        let ours = samples(open(&bytes)?, |sample| {
            let (task, cpu, time) = (sample.task, sample.cpu.unwrap(), sample.time / 1000);
            let (period, name) = (sample.period, &sample.event.name);
            let start = format!(
                "task{} {}/{} [{cpu:03}] 0.{time:06}: {period} {name}:",
                time / 1000,
                task.pid,
                task.tid
            );
            [vec![start], crate::corpus::branches(sample)]
                .concat()
                .join(" ")
        })?;
        let file = on_disk(&bytes)?;
        let mut perf = Command::new("perf");
        perf.args([
            "script",
            "-G",
            "-F",
            "comm,pid,tid,cpu,time,period,event,brstack",
            "-i",
        ]);
        let script = output(perf.arg(file.path()))?;
        let theirs = script
            .lines()
            .map(|line| crate::corpus::words(line).join(" "));
        assert_eq!(ours, Vec::from_iter(theirs), "{is_big} {is_32_bit}");
    }
    Ok(())
}

fn one_sample(event: &Event, written_as: &Event) -> Recording {
    let mut recording = Recording::of(std::slice::from_ref(event));
    written_as.sample(&mut recording.records, &Sample::at(9));
    recording
}

#[test]
fn an_attr_may_have_any_size() -> Result<()> {
    for attr_size in (64..300).step_by(8) {
        let event = Event {
            attr_size,
            newer_settings: 1,
            ..Event::default()
        };
        let recording = one_sample(&event, &event);
        for bytes in [recording.file(), recording.pipe()] {
            assert_eq!(samples(open(&bytes)?, |sample| sample.time)?, [9]);
        }
    }
    Ok(())
}

#[test]
fn a_layout_that_cannot_be_known_is_an_error() -> Result<()> {
    let with = |change: fn(&mut Event)| {
        let mut event = Event::default();
        change(&mut event);
        event
    };
    let longer = with(|event| event.sample_type |= WEIGHT);
    let mut anonymous = one_sample(&with(|event| event.sample_type = IP), &longer);
    anonymous
        .events
        .push(with(|event| event.sample_type = TIME));
    let unknown = |change| one_sample(&with(change), &longer);
    for (recording, message) in [
        (
            unknown(|event| event.sample_type |= 1 << 40),
            "sample_type 0x10000000000",
        ),
        (
            unknown(|event| (event.sample_type, event.read_format) = (READ, 32)),
            "read_format 0x20",
        ),
        (
            unknown(|event| (event.sample_type, event.branch_type) = (BRANCH_STACK, 1 << 20)),
            "branch_sample_type",
        ),
        (
            unknown(|event| (event.attr_size, event.newer_settings) = (160, 1)),
            "does not know",
        ),
        (anonymous, "no IDs"),
    ] {
        for bytes in [recording.file(), recording.pipe()] {
            let ended = command("decode").arg(on_disk(&bytes)?.path()).output()?;
            let errors = String::from_utf8(ended.stderr)?;
            assert!(
                ended.status.code() == Some(1) && errors.contains(message),
                "{errors}"
            );
        }
    }
    Ok(())
}

#[test]
fn registers_of_other_machines_are_not_unwound() -> Result<()> {
    for (arch, registers, unwinds) in [
        (Some("x86_64"), X86_64_REGISTERS, true),
        (Some("x86_64"), 0x1c0, true),
        (Some("x86_64"), 0x3, false),
        (Some("aarch64"), (1 << 33) - 1, true),
        (Some("riscv64"), (1 << 32) - 1, false),
        (Some("ppc64le"), (1 << 45) - 1, false),
        (Some("armv7l"), 0xffff, false),
        (None, X86_64_REGISTERS, true),
        (None, (1 << 33) - 1, true),
        (None, (1 << 45) - 1, false),
        (None, 0xffff, false),
    ] {
        let event = Event {
            sample_type: IP | REGS_USER | STACK_USER,
            registers,
            ..Event::default()
        };
        let (mut recording, mut sample) =
            (Recording::of(std::slice::from_ref(&event)), Sample::at(1));
        (recording.arch, sample.stack) = (arch, vec![0; 64]);
        event.sample(&mut recording.records, &sample);
        let (found, ending) = records(open(&recording.file())?, |record| match record {
            Record::Sample(sample) => Some((
                sample.user_stack.rest.is_some(),
                sample.user_stack.frames.len(),
            )),
            _ => None,
        })?;
        assert_eq!(
            found,
            [(unwinds, usize::from(!unwinds))],
            "{arch:?} {registers:#x}"
        );
        assert_eq!(ending.foreign_registers, !unwinds);
    }
    Ok(())
}
