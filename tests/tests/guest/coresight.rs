//! Live CoreSight. The guest is x86: its tasks map an A64 program, whose trace the test PMU replays.

use std::collections::{BTreeSet, HashMap};

use anyhow::Result;
use tests::generator::Branch;
use tests::guest::{KERNELS, Kernel, Outcome, a64_logs, install_a64_traces};
use tests::host::command;
use tests::reference::{perf, same};
use tests::rig::{output, require_programs};
use tests::scrape::Scrape;

use crate::{on_kernel, scraped};

const PRELUDE: &str = r#"
trap '[ $? = 0 ] || grep -sE "^profiler_(trace|samples)_" ./*.prom || true' EXIT
coresight() { rmmod test_pmu; insmod /test_pmu.ko comms=alpha,beta cs_etm=1 raw_cpus=$1; }

# Each CPU gets a thread of the scope, and one that is not and runs the other's code. They are
# stopped while an agent starts, which would else take many times as long.
start_threads() {
    taskset 1 alpha & alpha=$!
    taskset 2 beta & beta=$!
    taskset 1 beta & all="$alpha $beta $!"
    taskset 2 alpha & all="$all $!"
    for thread in $all; do await grep -q "traced" /proc/$thread/maps; done
    kill -STOP $all
    echo $alpha $beta > threads
}

# Records for longer and longer, until both threads have trace.
record_both() {
    for seconds in 1 4 16; do
        profiler-agent snapshot --pid $alpha --pid $beta --trace on -d 1h -o both.data 2> /dev/null & agent=$!
        await sh -c "grep -qs rings /proc/$agent/task/*/comm"
        kill -CONT $all; sleep $seconds; kill -STOP $all
        stop
        profiler-agent decode both.data > both.top
        grep -q alpha_leaf both.top && grep -q beta_leaf both.top && break
    done
}
"#;

/// CPU 0 writes frames, and CPU 1 raw trace.
const MIXED: &str = r#"
coresight 2
start_threads
serve mixed --pid $alpha --pid $beta --trace-window 2s --trace-period 2100ms
kill -CONT $all
has_both() {
    scrape mixed 'profiler_trace_skipped_bytes_total{cause="not_sampled"}' '> 0' &&
        scrape mixed 'profiler_trace_calls_total{function="alpha_round"' '>= 20' &&
        scrape mixed 'profiler_trace_calls_total{function="beta_round"' '>= 20'
}
await has_both
kill -STOP $all
stop
record_both
"#;

/// Both CPUs write to one sink. Then tasks of containers keep the kernel from tracing context IDs.
const SHARED: &str = r#"
coresight 0
start_threads
record_both
profiler-agent doctor > doctor

coresight 2
taskset -p 1 $$
serve contained --comm alpha --trace on
taskset 2 unshare -p -f alpha &
await scrape before 'profiler_trace_skipped_bytes_total{cause="no_context"}' '> 0'
calls=$(awk '/^profiler_trace_calls/ { sum += $2 } END { print sum }' before.prom)
await scrape alone profiler_trace_calls_total "> $calls + 200"
taskset 2 unshare -p -f beta &
await scrape before 'profiler_samples_filtered_total{cause="comm"}' '> 0'
skipped=$(awk '/^profiler_trace_skipped/ { sum += $2 } END { print sum }' before.prom)
await scrape contained profiler_trace_skipped_bytes_total "> $skipped + 20000"
stop
"#;

fn in_guest(
    kernel: Kernel,
    script: &str,
    check: impl FnOnce(&Outcome) -> Result<()>,
) -> Result<()> {
    if !require_programs(&["perf", "qemu-aarch64", xtask::arm64::GCC]) {
        return Ok(());
    }
    on_kernel(
        kernel,
        install_a64_traces,
        &[PRELUDE, script].concat(),
        check,
    )
}

