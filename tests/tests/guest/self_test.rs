//! `doctor --self-test`, given a true trace of its function, wrong ones, none, and no PMU.

use anyhow::{Context, Result, ensure};
use object::{Object, ObjectSegment, ObjectSymbol};
use tests::generator::Log;
use tests::generator::pt::{self, Options};
use tests::guest::Root;
use tests::rig::agent;

use crate::{kernels, on_each_with};

/// Where Linux loads a position-independent program when addresses are not random.
const BASE: u64 = 0x5555_5555_4000;
/// The size of the test PMU's `struct segment`.
const RECORD_BYTES: usize = 512;

/// The test PMU picks a trace by the task's name, which is that of the link.
const SCRIPT: &str = r#"
echo 0 > /proc/sys/kernel/randomize_va_space
copy_aux=$(grep -m 1 ' perf_output_copy_aux$' /proc/kallsyms | cut -d ' ' -f 1)
cp /self-test/* /traces
rmmod test_pmu
self_test() { ln -s "$(which profiler-agent)" "/tmp/$1"; "/tmp/$1" doctor --self-test > "$1" || echo "status $?" >> "$1"; }
self_test no_pmu
insmod /test_pmu.ko copy_aux="0x$copy_aux" comms=true_path,wrong_path,alpha period_us=200
for name in true_path wrong_path alpha untraced; do self_test $name; done
"#;

/// Adds segments that hold two laps of the known function, and one and a half.
fn add_traces(root: &Root) -> Result<()> {
    let file = std::fs::read(agent())?;
    let is_begin_lap = |name: &str| name.contains("self_test9begin_lap");
    let program = object::File::parse(&file[..])?;
    let symbol = program
        .symbols()
        .find(|symbol| symbol.name().is_ok_and(is_begin_lap));
    let begin_lap = BASE + symbol.context("the agent has no `begin_lap`")?.address();

    // Without a PMU the command fails, but not before its warm-up.
    let path = agent().to_str().context("the path is not UTF-8")?;
    let log = Log::record_to_any_end(&[path, "doctor", "--self-test"])?;
    let code = &log.mappings[0];
    let mut segments = program.segments();
    let first = segments.find(|segment| segment.file_range().0 >= code.offset);
    let linked = first.context("the agent has no code")?.address() & !0xfff;
    let distance = (BASE + linked).wrapping_sub(code.start);
    let log = log.moved(distance);
    let laps = (0..)
        .zip(log.addresses())
        .filter(|(_, at)| *at == begin_lap);
    let laps: Vec<u64> = laps.map(|(number, _)| number).collect();
    ensure!(laps.len() > 4, "the log has {} laps", laps.len());

    for (name, end) in [
        ("true_path", laps[3]),
        ("wrong_path", laps[2].midpoint(laps[3])),
    ] {
        // From the call that begins a lap.
        let call = |lap: u64| {
            let starts = log.steps().scan(0, |count, (block, _)| {
                Some(std::mem::replace(
                    count,
                    *count + block.addresses.len() as u64,
                ))
            });
            starts.take_while(|start| *start < lap).last().unwrap_or(0)
        };
        let trace = pt::encode(&log.slice(call(laps[1])..call(end)), &Options::default());
        let tsc_header = trace.psbs[0].tsc_offset.context("no TSC")? - 1;
        let header = [trace.bytes.len(), tsc_header].map(|field| (field as u16).to_le_bytes());
        let mut record = [header.as_flattened(), &trace.bytes].concat();
        ensure!(record.len() <= RECORD_BYTES, "a segment outgrew its record");
        record.resize(RECORD_BYTES, 0);
        root.write(&format!("/self-test/{name}"), record)?;
    }
    Ok(())
}

#[test]
fn only_a_true_trace_passes() -> Result<()> {
    on_each_with(kernels(1), add_traces, SCRIPT, |outcome| {
        for (name, words) in [
            ("true_path", "known calls in their order"),
            ("wrong_path", "calls are out of order"),
            ("alpha", "does not fit this program's code"),
            ("untraced", "the hardware wrote no trace"),
            ("no_pmu", "nothing was traced: this machine has no Intel PT"),
        ] {
            let text = outcome.text(name)?;
            println!("{text}");
            let passes = name == "true_path";
            ensure!(text.contains(words), "{name}: {text}");
            ensure!(text.starts_with("yes") == passes && text.contains("status 1") != passes);
        }
        Ok(())
    })
}
