//! The agent as a service: as an ordinary user, and beside a `snapshot` that wants its trace PMU.

use anyhow::{Context, Result};
use tests::folded::Folded;
use tests::guest::{KERNELS, Root};
use tests::host::workload;
use tests::rig::{require_programs, workspace};

use crate::{on_kernel, scraped};

const AS_A_USER: &str = r#"
mkdir -p /tmp/private /sys/fs/cgroup/shop.service /var/lib/profiler-agent
chown 900 /var/lib/profiler-agent
# Another user's program, which is deleted once it runs.
cp /bin/alpha /tmp/private/alpha
chown -R 1000 /tmp/private
chmod 700 /tmp/private
/bin/setpriv --reuid 1000 --regid 1000 --clear-groups /tmp/private/alpha & alpha=$!
await grep -q alpha /proc/$alpha/comm
rm /tmp/private/alpha
echo $alpha > /sys/fs/cgroup/shop.service/cgroup.procs
# The emulator has one thread, which the verifier needs for now.
kill -STOP $alpha
/bin/setpriv --reuid 1000 --regid 1000 --clear-groups ticker & ticker=$!

as_user() {
    local held=$1; shift
    exec /bin/setpriv --reuid 900 --regid 900 --clear-groups --no-new-privs \
        --bounding-set -all,$held --inh-caps $held --ambient-caps $held profiler-agent "$@"
}
ulimit -l 64
# Debian's default asks for the unit's last capability, and the kernel's own does not.
(as_user $capabilities,+sys_admin snapshot --pid $ticker --trace off --duration 100ms) > /dev/null 2> stock.agent
echo 2 > /proc/sys/kernel/perf_event_paranoid
echo 'sampling.trace = "on"' > /tmp/a.toml
as_user $capabilities run --listen 127.0.0.1:0 --uid 1000 --config /tmp/a.toml 2> user.agent & agent=$!
await serving_or_dead user.agent
url=$(grep -o 'http://.*/metrics' user.agent) || { cat user.agent; exit 1; }
grep '^Uid' /proc/$agent/status > identity
kill -CONT $alpha
await scrape user 'profiler_trace_calls_total{function="alpha_leaf"' '> 0'
wget -q -O live.pprof --header "Authorization: Bearer $(cat /var/lib/profiler-agent/token)" \
    "${url%/metrics}/debug/pprof/profile?seconds=1"
kill $alpha

cat > /tmp/a.toml <<END
[[trigger]]
when = "syscall:clock_nanosleep > 16ms"
[sampling]
trace = "off"
off_cpu = true
END
kill -HUP $agent
# On a busy host, the verifier alone outlasts `await`.
until grep -q ' settings"' user.agent; do sleep 1; done
await grep -q action=capture user.agent
await scrape reloaded profiler_off_cpu_seconds_total '> 0'
stop
profiler-agent snapshot --since 10m -o stored.folded
"#;

/// Those that the unit grants on every kernel, as `setpriv` takes them. The manual must list each.
fn capabilities() -> Result<String> {
    let read = |path| std::fs::read_to_string(workspace().join(path));
    let (unit, manual) = (
        read("deploy/profiler-agent.service")?,
        read("docs/security.md")?,
    );
    let names = unit
        .lines()
        .find_map(|line| line.strip_prefix("AmbientCapabilities="));
    let names = names
        .context("the unit grants none")?
        .split(' ')
        .map(|name| {
            assert!(manual.contains(name), "{name} is not documented");
            name.replace("CAP_", "+").to_lowercase()
        });
    Ok(names.collect::<Vec<_>>().join(","))
}

#[test]
fn a_user_with_the_documented_capabilities_does_the_whole_job() -> Result<()> {
    if !require_programs(&["setpriv"]) {
        return Ok(());
    }
    let script = format!("capabilities={}{AS_A_USER}", capabilities()?);
    let prepare = |root: &Root| {
        root.program("setpriv")?;
        root.program(workload("ticker", &["-O1"])?)
    };
    on_kernel(KERNELS[1], prepare, &script, |outcome| {
        let (identity, log) = (outcome.text("identity")?, outcome.text("user.agent")?);
        assert!(identity.starts_with("Uid:\t900\t900"), "{identity}");
        assert!(log.lines().all(|line| line.contains("level=info")), "{log}");
        let scrape = scraped(outcome, "reloaded")?;
        assert!(
            scrape.sum("cpu_seconds_total", "shop.service") > 0.0,
            "{scrape}"
        );
        assert!(outcome.path("live.pprof").metadata()?.len() > 200);
        let stored = Folded(outcome.text("stored.folded")?);
        for frame in [";main;", "alpha_leaf", "do_nanosleep_[k]"] {
            assert!(stored.0.contains(frame), "no {frame}: {}", stored.0);
        }
        Ok(())
    })
}

const BESIDE: &str = r#"
alpha & alpha=$!
touch /tmp/a.toml
serve on --pid $alpha --trace on --config /tmp/a.toml
# The capture that takes over gets the PMU, and is the one that lends it.
echo 'sampling.frequency = 50' > /tmp/a.toml
kill -HUP $agent
await grep -q reloaded on.agent
snapshot="profiler-agent snapshot --pid $alpha --duration 500ms"
fails unasked $snapshot --trace on
snapshot="$snapshot --state-dir /tmp/on.state"
$snapshot --trace on -o on.json
$snapshot -o auto.json
await scrape back profiler_tracing '== 1'

# A borrower that is killed gives it back too.
profiler-agent snapshot --pid $alpha --state-dir /tmp/on.state --trace on --duration 1h & borrower=$!
await scrape lent profiler_tracing '== 0'
kept=$(awk '$1 == "profiler_samples_kept_total" { print $2 }' lent.prom)
await scrape sampling profiler_samples_kept_total ">= $kept + 20"
kill -KILL $borrower
taken=$(awk '$1 == "profiler_trace_snapshots_total" { print $2 }' sampling.prom)
await scrape again profiler_trace_snapshots_total ">= $taken + 20"
stop
"#;

#[test]
fn a_snapshot_borrows_the_trace_pmu_of_a_running_agent() -> Result<()> {
    on_kernel(
        KERNELS[1],
        |_| Ok(()),
        BESIDE,
        |outcome| {
            assert!(outcome.text("unasked")?.contains("busy"));
            for name in ["on.json", "auto.json"] {
                let summary: serde_json::Value = serde_json::from_str(&outcome.text(name)?)?;
                assert!(summary["branches"].as_u64() > Some(0), "{name}: {summary}");
            }
            let log = outcome.text("on.agent")?;
            let loans = log.matches("request=\"POST /snapshot/trace\" status=200");
            assert_eq!(loans.count(), 3, "{log}");
            assert_eq!(scraped(outcome, "sampling")?.sum("tracing", ""), 0.0);
            Ok(())
        },
    )
}
