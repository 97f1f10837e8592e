//! What receivers get, and what happens when they fail.

use std::fs;
use std::process::Command;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result};
use profiler_agent::image::Module;
use profiler_agent::profile::{
    Frame, Function, Measure, Owner, Profile, Slice, Stack, State, Weight,
};
use profiler_agent::push::{Counters, Pusher};
use prometheus::{Registry, TextEncoder};
use rustix::process::Signal;
use serde_json::{Value, json};
use tests::host::{Running, Server, command, require_sampling, wait_until};
use tests::rig::{cache, output, require_programs};
use tests::scrape::Scrape;

use crate::receiver::Receiver;
use crate::require_python;

const START: u64 = 1_800_000_000;
const ODD_NAME: &str = "a,b={c} \"d\"&e";
const POD: &str = "container=main container_id=c1 image=shop/web image_tag=1.2 label_app=web \
    namespace=shop node=n1 pod=web-1 pod_uid=u1 service=web unit=crio-c1.scope";

/// Five seconds of a pod that runs and waits, and of a program outside any service.
fn slice(number: u64) -> Slice {
    let mut profile = Profile::default();
    profile.measures.insert(Measure {
        name: "cpu-clock".into(),
        counts_time: true,
    });
    profile.modules.insert(Module {
        path: "/bin/web".into(),
        build_id: "abcd".into(),
        is_kernel: false,
        code_offset: 0x1000,
    });
    for (function, name) in (0..).zip(["main", "serve", "parse", "[blocked: futex]"]) {
        profile.functions.insert(Function {
            name: name.into(),
            ..Function::default()
        });
        profile.frames.insert(Frame {
            function,
            offset: 0x1100 + u64::from(function),
            is_inlined: name == "parse",
            ..Frame::default()
        });
    }
    for (pid, workload, labels) in [(7, "shop/web-1/main", POD), (8, ODD_NAME, "node=n1")] {
        let labels = labels.split_whitespace().flat_map(|at| at.split_once('='));
        profile.owners.insert(Owner {
            pid,
            comm: "worker".into(),
            workload: workload.into(),
            labels: labels.map(|(k, v)| (k.into(), v.into())).collect(),
            ..Owner::default()
        });
    }
    for (owner, frames, state, samples, period) in [
        (0, vec![2, 1, 0], State::Running, 3, 30_000_000),
        (0, vec![3, 1, 0], State::Blocked, 2, 700_000_000),
        (1, vec![1], State::Running, 1, 10_000_000),
    ] {
        let stack = Stack {
            owner,
            frames,
            state,
            truncated: owner == 1,
            ..Stack::default()
        };
        profile.stacks.insert(stack, Weight { samples, period });
    }
    let start = UNIX_EPOCH + Duration::from_secs(START + 5 * number);
    Slice {
        profile,
        start,
        end: start + Duration::from_secs(5),
        captures: Vec::new(),
    }
}

struct Pushing {
    pusher: Option<Pusher>,
    registry: Registry,
}

impl Pushing {
    /// Each slice makes a window, unless `settings` has an interval.
    fn start(protocol: &str, receiver: &Receiver, mut settings: Value) -> Result<Self> {
        settings[protocol]["url"] = receiver.url.as_str().into();
        settings["timeout"] = "10m".into();
        if settings["interval"].is_null() {
            settings["interval"] = "5s".into();
        }
        let registry = Registry::new();
        let counters = Counters::new(&registry)?;
        let pusher = Pusher::start(&serde_json::from_value(settings)?, &counters)?;
        Ok(Self { pusher, registry })
    }

    fn add(&mut self, numbers: std::ops::Range<u64>) {
        let pusher = self.pusher.as_mut().expect("it has a receiver");
        numbers.for_each(|number| pusher.add(&slice(number)));
    }

    fn count(&self, name: &str, cause: &str) -> u64 {
        let text = TextEncoder::new().encode_to_string(&self.registry.gather());
        Scrape(text.expect("metrics encode")).sum(&format!("push_{name}_total"), cause) as u64
    }

    fn wait_for(&self, name: &str, cause: &str, count: u64) -> Result<()> {
        wait_until(name, || Ok(self.count(name, cause) >= count))
    }
}

