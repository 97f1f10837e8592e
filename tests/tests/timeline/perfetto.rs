//! Our files, as Perfetto's protobuf definitions and its trace processor read them.

use std::path::Path;
use std::process::Command;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use profiler_agent::image::Module;
use profiler_agent::output::{About, Format};
use profiler_agent::profile::{
    Frame, Function, Measure, Owner, Profile, SlowCall, Span, Stack, State,
};
use serde_json::{Value, json};
use tests::generator::layout::{self, Sampling, Spacing};
use tests::generator::pt::Options;
use tests::{host, rig};
use xtask::perfetto::folder;
use xtask::setup::PYTHON;

use crate::calls::nested;

const COMPLAINTS: &str = "select name from stats where value > 0 and severity != 'info'";

fn has_perfetto() -> bool {
    let is_there = folder().exists();
    rig::require_programs(&[PYTHON, "node"])
        && rig::require(is_there, "Perfetto, which `cargo xtask test` installs")
}

/// What `query.py` prints.
fn read(file: &Path, queries: &[&str]) -> Result<Vec<Value>> {
    let mut python = Command::new(PYTHON);
    python.env("PYTHONPATH", folder());
    python.arg(rig::workspace().join("tests/tests/timeline/query.py"));
    Ok(serde_json::from_str(&rig::output(
        python.arg(file).args(queries),
    )?)?)
}

/// The rows of each query. The trace processor must find nothing wrong with the file.
fn query<const N: usize>(file: &Path, queries: [&str; N]) -> Result<[Value; N]> {
    let mut tables = read(file, &[&queries[..], &[COMPLAINTS]].concat())?;
    assert_eq!(tables.pop(), Some(json!([])));
    tables.try_into().ok().context("a result is missing")
}

/// A call of 3 ms that computes, waits for a lock and computes again, one that overlaps it, and
/// one that waited on another thread.
fn slow_call() -> Profile {
    let mut profile = Profile::default();
    profile.measures.insert(Measure {
        name: "cpu-clock".into(),
        counts_time: true,
    });
    profile.owners.insert(Owner {
        pid: 7,
        comm: "worker".into(),
        process: "server".into(),
        ..Owner::default()
    });
    profile.modules.insert(Module {
        path: "/bin/server".into(),
        build_id: "ab12".into(),
        is_kernel: false,
        code_offset: 0,
    });
    let mut stack = |path: &str, state| {
        let frames = path.rsplit(';').map(|name| {
            let function = Function {
                name: name.into(),
                ..Function::default()
            };
            let function = profile.functions.insert_full(function).0 as u32;
            let frame = Frame {
                function,
                offset: function.into(),
                ..Frame::default()
            };
            profile.frames.insert_full(frame).0 as u32
        });
        Stack {
            frames: frames.collect(),
            truncated: !path.starts_with("main"),
            state,
            ..Stack::default()
        }
    };
    let locking = "main;handle;lock;[blocked: futex]";
    let spans = [
        (1100, 250, "main;handle;parse", State::Running),
        (1350, 250, "main;handle;parse", State::Running),
        (1500, 500, locking, State::Blocked),
        (2000, 1500, locking, State::Blocked),
        (3500, 100, "main;handle;lock;[runnable]", State::Runnable),
        (3650, 250, "main;handle;reply", State::Running),
        (3900, 250, "main;handle;reply", State::Running),
        (9000, 250, "späť", State::Running),
        (20500, 1000, "main;handle;[blocked: read]", State::Blocked),
    ];
    let spans = spans.map(|(start, period, path, state)| Span {
        start: start * 1000,
        period: period * 1000,
        tid: if start < 20000 { 8 } else { 9 },
        stack: stack(path, state),
    });
    let call = |start| SlowCall {
        trigger: "handle".into(),
        start,
        end: start + 3_000_000,
        ended_at: UNIX_EPOCH + Duration::from_secs(1_800_000_000),
        tid: 8,
        stack: stack("main;handle", State::Running),
        samples: 4,
        traced_ns: 0,
    };
    profile.timeline.slow = [1_000_000, 3_990_000, 20_000_000].map(call).into();
    profile.timeline.spans = spans.into();
    profile
}

