//! The kustomization, against Kubernetes' schema and against the agent.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;
use tests::rig::{agent, output, require, workspace};
use xtask::fleet::{kustomize, python};

use crate::require_python;

/// Prints the objects as JSON. The schemas are strict, so a misspelt field fails.
const VALIDATE: &str = "
import json, sys, kubernetes_validate, yaml
objects = list(yaml.safe_load_all(sys.argv[1]))
for item in objects:
    if item['kind'] != 'PodMonitor':
        kubernetes_validate.validate(item, '1.37', strict=True)
print(json.dumps(objects))";

#[test]
fn the_manifests_are_valid_and_the_agent_takes_their_settings() -> Result<()> {
    let needs = "kustomize, which `cargo xtask test` installs with micromamba";
    if !require_python() || !require(kustomize().exists(), needs) {
        return Ok(());
    }
    let folder = workspace().join("deploy/kubernetes");
    let built = output(Command::new(kustomize()).arg("build").arg(folder))?;
    let validate = |text: &str| output(python().args(["-c", VALIDATE, text]));
    let objects: Vec<Value> = serde_json::from_str(&validate(&built)?)?;
    let misspelt = validate(&built.replace("hostPID", "hostPid")).err();
    assert!(misspelt.is_some_and(|error| error.to_string().contains("'hostPid' was unexpected")));

    let of_kind = |kind| objects.iter().find(|it| it["kind"] == kind).context(kind);
    let template = &of_kind("DaemonSet")?["spec"]["template"];
    let (monitor, policy) = (
        &of_kind("PodMonitor")?["spec"],
        &of_kind("NetworkPolicy")?["spec"],
    );
    let container = &template["spec"]["containers"][0];
    for selector in [&monitor["selector"], &policy["podSelector"]] {
        assert_eq!(selector["matchLabels"], template["metadata"]["labels"]);
    }
    let endpoint = &monitor["podMetricsEndpoints"][0];
    assert_eq!(endpoint["port"], container["ports"][0]["name"]);
    assert_eq!(endpoint["honorLabels"], true);
    let image = container["image"].as_str().context("no image")?;
    assert!(image.ends_with(concat!(":", env!("CARGO_PKG_VERSION"))));

    let words = |list: &Value| serde_json::from_value::<Vec<String>>(list.clone());
    let capabilities = words(&container["securityContext"]["capabilities"]["add"])?;
    let unit = fs::read_to_string(workspace().join("deploy/profiler-agent.service"))?;
    let line = format!("\nAmbientCapabilities=CAP_{}\n", capabilities.join(" CAP_"));
    assert!(unit.contains(&line), "the unit has others than {line}");

    let root = tempfile::tempdir()?;
    let config = of_kind("ConfigMap")?["data"]["config.toml"].as_str();
    for (name, text) in [
        ("profiler-agent/config.toml", config.context("no config")?),
        ("profiler-agent-secret/token", "0123456789abcdef"),
    ] {
        let file = root.path().join(name);
        fs::create_dir(file.with_file_name(""))?;
        fs::write(&file, text)?;
        fs::set_permissions(file, fs::Permissions::from_mode(0o400))?;
    }
    let arguments = words(&container["args"])?.into_iter().map(|word| {
        let word = word.replace("/etc", &root.path().to_string_lossy());
        word.replace("$(POD_IP)", "127.0.0.1")
    });
    output(Command::new(agent()).args(arguments).arg("--check")).map(drop)
}