#[test]
fn otlp_arrives_whole_after_an_outage_a_429_a_503_and_a_hang_up() -> Result<()> {
    if !require_python() {
        return Ok(());
    }
    let mut receiver = Receiver::down("429=2 503=1 200 close 200")?;
    let mut pushing = Pushing::start("otlp", &receiver, json!({"interval": "10s"}))?;
    pushing.add(0..4);
    pushing.wait_for("retries", "", 1)?;
    receiver.process.proceed()?;
    pushing.wait_for("sent", "", 6)?;
    assert_eq!(pushing.count("dropped", ""), 0);

    let requests = receiver.requests();
    let [first, second, third, fourth, fifth] = &requests[..] else {
        panic!("{requests:#?}");
    };
    let time = |request: &Value| request["time"].as_f64().unwrap_or_default();
    assert!(time(second) - time(first) >= 2.0 && time(third) - time(second) >= 1.0);
    assert!(time(fifth) - time(fourth) >= 0.5);
    assert_eq!(fs::read(receiver.body(0))?, fs::read(receiver.body(2))?);
    assert_eq!(fs::read(receiver.body(3))?, fs::read(receiver.body(4))?);
    assert_eq!(third["headers"]["content-type"], "application/x-protobuf");
    assert_eq!(third["headers"]["content-encoding"], "gzip");
    assert_eq!(
        fifth["profiles"][0]["time"][0],
        (START + 10) * 1_000_000_000
    );

    let mut profiles = third["profiles"].clone();
    for profile in profiles.as_array_mut().context("no profiles")? {
        let profile = profile.as_object_mut().context("no profile")?;
        let (id, time) = (profile.shift_remove("id"), profile.shift_remove("time"));
        assert_eq!(id.as_ref().and_then(Value::as_str).map(str::len), Some(32));
        assert_eq!(
            time,
            Some(json!([START * 1_000_000_000, 10_000_000_000u64]))
        );
    }
    let pod = json!({
        "service.name": "web", "service.version": "1.2", "host.name": "n1", "k8s.node.name": "n1",
        "container.id": "c1", "container.image.name": "shop/web", "container.image.tags": ["1.2"],
        "k8s.namespace.name": "shop", "k8s.pod.name": "web-1", "k8s.pod.uid": "u1",
        "k8s.container.name": "main", "k8s.pod.label.app": "web",
    });
    let samples = |stack: &str, value: u64, pid: u32| {
        json!([{
            "stack": stack, "values": [value], "process.pid": pid, "thread.name": "worker",
            "process.executable.build_id.gnu": "abcd",
        }])
    };
    let (cpu, waits) = (
        ["samples/count", "cpu/nanoseconds"],
        ["off_cpu/nanoseconds"; 2],
    );
    let program = json!({"service.name": ODD_NAME, "host.name": "n1"});
    let expected = json!([
        {"resource": pod, "types": cpu, "period": 10_000_000, "samples": samples("main;serve;parse", 6, 7)},
        {"resource": pod, "types": waits, "period": 0, "samples": samples("main;serve;[blocked: futex]", 1_400_000_000, 7)},
        {"resource": program, "types": cpu, "period": 10_000_000, "samples": samples("[truncated];serve", 2, 8)},
    ]);
    assert_eq!(profiles, expected);
    Ok(())
}

#[test]
fn what_is_final_is_counted_and_neither_repeated_nor_redirected() -> Result<()> {
    if !require_python() {
        return Ok(());
    }
    let elsewhere = Receiver::start("200")?;
    let redirects = format!("302={0} 307={0}", elsewhere.url);
    let receiver = Receiver::start(&format!("partial 400 500 {redirects} 200"))?;
    let headers = tempfile::NamedTempFile::new()?;
    fs::write(&headers, "X-Scope-OrgID: first\n")?;
    let settings = json!({"otlp": {"headers_file": headers.path()}});
    let mut pushing = Pushing::start("otlp", &receiver, settings)?;
    pushing.add(0..5);
    pushing.wait_for("dropped", "rejected", 1 + 4 * 3)?;
    fs::write(&headers, "X-Scope-OrgID: rotated\n")?;
    pushing.add(5..6);
    pushing.wait_for("sent", "", 2 + 3)?;

    let requests = receiver.requests();
    let tenants = requests.iter().map(|at| &at["headers"]["x-scope-orgid"]);
    let tenants: Vec<_> = tenants.collect();
    assert_eq!(
        tenants,
        ["first", "first", "first", "first", "first", "rotated"]
    );
    assert_eq!(pushing.count("retries", ""), 0);
    assert!(elsewhere.requests().is_empty());
    Ok(())
}

#[test]
fn a_dead_receiver_costs_bounded_memory_and_every_profile_is_counted() -> Result<()> {
    if !require_python() {
        return Ok(());
    }
    // The receiver never answers, and an attempt may take longer than the test.
    let receiver = Receiver::start("hang")?;
    let mut pushing = Pushing::start("otlp", &receiver, json!({"queue_size": "4K"}))?;
    pushing.add(0..1);
    receiver.receive(1)?;
    pushing.add(1..100);
    pushing.pusher = None;
    let left = pushing.count("dropped", "shutdown");
    assert!((3 * 2..3 * 10).contains(&left), "{left}");
    assert_eq!(pushing.count("dropped", "queue_full"), 3 * 100 - left);

    let receiver = Receiver::down("200")?;
    for (settings, cause) in [
        (json!({"retry_for": "100ms"}), "expired"),
        (json!({"queue_size": "10"}), "too_large"),
    ] {
        let mut pushing = Pushing::start("otlp", &receiver, settings)?;
        pushing.add(0..1);
        pushing.wait_for("dropped", cause, 3)?;
        pushing.pusher = None;
        assert_eq!(pushing.count("dropped", ""), 3);
    }
    Ok(())
}