/// Linux 6.12 reports trace IDs.
#[test]
fn a_framed_and_a_raw_cpu_are_decoded_together_and_perf_decodes_our_file() -> Result<()> {
    in_guest(KERNELS[1], MIXED, |outcome| {
        check_metrics(&scraped(outcome, "mixed")?, &["alpha", "beta"]);
        check_file(outcome, "both.data")
    })
}

/// Linux 6.1 has fixed trace IDs.
#[test]
fn trace_goes_to_its_own_thread_with_a_shared_sink_and_without_context_ids() -> Result<()> {
    in_guest(KERNELS[0], SHARED, |outcome| {
        check_metrics(&scraped(outcome, "contained")?, &["alpha"]);
        let doctor = outcome.text("doctor")?;
        assert!(doctor.contains("CoreSight is free"), "{doctor}");
        check_file(outcome, "both.data")
    })
}

fn check_metrics(scrape: &Scrape, modes: &[&str]) {
    let functions = |mode| ["leaf", "round", "step"].map(|name| format!("{mode}_{name}"));
    let called = scrape.values("trace_calls_total", "function");
    assert!(
        called.into_iter().eq(modes.iter().flat_map(functions)),
        "{scrape}"
    );
    let series = scrape.0.lines();
    for line in series.filter(|line| line.starts_with("profiler_trace_")) {
        assert!(!line.contains("alpha") || !line.contains("beta"), "{line}");
    }
    for mode in modes {
        let [leaf, _, step] = functions(mode).map(|name| scrape.sum("trace_calls_total", &name));
        assert!((leaf / step - 2.0).abs() < 0.2, "{scrape}");
        assert!(scrape.sum("trace_seconds_total", mode) > 0.0, "{scrape}");
    }
    assert_eq!(scrape.sum("trace_errors_total", ""), 0.0, "{scrape}");
}

fn check_file(outcome: &Outcome, name: &str) -> Result<()> {
    let file = outcome.path(name);
    let ours = output(command("decode -f branches").arg(&file))?;
    let ours = by_thread(ours.lines().map(|line| (line, line.split(' ').nth(3))))?;
    // Samples are listed too, under their own event's name.
    let perfs = perf::script(&file, "--itrace=b", "event,tid,ip,addr")?.replace("=>", "");
    let perfs = perfs.lines().filter(|line| line.contains("branches"));
    let perfs = perfs.filter_map(|line| line.rsplit_once(':'));
    let perfs = by_thread(perfs.map(|(start, branch)| (branch, start.split_whitespace().next())))?;
    let threads = outcome.text("threads")?;
    let threads = threads.split_whitespace().map(str::parse);
    let threads = threads.collect::<Result<Vec<u32>, _>>()?;
    assert_eq!((ours.len(), perfs.len()), (2, 2), "{name}");
    for (thread, log) in threads.into_iter().zip(a64_logs()?) {
        let ours = &ours[&thread];
        same(ours, &perfs[&thread])?;
        assert!(ours.len() > 100, "{name}");

        let (ran, taken): (BTreeSet<_>, BTreeSet<_>) =
            (log.addresses().collect(), log.branches().collect());
        for &(from, to) in ours {
            let is_true = taken.contains(&(from, to)) || from == 0 && ran.contains(&to);
            assert!(is_true, "{name}: {from:x} {to:x}");
        }
    }
    Ok(())
}

/// Takes each branch with its thread. Stops of tracing are left out: perf gives the last
/// instruction that ran, and we the one that did not.
fn by_thread<'a>(
    lines: impl Iterator<Item = (&'a str, Option<&'a str>)>,
) -> Result<HashMap<u32, Vec<Branch>>> {
    let mut threads = HashMap::<_, Vec<_>>::new();
    for (branch, thread) in lines {
        let branches = threads
            .entry(thread.unwrap_or_default().parse()?)
            .or_default();
        branches.extend(Some(perf::parse_branch(branch)?).filter(|&(_, to)| to != 0));
    }
    Ok(threads)
}
