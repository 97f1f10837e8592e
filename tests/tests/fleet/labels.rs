//! Pods, identified from the files of mock nodes.

use std::fs;
use std::path::Path;

use anyhow::Result;
use profiler_agent::labels::{Cgroup, Settings};
use serde_json::json;
use tests::host::{Running, command};
use tests::node::{DATABASE, Pod, require_database};
use tests::rig::output;

const WHOLE: &str = "container=main image=registry.example:5000/team/server image_tag=1.2.3 \
    label_app_kubernetes_io_name=web namespace=shop pod=web-7d4b9c-x2x9z service=web";

fn settings(root: &Path) -> Settings {
    Settings {
        roots: vec![root.join("absent"), root.into()],
        ..Settings::default()
    }
}

/// The labels that the path alone does not give.
fn labels(path: &str, settings: &Settings) -> String {
    let cgroup = Cgroup::new(path.as_bytes(), settings);
    let of_path = ["node", "unit", "container_id", "pod_uid"];
    let labels = cgroup.labels.iter();
    let labels = labels.filter(|(key, _)| !of_path.contains(&&**key));
    let labels: Vec<_> = labels
        .map(|(key, value)| format!("{key}={value}"))
        .collect();
    labels.join(" ")
}

#[test]
fn both_runtimes_name_a_pod_under_both_drivers() -> Result<()> {
    if !require_database() {
        return Ok(());
    }
    let (pod, mut crowded) = (Pod::new("shop", "web"), Pod::new("shop", "api"));
    // Too many for the bucket to be inline, or to fit in a page.
    (0..300).for_each(|n| crowded.labels[format!("a{n}")] = "x".repeat(60).into());
    for (runtime, in_folder) in [("cri-containerd-", ""), ("crio-", "crio-")] {
        let node = tempfile::tempdir()?;
        let (root, settings) = (node.path(), settings(node.path()));
        let write = if runtime == "crio-" {
            Pod::cri_o
        } else {
            Pod::containerd
        };
        write(&pod, root)?;
        write(&crowded, root)?;
        let path = |pod: &Pod, id| pod.scope(&format!("{runtime}{id}"));
        if runtime != "crio-" {
            let found = labels(&path(&pod, pod.id()), &settings);
            assert!(found.ends_with("service=main unidentified=pod_labels"));
            output(&mut Pod::database(&[&pod, &crowded], root)?)?;
        }
        for path in [
            path(&pod, pod.id()),
            path(&pod, pod.id()) + "/container",
            pod.folder(&format!("{in_folder}{}", pod.id())),
        ] {
            assert_eq!(labels(&path, &settings), WHOLE, "{path}");
            let workload = Cgroup::new(path.as_bytes(), &settings).workload;
            assert_eq!(workload.as_deref(), Some("shop/web-7d4b9c-x2x9z/main"));
        }
        let found = labels(&path(&crowded, crowded.id()), &settings);
        assert_eq!(found, WHOLE.replace("web", "api"));
        assert_eq!(
            labels(&path(&pod, pod.sandbox()), &settings),
            "container=POD label_app_kubernetes_io_name=web namespace=shop pod=web-7d4b9c-x2x9z service=web"
        );
    }
    Ok(())
}

#[test]
fn kubelet_gives_the_names_and_the_rest_is_said_to_be_missing() -> Result<()> {
    let node = tempfile::tempdir()?;
    let settings = settings(node.path());
    // Its container's log has only the start of the ID.
    let pod = Pod::new("shop", &"w".repeat(190));
    let path = pod.scope(&format!("docker-{}", pod.id()));
    assert_eq!(labels(&path, &settings), "unidentified=pod");
    pod.kubelet(node.path())?;
    let names = format!("namespace=shop pod={}", pod.name);
    for (path, expected) in [
        (
            path,
            format!("container=main {names} service=main unidentified=image"),
        ),
        (
            pod.folder(&pod.sandbox()),
            format!("{names} unidentified=container"),
        ),
        (
            pod.scope(&format!("crio-conmon-{}", pod.id())),
            format!("{names} unidentified=pod_labels"),
        ),
        (format!("/docker/{}", pod.id()), String::new()),
        ("/system.slice/ssh.service".into(), "service=ssh".into()),
    ] {
        assert_eq!(labels(&path, &settings), expected, "{path}");
    }
    Ok(())
}

