//! What a fleet needs: the names of pods, pushed profiles, and manifests.

mod labels;
mod manifests;
mod push;
mod receiver;

use tests::rig::require;

/// [`require`] for the packages that `xtask::fleet::python` imports.
#[must_use]
fn require_python() -> bool {
    let is_there = xtask::fleet::python_packages().exists();
    require(
        is_there,
        "packages from PyPI, which `cargo xtask test` installs",
    )
}
