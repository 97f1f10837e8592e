//! The scopes that take in more than a test's own processes, which only a guest can try.

use anyhow::Result;
use tests::folded::Folded;
use tests::guest::{KERNELS, OLDEST, Outcome};

use crate::{on_kernel, scraped};

const SCRIPT: &str = r#"
mkdir -p /etc
echo user:x:1000:1000::/:/bin/sh > /etc/passwd
# One CPU stays idle.
taskset 2 alpha &
taskset 2 start-stop-daemon -S -c user -x /bin/beta & beta=$!
mkdir -p /sys/fs/cgroup/outer/inner
echo $beta > /sys/fs/cgroup/outer/inner/cgroup.procs

serve machine
await scrape machine 'profiler_samples_filtered_total{cause="idle"}' '> 0'
await scrape machine 'profiler_cpu_seconds_total{workload="alpha"}' '> 0.2'
await scrape machine 'profiler_cpu_seconds_total{workload="beta"}' '> 0.2'
stop

snapshot='profiler-agent snapshot --duration 700ms --format folded'
$snapshot -o pid --pid $beta
$snapshot -o comm --comm alpha
$snapshot -o uid --uid 1000
$snapshot -o cgroup --cgroup /sys/fs/cgroup/outer
$snapshot -o either --comm alpha --comm beta
$snapshot -o both --comm alpha --comm beta --uid 0

# In its namespace, alpha has the number that beta has outside.
unshare --pid --fork --mount-proc sh -ec "
    echo $((beta - 1)) > /proc/sys/kernel/ns_last_pid
    taskset 2 alpha &
    test \$! = $beta
    $snapshot -o namespace --pid $beta"
"#;

#[test]
fn each_scope_keeps_its_own_tasks_and_idle_is_dropped() -> Result<()> {
    let run = |kernel| on_kernel(kernel, |_| Ok(()), SCRIPT, check);
    [OLDEST].into_iter().chain(KERNELS).try_for_each(run)
}

fn check(outcome: &Outcome) -> Result<()> {
    let machine = scraped(outcome, "machine")?;
    assert!(!machine.mentions("swapper"), "{machine}");
    let rejected = machine.values("samples_filtered_total", "cause");
    assert!(rejected.into_iter().eq(["idle"]), "{machine}");

    for (name, expected) in [
        ("comm", &["alpha"][..]),
        ("pid", &["beta"]),
        ("uid", &["beta"]),
        ("cgroup", &["beta"]),
        ("either", &["alpha", "beta"]),
        ("both", &["alpha"]),
        ("namespace", &["alpha"]),
    ] {
        let folded = Folded(outcome.text(name)?);
        assert!(folded.comms().iter().eq(expected), "{name}: {folded}");
        for comm in expected {
            let stack = format!(";{comm}_main;{comm}_round;");
            assert!(folded.with(&stack) > 0, "{name}: {folded}");
        }
    }
    Ok(())
}
