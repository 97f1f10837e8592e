//! The tools with which the tests check what is pushed and deployed.

use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use crate::process::{run, workspace};
use crate::setup;

/// OTLP's messages, and Kubernetes' schemas.
const FROM_PYPI: [&str; 2] = ["opentelemetry-proto==1.46.2", "kubernetes-validate==1.37.0"];
/// The library with which containerd writes its database, in a `GOPATH`.
pub const GO_PATH: &str = "/usr/share/gocode";

/// Where the Python packages are, once they are installed.
pub fn python_packages() -> PathBuf {
    workspace().join("target/fleet")
}

/// A Python that can import them.
pub fn python() -> Command {
    let mut python = Command::new(setup::PYTHON);
    python.env("PYTHONPATH", python_packages());
    python
}

/// Where kustomize is, once it is installed.
pub fn kustomize() -> PathBuf {
    workspace().join("target/kustomize/bin/kustomize")
}

/// Installs what is missing. kustomize needs micromamba, and without it its test says so.
pub fn install() -> Result<()> {
    let bbolt = format!("{GO_PATH}/src/go.etcd.io/bbolt");
    setup::install(&[("golang-github-coreos-bbolt-dev", &bbolt)])?;
    setup::install(crate::package::TOOLS)?;
    setup::pip(&python_packages(), &FROM_PYPI)?;
    if !kustomize().exists() && setup::exists("micromamba") {
        eprintln!("xtask: installing with micromamba: kustomize");
        let prefix = workspace().join("target/kustomize");
        run(setup::micromamba(&prefix).args(["--no-deps", "kustomize=5"]))?;
    }
    Ok(())
}