#[test]
fn a_database_in_use_or_damaged_gives_the_right_labels_or_none() -> Result<()> {
    if !require_database() {
        return Ok(());
    }
    let (pod, node) = (Pod::new("shop", "web"), tempfile::tempdir()?);
    let (path, settings) = (pod.folder(&pod.id()), settings(node.path()));
    pod.containerd(node.path())?;
    let writer = Running::ready(Pod::database(&[&pod], node.path())?.arg("rewrite"))?;
    let found: Vec<_> = (0..300).map(|_| labels(&path, &settings)).collect();
    drop(writer);
    let is_missing = |found: &str| found.ends_with("unidentified=pod_labels");
    assert!(
        found
            .iter()
            .all(|found| found == WHOLE || is_missing(found))
    );
    assert_eq!(labels(&path, &settings), WHOLE);

    // Bytes in the headers and first elements of pages, where a fault leads furthest astray.
    let file = node.path().join(DATABASE);
    let (whole, mut random) = (fs::read(&file)?, fastrand::Rng::with_seed(7));
    let mut missing = 0;
    for _ in 0..60 {
        let mut damaged = whole.clone();
        for page in damaged.chunks_mut(4096).skip(2) {
            if random.u8(..8) == 0 {
                page[random.usize(..48)] = random.u8(..);
            }
        }
        fs::write(&file, damaged)?;
        let found = labels(&path, &settings);
        assert!(found.contains("namespace=shop"), "{found}");
        missing += usize::from(is_missing(&found));
    }
    assert!((1..60).contains(&missing), "{missing}");
    Ok(())
}

#[test]
fn rules_and_chosen_labels_are_added_as_text() -> Result<()> {
    let (mut pod, node) = (Pod::new("shop", "web"), tempfile::tempdir()?);
    pod.labels["team"] = "a\"\nb".into();
    pod.cri_o(node.path())?;
    let settings: Settings = serde_json::from_value(json!({
        "roots": [node.path()],
        "pod_labels": ["team"],
        "rules": [
            {"set": {"cluster": "eu"}},
            {"match": "cluster=eu,unit=postgres*", "set": {"service": "db"}},
            {"match": "label_team=a*", "set": {"tier": "gold"}},
        ],
    }))?;
    settings.check(&Default::default())?;
    let found = labels(&pod.folder(&format!("crio-{}", pod.id())), &settings);
    assert!(found.contains(r#"label_team=a"\nb namespace"#), "{found}");
    assert!(found.starts_with("cluster=eu") && found.ends_with("service=web tier=gold"));
    let found = labels("/system.slice/postgresql@15.service", &settings);
    assert_eq!(found, "cluster=eu service=db");

    for key in [
        "namespace",
        "workload",
        "le",
        "label_a",
        "a-b",
        "__name__",
        "",
    ] {
        let refused = serde_json::from_value::<Settings>(json!({"rules": [{"set": {key: "x"}}]}));
        assert!(refused.is_err(), "{key}");
    }
    Ok(())
}

#[test]
fn an_unknown_key_is_an_error_with_a_suggestion() -> Result<()> {
    for (flag, expected) in [
        ("--exclude namespce=a", "did you mean namespace?"),
        ("--label pod=a,Container=b", "did you mean container?"),
        ("--label app=a", "did you mean label_app?"),
        (
            "--exclude label_team=a",
            "add the pod's label to pod_labels",
        ),
        ("--exclude comm=a", "--comm"),
        ("--label zzz=a", "the keys are cgroup, unit"),
        ("--exclude namespace", "expected KEY=VALUE"),
    ] {
        let ended = command(&format!("snapshot {flag} -- true")).output()?;
        let error = String::from_utf8(ended.stderr)?;
        assert!(
            !ended.status.success() && error.contains(expected),
            "{error}"
        );
        assert_eq!(error.lines().count(), 1, "{error}");
    }
    Ok(())
}
