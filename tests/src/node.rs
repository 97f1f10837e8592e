//! A mock Kubernetes node: the files that kubelet, containerd and CRI-O keep of their pods.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use xtask::fleet::GO_PATH;

use crate::host::compile;
use crate::rig::{cache, require, require_programs};

/// containerd's database, under a node's root.
pub const DATABASE: &str = "var/lib/containerd/io.containerd.metadata.v1.bolt/meta.db";

/// A pod with one container.
#[derive(Clone, Debug)]
pub struct Pod {
    /// Its namespace.
    pub namespace: &'static str,
    /// Its name.
    pub name: String,
    /// The container's name.
    pub container: &'static str,
    /// The container's image.
    pub image: &'static str,
    /// Its labels, as an object.
    pub labels: Value,
}

/// [`require`] for [`Pod::database`].
#[must_use]
pub fn require_database() -> bool {
    let library = Path::new(GO_PATH).join("src/go.etcd.io/bbolt");
    require_programs(&["go"])
        && require(library.exists(), "bbolt, which `cargo xtask test` installs")
}

impl Pod {
    /// A pod of the application `app`.
    pub fn new(namespace: &'static str, app: &str) -> Self {
        Self {
            namespace,
            name: format!("{app}-7d4b9c-x2x9z"),
            container: "main",
            image: "registry.example:5000/team/server:1.2.3",
            labels: json!({"app.kubernetes.io/name": app, "team": "a"}),
        }
    }

    fn digest(&self, of: &str) -> String {
        format!("{:x}", Sha256::digest(format!("{of} {}", self.name)))
    }

    /// The container's ID.
    pub fn id(&self) -> String {
        self.digest("container")
    }

    /// The sandbox's ID.
    pub fn sandbox(&self) -> String {
        self.digest("sandbox")
    }

    /// The pod's UID.
    pub fn uid(&self) -> String {
        let digits = self.digest("uid");
        let groups = [0..8, 8..12, 12..16, 16..20, 20..32];
        groups.map(|group| &digits[group]).join("-")
    }

    /// The cgroup `name` of this pod under the systemd driver.
    pub fn scope(&self, name: &str) -> String {
        let uid = self.uid().replace('-', "_");
        format!(
            "/kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod{uid}.slice/{name}.scope"
        )
    }

    /// The same under the cgroupfs driver.
    pub fn folder(&self, name: &str) -> String {
        format!("/kubepods/burstable/pod{}/{name}", self.uid())
    }

    /// Writes containerd's bundles.
    pub fn containerd(&self, root: &Path) -> Result<()> {
        for (id, kind) in [(self.id(), "container"), (self.sandbox(), "sandbox")] {
            let mut annotations = json!({
                "io.kubernetes.cri.container-type": kind,
                "io.kubernetes.cri.sandbox-id": self.sandbox(),
                "io.kubernetes.cri.sandbox-name": self.name,
                "io.kubernetes.cri.sandbox-namespace": self.namespace,
                "io.kubernetes.cri.sandbox-uid": self.uid(),
            });
            if kind == "container" {
                annotations["io.kubernetes.cri.container-name"] = self.container.into();
                annotations["io.kubernetes.cri.image-name"] = self.image.into();
            }
            let bundle = format!("run/containerd/io.containerd.runtime.v2.task/k8s.io/{id}");
            write_spec(root.join(bundle), annotations)?;
        }
        Ok(())
    }

    /// The command that writes containerd's database for `pods`.
    pub fn database(pods: &[&Self], root: &Path) -> Result<Command> {
        let build_cache = cache("go")?;
        let program = compile("metadata.go", |source, program| {
            let mut go = Command::new("go");
            go.env("GOCACHE", &build_cache)
                .envs([("GO111MODULE", "off"), ("GOPATH", GO_PATH)])
                .args(["build", "-o"])
                .args([program, source]);
            go
        })?;
        let file = root.join(DATABASE);
        fs::create_dir_all(file.with_file_name(""))?;
        let sandboxes = pods.iter().map(|pod| (pod.sandbox(), pod.all_labels("")));
        let mut command = Command::new(program);
        command
            .arg(file)
            .arg(Value::from_iter(sandboxes).to_string());
        Ok(command)
    }

    /// Writes CRI-O's bundles.
    pub fn cri_o(&self, root: &Path) -> Result<()> {
        for (id, container) in [(self.id(), self.container), (self.sandbox(), "")] {
            let annotations = json!({
                "io.kubernetes.cri-o.Image": self.image,
                "io.kubernetes.cri-o.ImageName": "registry.example:5000/team/server:another",
                "io.kubernetes.cri-o.Labels": self.all_labels(container).to_string(),
                "io.kubernetes.cri-o.SandboxID": self.sandbox(),
                // A pod's own annotations are copied in.
                "io.kubernetes.cri.sandbox-namespace": "forged",
            });
            let bundle = format!("run/containers/storage/overlay-containers/{id}/userdata");
            write_spec(root.join(bundle), annotations)?;
        }
        Ok(())
    }

    /// Writes kubelet's logs.
    pub fn kubelet(&self, root: &Path) -> Result<()> {
        let (namespace, name, container) = (self.namespace, &self.name, self.container);
        let folder = format!("var/log/pods/{namespace}_{name}_{}/{container}", self.uid());
        fs::create_dir_all(root.join(folder))?;
        fs::create_dir_all(root.join("var/log/containers"))?;
        let mut log = format!("{name}_{namespace}_{container}-{}", self.id());
        log.truncate(251);
        Ok(fs::write(
            root.join(format!("var/log/containers/{log}.log")),
            "",
        )?)
    }

    /// What kubelet gives the runtime for a container, or without one for the sandbox.
    fn all_labels(&self, container: &str) -> Value {
        let mut labels = match container {
            "" => self.labels.clone(),
            name => json!({"io.kubernetes.container.name": name}),
        };
        labels["io.kubernetes.pod.name"] = self.name.as_str().into();
        labels["io.kubernetes.pod.namespace"] = self.namespace.into();
        labels["io.kubernetes.pod.uid"] = self.uid().into();
        labels
    }
}

fn write_spec(bundle: PathBuf, annotations: Value) -> Result<()> {
    let process = json!({"env": ["PASSWORD=hunter2"]});
    let spec = json!({"ociVersion": "1.2.0", "process": process, "annotations": annotations});
    fs::create_dir_all(&bundle)?;
    Ok(fs::write(bundle.join("config.json"), spec.to_string())?)
}