#[test]
fn a_slow_call_shows_where_its_time_went() -> Result<()> {
    if !has_perfetto() {
        return Ok(());
    }
    // As captures are merged.
    let (mut profile, mut file) = (Profile::default(), tempfile::NamedTempFile::new()?);
    profile.absorb(&slow_call(), true, |_| true);
    Format::Perfetto.write(&profile, &About::default(), &mut file)?;

    let packets = read(file.path(), &[])?;
    let samples = packets.iter().filter(|it| it["perfSample"]["tid"] == 8);
    assert_eq!(samples.count(), 5);
    let [slices, arguments, samples] = query(
        file.path(),
        [
            "select category, name, ts / 1000 as at, dur / 1000 as us from slice order by category, ts, depth, name",
            "select key, display_value from slice join args using (arg_set_id)
             where ts in (1000000, 1500000) and key glob 'debug.*' order by ts, key",
            "select ts / 1000 as at, frame.name as leaf, depth, thread.name as thread, process.name as process
             from perf_sample join thread using (utid) join process using (upid)
             join stack_profile_callsite as site on callsite_id = site.id
             join stack_profile_frame as frame on frame_id = frame.id order by ts",
        ],
    )?;
    let expected = json!([
        ["overview", "handle", 1000, 3000],
        ["overview", "worker 8", 1000, 3000],
        ["overview", "parse", 1000, 500],
        ["overview", "lock", 1500, 2100],
        ["overview", "[blocked: futex]", 1500, 2000],
        ["overview", "[runnable]", 3500, 100],
        ["overview", "reply", 3600, 400],
        ["overview", "handle", 20000, 3000],
        ["overview", "worker 8", 20000, 3000],
        ["overview", "[blocked: read]", 20500, 1000],
        ["slow", "handle", 1000, 3000],
        ["slow", "handle", 3990, 3000],
        ["slow", "handle", 20000, 3000],
        ["stack", "main", 1000, 3000],
        ["stack", "handle", 1000, 3000],
        ["stack", "parse", 1000, 500],
        ["stack", "lock", 1500, 2100],
        ["stack", "[blocked: futex]", 1500, 2000],
        ["stack", "[runnable]", 3500, 100],
        ["stack", "reply", 3600, 400],
        ["stack", "[truncated]", 8875, 250],
        ["stack", "späť", 8875, 250],
        ["stack", "main", 20500, 1000],
        ["stack", "handle", 20500, 1000],
        ["stack", "[blocked: read]", 20500, 1000],
        ["wait", "blocked: futex", 1500, 2000],
        ["wait", "runnable", 3500, 100],
        ["wait", "blocked: read", 20500, 1000],
    ]);
    assert_eq!(slices, expected);
    let expected = json!([
        ["debug.blocked_ns", "2000000"],
        ["debug.ended_at", "2027-01-15T08:00:00.000000Z"],
        ["debug.runnable_ns", "100000"],
        ["debug.samples", "4"],
        ["debug.stack[0]", "handle"],
        ["debug.stack[1]", "main"],
        ["debug.throttled_ns", "0"],
        ["debug.traced_ns", "0"],
        ["debug.stack[0]", "[blocked: futex]"],
        ["debug.stack[1]", "lock"],
        ["debug.stack[2]", "handle"],
        ["debug.stack[3]", "main"],
        ["debug.state", "blocked"],
    ]);
    assert_eq!(arguments, expected);
    assert_eq!(samples[0], json!([1100, "parse", 2, "worker", "server"]));
    assert_eq!(samples[4], json!([9000, "späť", 1, "worker", "server"]));
    Ok(())
}

#[test]
fn decode_writes_each_traced_call_as_a_slice() -> Result<()> {
    let Some((log, _)) = nested()?.filter(|_| has_perfetto()) else {
        return Ok(());
    };
    let options = Options {
        mtc: true,
        ..Options::default()
    };
    let sampling = Sampling {
        size: 4096,
        spacing: Spacing::Mixed,
    };
    let capture = layout::thread_samples_with_stacks(&log, &options, sampling);
    let (data, folder) = (capture.save()?, tempfile::tempdir()?);
    let file = folder.path().join("calls.perfetto-trace");
    rig::output(host::command("decode -o").arg(&file).arg(&data))?;

    let [slices, samples] = query(
        &file,
        [
            "select name, depth, ts, dur, category = 'cut_call' as cut from slice
             where category glob '*call' order by id",
            "select count(callsite_id) as count from perf_sample",
        ],
    )?;
    let mut profile = crate::timeline(&capture)?;
    let (calls, rows) = (
        &profile.timeline.calls,
        slices.as_array().context("no rows")?,
    );
    assert_eq!(rows.len(), calls.len());
    for (row, call) in rows.iter().zip(calls) {
        let is_cut = u8::from(call.is_cut_at_start || call.is_cut_at_end);
        let expected = json!([profile.function(call.function).0, call.depth, is_cut]);
        assert_eq!(json!([row[0], row[1], row[4]]), expected);
        // A slice lasts at least a nanosecond.
        let is_near =
            |at: usize, time: u64| row[at].as_u64().is_some_and(|it| it.abs_diff(time) < 2);
        ensure!(
            is_near(2, call.start) && is_near(3, call.end - call.start),
            "{row} {call:?}"
        );
    }
    assert_eq!(samples, json!([[capture.samples.len()]]));

    // Captures that share trace show it once.
    profile.timeline.calls.retain(|call| call.end > call.start);
    let write = |profile: &Profile| -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        Format::Perfetto.write(profile, &About::default(), &mut bytes)?;
        Ok(bytes)
    };
    let once = write(&profile)?;
    profile.timeline.calls.extend_from_within(..);
    ensure!(write(&profile)? == once);
    Ok(())
}

#[test]
fn a_snapshot_has_its_samples_with_inlined_functions() -> Result<()> {
    if !host::require_sampling() || !has_perfetto() {
        return Ok(());
    }
    let program = host::workload("named", &["-O2", "-g"])?;
    let folder = tempfile::tempdir()?;
    let file = folder.path().join("live.pftrace");
    let mut snapshot = host::command("snapshot --trace off -F 997 -d 1s --inline -o");
    rig::output(snapshot.arg(&file).arg("--").arg(program))?;
    let [names, counts] = query(
        &file,
        [
            "select name from slice group by name order by sum(dur) desc",
            "select count(callsite_id) as samples, (select sum(dur) from slice where depth = 0) as ns
             from perf_sample",
        ],
    )?;
    let names = names.as_array().context("no rows")?;
    for name in ["outer", "middle", "inner"] {
        ensure!(names.contains(&json!([name])), "{name} in {names:?}");
    }
    let [samples, drawn] = [0, 1].map(|column| counts[0][column].as_f64().unwrap_or(0.0));
    let periods = drawn * 997e-9;
    ensure!(
        samples > 0.0 && (0.5..1.5).contains(&(periods / samples)),
        "{counts}"
    );
    Ok(())
}