#[test]
fn pyroscope_gets_a_pprof_for_each_set_of_labels() -> Result<()> {
    if !require_python() || !require_programs(&["go"]) {
        return Ok(());
    }
    let receiver = Receiver::start("429 500 200")?;
    let mut pushing = Pushing::start("pyroscope", &receiver, json!({}))?;
    pushing.add(0..1);
    pushing.wait_for("sent", "", 2)?;
    let requests = receiver.receive(4)?;
    let find = |name: &str| {
        let query = json!({
            "name": name, "from": START.to_string(), "until": (START + 5).to_string(),
            "format": "pprof", "spyName": "profiler-agent",
        });
        let is_it = |request: &Value| request["path"] == "/ingest" && request["query"] == query;
        let found = requests.iter().rposition(is_it);
        found.with_context(|| format!("no {name} in {requests:#?}"))
    };
    find("a_b__c___d__e{node=n1,service_name=a_b=_c_ \"d\"&e}")?;
    let pod = find(
        "web{container=main,image=shop/web,image_tag=1.2,label_app=web,namespace=shop,node=n1,\
         pod=web-1,service_name=web}",
    )?;
    for (kind, expected, other) in [
        ("cpu", "30ms parse (inline) serve main", "700ms"),
        ("off_cpu", "700ms [blocked: futex] serve main", "30ms"),
    ] {
        let mut pprof = Command::new("go");
        pprof.env("GOCACHE", cache("go")?);
        pprof.args(["tool", "pprof", "-traces", "-symbolize=none"]);
        let traces = output(pprof.args(["-sample_index", kind]).arg(receiver.body(pod)))?;
        let traces = traces.split_whitespace().collect::<Vec<_>>().join(" ");
        assert!(traces.contains(expected), "{traces}");
        assert!(
            !traces.contains(other) && !traces.contains("worker"),
            "{traces}"
        );
    }
    Ok(())
}

#[test]
fn a_throttled_series_holds_up_no_other() -> Result<()> {
    if !require_python() {
        return Ok(());
    }
    let receiver = Receiver::start("throttle=web")?;
    let mut pushing = Pushing::start("pyroscope", &receiver, json!({}))?;
    pushing.add(0..6);
    pushing.wait_for("sent", "", 6)?;
    pushing.pusher = None;
    assert_eq!(pushing.count("sent", ""), 6);
    assert_eq!(pushing.count("dropped", "shutdown"), 6);
    Ok(())
}

#[test]
fn an_agent_pushes_its_samples_and_logs_no_header() -> Result<()> {
    if !require_python() || !require_sampling() {
        return Ok(());
    }
    let (otlp, dead) = (Receiver::start("401 200")?, Receiver::start("hang")?);
    let folder = tempfile::tempdir()?;
    let (config, headers) = (folder.path().join("toml"), folder.path().join("headers"));
    fs::write(&headers, "Authorization: Bearer hunter2\r\n")?;
    let settings = format!(
        "[[labels.rules]]\nset = {{ service = 'spinner', cluster = 'eu' }}\n\
         [push]\ninterval = '500ms'\ntimeout = '10m'\n\
         [push.otlp]\nurl = '{}/'\nheaders_file = {headers:?}\n\
         [push.pyroscope]\nurl = '{}'\n",
        otlp.url, dead.url
    );
    fs::write(&config, settings)?;
    let busy = Running::start(Command::new("sh").args(["-c", "while :; do :; done"]))?;
    let mut run = command(&format!("run --pid {} --config", busy.pid()));
    run.arg(config).env("PROFILER_LOG", "trace");
    let mut agent = Server::start(run.env("NODE_NAME", "n7"))?;
    let request = otlp.receive(2)?.remove(1);
    dead.receive(1)?;
    assert_eq!(request["headers"]["authorization"], "Bearer hunter2");
    let profile = &request["profiles"][0];
    assert_eq!(profile["samples"][0]["process.pid"], busy.pid());
    for (key, value) in [
        ("service.name", "spinner"),
        ("cluster", "eu"),
        ("host.name", "n7"),
    ] {
        assert_eq!(profile["resource"][key], value, "{profile:#}");
    }
    let scrape = agent.scrape()?;
    assert_eq!(
        scrape.sum("push_dropped_total", "rejected"),
        1.0,
        "{scrape}"
    );
    assert!(scrape.sum("cpu_seconds_total", r#"cluster="eu""#) > 0.0);

    agent.process.signal(Signal::TERM)?;
    wait_until("it ends", || Ok(agent.process.0.try_wait()?.is_some()))?;
    let log = agent.log()?;
    assert!(log.contains("401 Unauthorized: bad token"), "{log}");
    assert!(log.contains("profiles did not reach"), "{log}");
    assert!(!log.contains("hunter") && !log.contains("ureq"), "{log}");
    Ok(())
}
