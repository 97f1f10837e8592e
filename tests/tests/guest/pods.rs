//! A mock node, with the agent confined as its DaemonSet confines it.

use std::io::Read;

use anyhow::{Context, Result};
use tests::folded::Folded;
use tests::guest::{KERNELS, Outcome, Root};
use tests::node::{Pod, require_database};
use tests::rig::{output, workspace};

use crate::{on_kernel, scraped};

/// The node's files are hidden, the cgroup namespace is the pod's own, and root has few capabilities.
const CONFINE: &str = r#"#!/bin/sh -e
mkdir -p /sys/fs/cgroup/agent
echo $$ > /sys/fs/cgroup/agent/cgroup.procs
exec /opt/unshare --mount --cgroup sh -ec '
    mount -t tmpfs none /run
    mount -t tmpfs none /var
    mount -o remount,bind,ro /sys/fs/cgroup
    export NODE_NAME=n1
    exec /opt/setpriv --no-new-privs --bounding-set=-all,CAPABILITIES /opt/profiler-agent "$@"' sh "$@"
"#;

const SCRIPT: &str = r#"
# One CPU is left to the agent.
start() {
    mkdir -p "/sys/fs/cgroup$1"
    sh -c 'echo $$ > "/sys/fs/cgroup$1/cgroup.procs"; exec taskset 2 $2' sh "$@" &
}
filtered() { scrape "$1" "profiler_samples_filtered_total{cause=\"$2\"}" "> $3"; }
sampled() { scrape "$1" "profiler_cpu_seconds_total{workload=\"$2/" '> 0.1'; }
start $web alpha
start $vault beta

fails refused profiler-agent snapshot --duration 1s
echo 2 > /proc/sys/kernel/perf_event_paranoid
serve node --exclude namespace=vault --label 'pod_uid=*' --trace off
await sampled early shop
await filtered early excluded 10

# The runtime has yet to write what these two are.
start $late_vault beta
start $late_web alpha
await filtered waiting unidentified 20
cp -r /late/run /
await sampled late blog
stop

profiler-agent snapshot --state-dir /tmp/node.state --since 1h -o history.pb.gz
profiler-agent snapshot --state-dir /tmp/node.state --since 1h --label namespace=blog -o blog.folded
profiler-agent snapshot --duration 700ms --trace off --label 'image_tag=1.2.*' --exclude label_app=keys -o live.data
"#;

#[test]
fn pods_are_named_and_an_excluded_one_is_in_no_output() -> Result<()> {
    if !require_database() {
        return Ok(());
    }
    let (web, late_web) = (Pod::new("shop", "web"), Pod::new("blog", "posts"));
    let (mut vault, mut late_vault) = (Pod::new("vault", "safe"), Pod::new("vault", "locker"));
    vault.labels["app"] = "keys".into();
    late_vault.labels["app"] = "keys".into();
    let paths = format!(
        "web={} vault={} late_web={} late_vault={}\n",
        web.scope(&format!("cri-containerd-{}", web.id())),
        vault.folder(&vault.id()),
        late_web.folder(&format!("crio-{}", late_web.id())),
        late_vault.scope(&format!("crio-{}", late_vault.id())),
    );
    let prepare = |root: &Root| {
        web.containerd(root.path())?;
        vault.containerd(root.path())?;
        output(&mut Pod::database(&[&web, &vault], root.path())?)?;
        late_web.cri_o(&root.path().join("late"))?;
        late_vault.cri_o(&root.path().join("late"))?;
        confine(root)
    };
    on_kernel(KERNELS[0], prepare, &(paths + SCRIPT), check)
}

fn confine(root: &Root) -> Result<()> {
    let manifest = std::fs::read_to_string(workspace().join("deploy/kubernetes/daemonset.yaml"))?;
    let added = manifest
        .split_once("add: [")
        .and_then(|(_, rest)| rest.split(']').next());
    let added = added.context("the DaemonSet adds no capabilities")?;
    let added = format!("+{}", added.to_lowercase().replace(", ", ",+"));
    // busybox's own lack these options.
    for program in ["unshare", "setpriv"] {
        root.program(program)?;
    }
    std::fs::create_dir_all(root.path().join("opt"))?;
    for program in ["unshare", "setpriv", "profiler-agent"] {
        let place = |folder| root.path().join(folder).join(program);
        std::fs::rename(place("bin"), place("opt"))?;
    }
    root.write(
        "/bin/profiler-agent",
        CONFINE.replace("CAPABILITIES", &added),
    )
}

fn check(outcome: &Outcome) -> Result<()> {
    assert!(
        outcome
            .text("refused")?
            .contains("perf_event_paranoid is 3")
    );
    let late = scraped(outcome, "late")?;
    let series = concat!(
        r#"workload="shop/web-7d4b9c-x2x9z/main",container="main","#,
        r#"image="registry.example:5000/team/server",image_tag="1.2.3","#,
        r#"label_app_kubernetes_io_name="web",namespace="shop",node="n1","#,
        r#"pod="web-7d4b9c-x2x9z",service="web"}"#,
    );
    for name in ["cpu_seconds_total", "function_cpu_seconds_total"] {
        assert!(late.sum(name, series) > 0.0, "{late}");
    }
    let waiting = scraped(outcome, "waiting")?;
    assert!(!waiting.mentions("blog") && !waiting.mentions("container:"));

    let blog = Folded(outcome.text("blog.folded")?);
    assert!(blog.comms().iter().eq(&["alpha"]) && blog.with(";alpha_main;") > 0);
    let mut history = Vec::new();
    let stored = std::fs::File::open(outcome.path("history.pb.gz"))?;
    flate2::read::GzDecoder::new(stored).read_to_end(&mut history)?;
    for (name, text) in [
        ("metrics", late.0),
        ("history", String::from_utf8_lossy(&history).into()),
        ("perf.data", outcome.text("live.data")?),
    ] {
        assert!(text.contains("alpha"), "{name}");
        for secret in ["beta", "vault", "safe-", "locker", "hunter2"] {
            assert!(!text.contains(secret), "{name} has {secret}");
        }
    }
    assert!(!outcome.text("node.agent")?.contains("safe-"));
    Ok(())
}
